//! Which pages a card has, and where each is mapped.

use std::ops::Range;
use std::sync::Arc;

use crate::backend::{Handle, Properties};
use crate::books::Pool;
use crate::order::Work;
use crate::policy::tuning::{MAX_ALIASES, MAX_LOOP_ALIASES, SORT_COST};
use crate::policy::{History, Holes, IdlePage, Mappings};
use crate::range_map::RangeMap;

pub(super) struct PageTable {
    /// By number. A number is used again once its page has gone.
    pages: Vec<Option<Page>>,
    /// Every home and alias, with the number of its page.
    mappings: RangeMap<usize>,
    spare_numbers: Vec<usize>,
    holes: Holes,
    garbage: Vec<Garbage>,
    history: History,
    has_aliases: bool,
    can_map: bool,
}

struct Page {
    handle: Handle,
    home: u64,
    size: u64,
    /// Their addresses, oldest first, each with the work that may still use the page there.
    aliases: Vec<(u64, Work)>,
    /// The alias that it has left for a block of a loop, and returns to once it is idle.
    origin: Option<u64>,
}

/// A driver call that is still to be made. It stays on the list until it has succeeded.
pub(super) struct Garbage {
    pub(super) call: Call,
    /// The work that must finish first.
    pub(super) last_use: Option<Work>,
    /// Where the call is counted.
    pub(super) pool: Arc<Pool>,
}

pub(super) enum Call {
    Unmap(Range<u64>, Addresses),
    Release(Handle, u64),
}

/// Whose some addresses are while nothing is mapped there.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Addresses {
    /// Anybody's: they are among the holes.
    Common,
    /// Kept out of the holes, for a sleeping pool.
    Kept,
}

impl PageTable {
    pub(super) fn new(properties: &Properties) -> Self {
        Self {
            pages: Vec::new(),
            mappings: RangeMap::default(),
            spare_numbers: Vec::new(),
            holes: Holes::new(properties.addresses.clone(), properties.granule),
            garbage: Vec::new(),
            history: History::default(),
            has_aliases: properties.has_aliases,
            can_map: properties.can_map(),
        }
    }

    /// Those that lie within a lane's block are all homes.
    pub(super) fn mappings(&self) -> &RangeMap<usize> {
        &self.mappings
    }

    pub(super) fn mappings_of(&self, idle: &[IdlePage]) -> Mappings<'_> {
        if idle.len() * SORT_COST >= self.pages.len() - self.spare_numbers.len() {
            return Mappings::among(&self.mappings, self.pages.len(), idle);
        }
        let own = idle.iter().enumerate().flat_map(|(index, idle)| {
            let page = self.page(idle.number);
            let starts = page.aliases.iter().map(|&(alias, _)| alias);
            (starts.chain([page.home])).map(move |start| (start..start + page.size, index))
        });
        Mappings::only(own.collect(), idle.len())
    }

    /// The home of every page, with the number of its aliases.
    pub(super) fn homes(&self) -> impl Iterator<Item = (Range<u64>, usize)> {
        let pages = self.pages.iter().flatten();
        pages.map(|page| (page.home..page.home + page.size, page.aliases.len()))
    }

    /// Where the page with this number is to return to.
    pub(super) fn origin(&self, number: usize) -> Option<u64> {
        self.page(number).origin
    }

    pub(super) fn handle(&self, home: u64) -> Handle {
        self.page(self.number_at(home)).handle
    }

    pub(super) fn holes(&self) -> &Holes {
        &self.holes
    }

    pub(super) fn holes_mut(&mut self) -> &mut Holes {
        &mut self.holes
    }

    pub(super) fn history(&mut self) -> &mut History {
        &mut self.history
    }

    pub(super) fn garbage(&self) -> &[Garbage] {
        &self.garbage
    }

    pub(super) fn add_garbage(&mut self, call: Call, last_use: Option<Work>, pool: &Arc<Pool>) {
        let pool = Arc::clone(pool);
        self.garbage.push(Garbage {
            call,
            last_use,
            pool,
        });
    }

    /// Forgets the garbage for which `make_call` says that it has succeeded.
    pub(super) fn clear_garbage(&mut self, mut make_call: impl FnMut(&Garbage) -> bool) {
        self.garbage.retain(|garbage| {
            let is_done = make_call(garbage);
            if let (true, Call::Unmap(range, Addresses::Common)) = (is_done, &garbage.call) {
                self.holes.give_back(range.clone());
            }
            !is_done
        });
    }

    pub(super) fn insert(&mut self, home: Range<u64>, handle: Handle) {
        let number = self.spare_numbers.pop().unwrap_or_else(|| {
            self.pages.push(None);
            self.pages.len() - 1
        });
        self.pages[number] = Some(Page {
            handle,
            home: home.start,
            size: home.end - home.start,
            aliases: Vec::new(),
            origin: None,
        });
        self.mappings.insert(home, number);
    }

    /// Makes `new`, where the page with this number is mapped already, its home, and the old one an alias.
    pub(super) fn rehome(&mut self, number: usize, new: u64, last_use: Work, pool: &Arc<Pool>) {
        let mut page = self.pages[number].take().expect("a page's number");
        match page.aliases.iter().rposition(|&(alias, _)| alias == new) {
            Some(revived) => drop(page.aliases.remove(revived)),
            None => self.mappings.insert(new..new + page.size, number),
        }
        let old = std::mem::replace(&mut page.home, new);
        page.aliases.push((old, last_use));
        let must_return = self.history.is_unsettled() && self.has_aliases;
        page.origin = (page.origin.or(Some(old))).filter(|&origin| must_return && origin != new);
        let most = if self.history.is_looping() {
            MAX_LOOP_ALIASES
        } else {
            MAX_ALIASES
        };
        while page.aliases.len() > most * usize::from(self.has_aliases) {
            let is_oldest_needed = page.origin == Some(page.aliases[0].0);
            let (oldest, last_use) = page.aliases.remove(usize::from(is_oldest_needed));
            self.discard_mapping(oldest, Addresses::Common, Some(last_use), pool);
        }
        self.pages[number] = Some(page);
    }

    /// Makes garbage of every alias, to win back addresses.
    pub(super) fn discard_aliases(&mut self, pool: &Arc<Pool>) {
        let aliases = self.pages.iter_mut().flatten().flat_map(|page| {
            page.origin = None;
            page.aliases.drain(..)
        });
        for (alias, last_use) in aliases.collect::<Vec<_>>() {
            self.discard_mapping(alias, Addresses::Common, Some(last_use), pool);
        }
    }

    /// Makes garbage of a page that only `last_use` may still use. All work that used it through an
    /// alias was ordered before theirs.
    pub(super) fn discard(
        &mut self,
        home: u64,
        addresses: Addresses,
        last_use: Option<Work>,
        pool: &Arc<Pool>,
    ) {
        let number = self.number_at(home);
        let page = self.pages[number].take().expect("a page's number");
        self.spare_numbers.push(number);
        for (alias, _) in page.aliases {
            self.discard_mapping(alias, Addresses::Common, last_use.clone(), pool);
        }
        self.discard_mapping(home, addresses, last_use.clone(), pool);
        self.add_garbage(Call::Release(page.handle, page.size), last_use, pool);
    }

    /// Makes `ranges`, which were kept, common again. What is mapped there stays so for now.
    pub(super) fn stop_keeping(&mut self, ranges: &[Range<u64>]) {
        for range in ranges {
            self.holes.give_back(range.clone());
        }
        for range in ranges {
            let above = self.mappings.above(range.start);
            let mapped = above.take_while(|(mapped, _)| mapped.start < range.end);
            mapped.for_each(|(mapped, _)| self.holes.take(mapped.clone()));
        }
        for garbage in &mut self.garbage {
            if let Call::Unmap(left, addresses @ Addresses::Kept) = &mut garbage.call
                && ranges.iter().any(|range| range.contains(&left.start))
            {
                self.holes.take(left.clone());
                *addresses = Addresses::Common;
            }
        }
    }

    fn page(&self, number: usize) -> &Page {
        self.pages[number].as_ref().expect("a page's number")
    }

    fn number_at(&self, home: u64) -> usize {
        *self.mappings.get(home).expect("a page's home")
    }

    fn discard_mapping(
        &mut self,
        address: u64,
        addresses: Addresses,
        last_use: Option<Work>,
        pool: &Arc<Pool>,
    ) {
        let (range, _) = self.mappings.remove(address).expect("a mapping");
        if self.can_map {
            self.add_garbage(Call::Unmap(range, addresses), last_use, pool);
        }
    }
}
