//! Carries out a miss's plan, wholly or not at all.

use std::ops::Range;
use std::sync::Arc;

use super::growth::Filling;
use super::lane::Cache;
use super::pages::{Litter, PageTable};
use super::placement::Window;
use super::survey::{Claim, Survey};
use super::timeline::merge_ticket;
use super::{Card, Lane};
use crate::backend::{Handle, Memory, Outcome};
use crate::heap::Request;
use crate::safeguard::Safeguard;
use crate::sync::MutexGuard;

/// The pages that will hold a block, in address order.
pub(super) struct Transfer {
    /// Idle pages, each with its new home.
    reused: Vec<(Claim, u64)>,
    /// How many of the last of `reused` are not mapped there yet.
    moved: usize,
    /// The sizes of new pages.
    created: Vec<u64>,
    /// Where the moved and the new pages go.
    fresh: Range<u64>,
    /// Idle pages that go back to the driver.
    traded: Vec<Claim>,
}

/// Driver calls made so far, to be kept or undone.
#[derive(Default)]
struct Progress {
    calls: u64,
    created: Vec<(Handle, u64)>,
    mapped: Vec<Range<u64>>,
}

impl Transfer {
    pub(super) fn new(survey: Survey<'_>, window: Window, filling: Filling) -> Self {
        let (mut chosen, mut homes): (Vec<_>, Vec<_>) = window.pages.into_iter().unzip();
        let mut end = window.end;
        for &index in &filling.moved {
            chosen.push(index);
            homes.push(end);
            end += survey.idle[index].size();
        }
        chosen.extend(filling.traded);
        let mut claims = survey.claim(&chosen);
        Self {
            traded: claims.split_off(homes.len()),
            reused: claims.into_iter().zip(homes).collect(),
            moved: filling.moved.len(),
            fresh: window.end..end + filling.created.iter().sum::<u64>(),
            created: filling.created,
        }
    }
}

impl Card {
    /// Gives the plan's pages to `lane` and has `serve` find the block there, unless another
    /// thread was quicker.
    pub(super) fn carry_out(
        &self,
        table: &mut PageTable,
        memory: Option<&dyn Memory>,
        lane: &Arc<Lane>,
        request: Request,
        mut plan: Transfer,
        serve: impl FnOnce(MutexGuard<'_, Cache>) -> Option<u64>,
    ) -> Outcome<Option<u64>> {
        let can_map = self.abilities().addresses.is_some();
        if let Some(memory) = memory.filter(|_| !plan.traded.is_empty()) {
            for claim in plan.traded.drain(..) {
                self.clear_owner(claim.home.start);
                table.discard(
                    claim.home.start,
                    can_map,
                    Some(claim.users),
                    &claim.lane.pool,
                );
            }
            // First, so that the pool does not grow. If it fails, the card may still have room.
            let _ = self.clear_litter(table, memory);
        }
        let memory = memory.filter(|_| !plan.fresh.is_empty());
        let mut progress = Progress::default();
        let prepared = memory
            .map_or(Ok(()), |memory| {
                progress.make_calls(table, memory, &plan, can_map)
            })
            .and_then(|()| self.order_behind_users(lane, &plan));
        self.book_progress(table, lane, &progress);
        if let Err(status) = prepared {
            for (claim, _) in plan.reused {
                claim.undo(can_map);
            }
            progress.abandon(table, lane);
            if let Some(memory) = memory {
                let _ = self.clear_litter(table, memory);
            }
            return Err(status);
        }

        let moved = plan.moved as u64;
        let (zone, epoch) = (request.zone(), last_use(lane, &plan));
        let homes = self.settle_in(table, lane, plan, &progress.created);
        let mut cache = lane.lock();
        cache.latest_free = cache.latest_free.max(epoch);
        match homes {
            Some(homes) if can_map => cache.heap.add(zone, homes, epoch),
            Some(homes) => cache.heap.add_apart(zone, homes, epoch),
            None => {}
        }
        let address = serve(cache);

        if let Some(memory) = memory {
            self.ledger.lock().enter(&lane.pool, |book| {
                book.pages_moved += moved;
                if address.is_some() {
                    book.misses += 1;
                    book.bytes_missed = book.bytes_missed.wrapping_add(request.size());
                }
            });
            if !progress.created.is_empty() {
                self.note_growth(memory);
            }
        }
        Ok(address)
    }

    /// Makes the lane's stream wait for whatever may still use the plan's pages.
    fn order_behind_users(&self, lane: &Lane, plan: &Transfer) -> Outcome {
        let own = Arc::clone(&lane.lock().timeline);
        let mut awaited = Vec::new();
        for (claim, _) in &plan.reused {
            if !claim.users.is_finished() && !Arc::ptr_eq(&claim.users.timeline, &own) {
                merge_ticket(&mut awaited, &claim.users);
            }
        }
        for ticket in awaited
            .iter()
            .filter(|_| Safeguard::WaitBeforeReuse.is_on())
        {
            ticket.wait_on_device(&own)?;
            self.ledger
                .lock()
                .enter(&lane.pool, |book| book.stream_waits += 1);
        }
        Ok(())
    }

    fn book_progress(&self, table: &mut PageTable, lane: &Lane, progress: &Progress) {
        if let (Some(first), Some(last)) = (progress.mapped.first(), progress.mapped.last()) {
            table.holes.take(first.start..last.end);
        }
        if progress.calls > 0 {
            let bytes = progress.created.iter().map(|&(_, size)| size).sum();
            self.ledger.lock().enter(&lane.pool, |book| {
                book.driver_calls += progress.calls;
                book.pages_created += progress.created.len() as u64;
                book.add_reserved(bytes);
            });
        }
    }

    /// Records the pages' new homes and owner, and returns the range that they cover.
    fn settle_in(
        &self,
        table: &mut PageTable,
        lane: &Arc<Lane>,
        plan: Transfer,
        created: &[(Handle, u64)],
    ) -> Option<Range<u64>> {
        let mut covered: Option<Range<u64>> = None;
        let mut own = |home: Range<u64>| {
            covered = Some(covered.as_ref().map_or(home.start, |so_far| so_far.start)..home.end);
            self.set_owner(home, lane);
        };
        for (claim, home) in plan.reused {
            let size = claim.size();
            if !Arc::ptr_eq(&claim.lane.pool, &lane.pool) {
                let mut ledger = self.ledger.lock();
                ledger.pool(&claim.lane.pool).reserved -= size;
                ledger.pool(&lane.pool).add_reserved(size);
            }
            if home != claim.home.start {
                table.rehome(claim.home.start, home, claim.users, &lane.pool);
            }
            self.clear_owner(claim.home.start);
            own(home..home + size);
        }
        let mut next = plan.fresh.end - plan.created.iter().sum::<u64>();
        for &(handle, size) in created {
            let home = if self.abilities().addresses.is_some() {
                next
            } else {
                handle.0
            };
            table.insert(home, handle, size);
            own(home..home + size);
            next += size;
        }
        covered
    }
}

/// The epoch of `lane` after which no work uses the plan's pages.
fn last_use(lane: &Lane, plan: &Transfer) -> u64 {
    let own = Arc::clone(&lane.lock().timeline);
    let epochs = plan.reused.iter().map(|(claim, _)| match &claim.users {
        users if users.is_finished() => 0,
        users if Arc::ptr_eq(&users.timeline, &own) => users.epoch,
        // It covers the wait that has just been queued.
        _ => own.epoch(),
    });
    epochs.max().unwrap_or(0)
}

impl Progress {
    fn make_calls(
        &mut self,
        table: &PageTable,
        memory: &dyn Memory,
        plan: &Transfer,
        can_map: bool,
    ) -> Outcome {
        // First, since this is the call that is likely to fail.
        for &size in &plan.created {
            self.calls += 1;
            self.created.push((memory.create(size)?, size));
        }
        if !can_map {
            return Ok(());
        }
        let moved = plan.reused[plan.reused.len() - plan.moved..].iter();
        let moved = moved.map(|(claim, _)| {
            let home = claim.home.start;
            (table.pages[&home].handle, claim.size(), Some(home))
        });
        let created = self.created.iter().map(|&(page, size)| (page, size, None));
        let mut address = plan.fresh.start;
        for (handle, size, home) in moved.chain(created) {
            self.calls += 1;
            match home {
                Some(home) => memory.map_again(handle, home, address..address + size)?,
                None => memory.map(handle, address..address + size)?,
            }
            self.mapped.push(address..address + size);
            address += size;
        }
        self.calls += 1;
        memory.grant(plan.fresh.clone())
    }

    /// Nothing has used what was made, so it can go at once.
    fn abandon(self, table: &mut PageTable, lane: &Lane) {
        let pool = || Arc::clone(&lane.pool);
        for range in self.mapped {
            table.litter.push(Litter::Mapping {
                range,
                users: None,
                pool: pool(),
            });
        }
        for (handle, size) in self.created {
            table.litter.push(Litter::Page {
                handle,
                size,
                users: None,
                pool: pool(),
            });
        }
    }
}
