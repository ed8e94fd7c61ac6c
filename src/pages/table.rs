//! Which pages a card has, and where each is mapped.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use crate::backend::{Handle, Properties};
use crate::books::Pool;
use crate::order::Work;
use crate::policy::tuning::{MAX_ALIASES, MAX_LOOP_ALIASES};
use crate::policy::{History, Holes, Mapping};

pub(super) struct PageTable {
    /// By home.
    pages: BTreeMap<u64, Page>,
    /// In address order. A miss walks all of them, and only one that calls the driver changes them.
    mappings: Vec<Mapping>,
    spare_numbers: Vec<usize>,
    holes: Holes,
    garbage: Vec<Garbage>,
    history: History,
    has_aliases: bool,
    can_map: bool,
}

struct Page {
    handle: Handle,
    size: u64,
    /// Their addresses, oldest first, each with the work that may still use the page there.
    aliases: Vec<(u64, Work)>,
    /// Small, and unique among the card's pages.
    number: usize,
    /// The home that it has left for a block of a loop, and returns to once it is idle.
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
            pages: BTreeMap::new(),
            mappings: Vec::new(),
            spare_numbers: Vec::new(),
            holes: Holes::new(properties.addresses.clone(), properties.granule),
            garbage: Vec::new(),
            history: History::default(),
            has_aliases: properties.has_aliases,
            can_map: properties.can_map(),
        }
    }

    pub(super) fn mappings(&self) -> &[Mapping] {
        &self.mappings
    }

    /// The mappings that lie wholly within `range`. In a lane's block, they are all homes.
    pub(super) fn within(&self, range: Range<u64>) -> &[Mapping] {
        let above = &self.mappings[self.position(range.start)..];
        let count = above
            .iter()
            .take_while(|mapping| mapping.range.end <= range.end)
            .count();
        &above[..count]
    }

    /// The home of every page, in address order, with the number of its aliases.
    pub(super) fn homes(&self) -> impl Iterator<Item = (Range<u64>, usize)> {
        (self.pages.iter()).map(|(&home, page)| (home..home + page.size, page.aliases.len()))
    }

    /// Where the page at `home` is to return to, if it is still mapped there.
    pub(super) fn origin(&self, home: u64) -> Option<u64> {
        let Page {
            origin, aliases, ..
        } = &self.pages[&home];
        origin.filter(|origin| aliases.iter().any(|(alias, _)| alias == origin))
    }

    pub(super) fn handle(&self, home: u64) -> Handle {
        self.pages[&home].handle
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
        let number = self.spare_numbers.pop().unwrap_or(self.pages.len());
        let page = Page {
            handle,
            size: home.end - home.start,
            aliases: Vec::new(),
            number,
            origin: None,
        };
        self.pages.insert(home.start, page);
        self.add_mapping(home, number);
    }

    /// Makes `new`, where the page is mapped already, its home, and `old` an alias.
    pub(super) fn rehome(&mut self, old: u64, new: u64, last_use: Work, pool: &Arc<Pool>) {
        let mut page = self.pages.remove(&old).expect("a page's home");
        match page.aliases.iter().position(|&(alias, _)| alias == new) {
            Some(revived) => drop(page.aliases.remove(revived)),
            None => self.add_mapping(new..new + page.size, page.number),
        }
        page.aliases.push((old, last_use));
        let is_looping = self.history.is_looping();
        page.origin =
            Some(page.origin.unwrap_or(old)).filter(|&origin| is_looping && origin != new);
        let most = if is_looping {
            MAX_LOOP_ALIASES
        } else {
            MAX_ALIASES
        };
        while page.aliases.len() > most * usize::from(self.has_aliases) {
            let oldest = (page.aliases.iter()).position(|&(alias, _)| Some(alias) != page.origin);
            let (oldest, last_use) = page.aliases.remove(oldest.unwrap_or(0));
            self.discard_mapping(oldest, Addresses::Common, Some(last_use), pool);
        }
        self.pages.insert(new, page);
    }

    /// Makes garbage of every alias, to win back addresses.
    pub(super) fn discard_aliases(&mut self, pool: &Arc<Pool>) {
        let aliases = self
            .pages
            .values_mut()
            .flat_map(|page| page.aliases.drain(..));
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
        let page = self.pages.remove(&home).expect("a page's home");
        self.spare_numbers.push(page.number);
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
            let mapped = &self.mappings[self.position(range.start)..self.position(range.end)];
            (mapped.iter()).for_each(|mapping| self.holes.take(mapping.range.clone()));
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

    fn position(&self, address: u64) -> usize {
        (self.mappings).partition_point(|mapping| mapping.range.start < address)
    }

    fn add_mapping(&mut self, range: Range<u64>, page: usize) {
        let position = self.position(range.start);
        self.mappings.insert(position, Mapping { range, page });
    }

    fn discard_mapping(
        &mut self,
        address: u64,
        addresses: Addresses,
        last_use: Option<Work>,
        pool: &Arc<Pool>,
    ) {
        let range = self.mappings.remove(self.position(address)).range;
        if self.can_map {
            self.add_garbage(Call::Unmap(range, addresses), last_use, pool);
        }
    }
}
