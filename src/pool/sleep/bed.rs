//! A sleeping pool's addresses, and the pages that come and go behind them.

use std::ops::Range;
use std::sync::Arc;

use super::{SleepError, Sleeper, Store};
use crate::backend::{Handle, Memory, Outcome, Status};
use crate::pool::pages::{Litter, PageTable};
use crate::pool::{Account, Card, Patience, Timeline};

/// Few pages make for a quick wake, and small ones are sooner idle when blocks are freed.
const PAGES_PER_WAKE: u64 = 64;
const MAX_PAGE: u64 = 64 << 20;

pub(super) struct Bed {
    pub(super) pool: Arc<Account>,
    /// The homes that the pool's pages had. They stay out of the card's holes.
    pub(super) addresses: Vec<Range<u64>>,
    /// Mapped within `addresses`. While the pool sleeps, only those that could not be unmapped.
    pub(super) pages: Vec<Resident>,
    pub(super) store: Option<Box<dyn Store>>,
}

/// A mapped page that is in no lane.
pub(super) struct Resident {
    pub(super) home: Range<u64>,
    pub(super) handle: Handle,
    /// That of the lane that it comes from or goes to.
    pub(super) stream: Arc<Timeline>,
}

/// Addresses that need a page, and the stream of the blocks there.
type Need = (Range<u64>, Arc<Timeline>);

impl Bed {
    pub(super) fn new(pool: &Arc<Account>) -> Self {
        Self {
            pool: Arc::clone(pool),
            addresses: Vec::new(),
            pages: Vec::new(),
            store: None,
        }
    }

    pub(super) fn discard(self, table: &mut PageTable) {
        for range in self.addresses {
            table.holes.give_back(range);
        }
        for page in self.pages {
            table.put_in(&page);
            table.discard(page.home.start, true, None, &self.pool);
        }
    }
}

impl PageTable {
    pub(super) fn put_in(&mut self, page: &Resident) {
        self.holes.take(page.home.clone());
        self.insert(page.home.start, page.handle, length(&page.home));
    }
}

impl Card {
    /// Gives the bed's pages back to the driver, and keeps those that cannot be unmapped.
    pub(super) fn evict(&self, bed: &mut Bed, memory: &dyn Memory) -> Outcome {
        let table = &mut *self.table.lock();
        let mut outcome = Ok(());
        let calls = bed.pages.len() as u64;
        bed.pages.retain(|page| {
            let unmapped = memory.unmap(page.home.clone());
            if unmapped.is_ok() {
                release_later(table, page.handle, length(&page.home), &bed.pool);
            }
            outcome = outcome.and(unmapped);
            unmapped.is_err()
        });
        self.ledger
            .lock()
            .enter(&bed.pool, |book| book.driver_calls += calls);
        outcome.and(self.clear_litter(table, memory))
    }

    /// Releases idle pages, those of `pool` first, until its `sleepers` fit.
    pub(super) fn make_room_for(&self, pool: &Account, sleepers: &[Sleeper]) -> Outcome {
        let needs = pages_under(sleepers, self.abilities().granule);
        let needed: u64 = needs.iter().map(|(home, _)| length(home)).sum();
        let lacking = || -> Outcome<u64> {
            let free = self.free_bytes(&*self.backend.enter()?)?;
            Ok(needed.saturating_sub(self.room(pool, free)))
        };
        if lacking()? > 0 && self.could_ever_fit(pool, needed) {
            self.trim(Some(pool), 0, Patience::Bounded)?;
            let keep = self.book(None).reserved.saturating_sub(lacking()?);
            self.trim(None, keep, Patience::Bounded)?;
        }
        Ok(())
    }

    /// Maps new pages under `sleepers`. After a failure the bed may have some of them.
    pub(super) fn bring_in(
        &self,
        bed: &mut Bed,
        memory: &dyn Memory,
        sleepers: &[Sleeper],
    ) -> Result<(), SleepError> {
        self.evict(bed, memory)?;
        let needs = pages_under(sleepers, self.abilities().granule);
        let needed = needs.iter().map(|(home, _)| length(home)).sum();
        let pool = Arc::clone(&bed.pool);
        let room = || Ok::<_, Status>(self.room(&pool, self.free_bytes(memory)?));

        let mut table = self.table.lock();
        let made = if needed <= room()? {
            let mut needs = needs.into_iter();
            needs.try_for_each(|need| self.add_page(&mut table, bed, memory, need))
        } else {
            Err(Status::OUT_OF_MEMORY)
        };
        drop(table);
        match made {
            Ok(()) => {
                self.note_growth(memory);
                Ok(())
            }
            Err(Status::OUT_OF_MEMORY) => {
                self.evict(bed, memory)?;
                let available = self.available_to(&pool);
                Err(SleepError::CardFull { needed, available })
            }
            Err(status) => Err(status.into()),
        }
    }

    fn add_page(
        &self,
        table: &mut PageTable,
        bed: &mut Bed,
        memory: &dyn Memory,
        (home, stream): Need,
    ) -> Outcome {
        let size = length(&home);
        let handle = memory.create(size)?;
        self.ledger.lock().enter(&bed.pool, |book| {
            book.driver_calls += 3;
            book.pages_created += 1;
            book.add_reserved(size);
        });
        let mapped = memory.map(handle, home.clone());
        mapped.inspect_err(|_| release_later(table, handle, size, &bed.pool))?;
        bed.pages.push(Resident {
            home: home.clone(),
            handle,
            stream,
        });
        memory.grant(home)
    }
}

fn release_later(table: &mut PageTable, handle: Handle, size: u64, pool: &Arc<Account>) {
    let pool = Arc::clone(pool);
    table.litter.push(Litter::Page {
        handle,
        size,
        users: None,
        pool,
    });
}

/// Covers the granules that `sleepers`, in address order, touch, and no others.
fn pages_under(sleepers: &[Sleeper], granule: u64) -> Vec<Need> {
    let total: u64 = sleepers.iter().map(|sleeper| sleeper.block.size).sum();
    let largest = ((total / PAGES_PER_WAKE).min(MAX_PAGE) / granule).max(1) * granule;
    let mut needs: Vec<Need> = Vec::new();
    for sleeper in sleepers {
        let Range { start, end } = sleeper.range();
        let covered = needs.last().map_or(0, |(home, _)| home.end);
        let mut next = covered.max(start - start % granule);
        while next < end {
            let page = next..(next + largest).min(end.next_multiple_of(granule));
            next = page.end;
            needs.push((page, Arc::clone(&sleeper.stream)));
        }
    }
    needs
}

fn length(range: &Range<u64>) -> u64 {
    range.end - range.start
}
