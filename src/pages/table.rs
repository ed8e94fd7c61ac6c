//! Which pages a card has, and where each is mapped.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use crate::backend::{Handle, Properties};
use crate::books::Pool;
use crate::order::Work;
use crate::policy::tuning::{MAX_ALIASES, MAX_LOOP_ALIASES, SORT_COST};
use crate::policy::{History, Holes, IdlePage, Spot};
use crate::range_map::RangeMap;

pub(super) struct PageTable {
    /// By home.
    pages: BTreeMap<u64, Page>,
    /// Every home and alias, with the number of its page.
    mappings: RangeMap<usize>,
    /// By a page's home, the one that it has left for a block of a loop, and returns to once it is idle.
    origins: BTreeMap<u64, u64>,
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
            mappings: RangeMap::default(),
            origins: BTreeMap::new(),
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

    /// The `free_edges`, which are in address order, and every place where an idle page is mapped.
    pub(super) fn spots(&self, idle: &[IdlePage], free_edges: &[Range<u64>]) -> Vec<Spot> {
        let mut free_edges = free_edges.iter().cloned().map(Spot::free_edge).peekable();
        if idle.len() * SORT_COST < self.pages.len() {
            let mut spots = Vec::from_iter(free_edges);
            for (page, index) in idle.iter().zip(0..) {
                let aliases = self.pages[&page.home.start].aliases.iter();
                let starts = aliases.map(|&(alias, _)| alias).chain([page.home.start]);
                spots.extend(starts.map(|start| Spot::page(start..start + page.size(), index)));
            }
            spots.sort_unstable_by_key(Spot::order);
            return spots;
        }
        let mut indices = vec![None; self.pages.len() + self.spare_numbers.len()];
        for (page, index) in idle.iter().zip(0..) {
            indices[page.number] = Some(index);
        }
        let mut spots = Vec::with_capacity(free_edges.len() + self.mappings.len());
        self.mappings.iter().for_each(|(range, number)| {
            if let Some(index) = indices[*number] {
                while let Some(below) = free_edges.next_if(|edge| edge.order().0 <= range.start) {
                    spots.push(below);
                }
                spots.push(Spot::page(range.clone(), index));
            }
        });
        spots.extend(free_edges);
        spots
    }

    /// The home of every page, in address order, with the number of its aliases.
    pub(super) fn homes(&self) -> impl Iterator<Item = (Range<u64>, usize)> {
        (self.pages.iter()).map(|(&home, page)| (home..home + page.size, page.aliases.len()))
    }

    /// Where the page at `home` is to return to, if it is still mapped there.
    pub(super) fn origin(&self, home: u64) -> Option<u64> {
        let origin = *self.origins.get(&home)?;
        let mut aliases = self.pages[&home].aliases.iter();
        aliases.any(|&(alias, _)| alias == origin).then_some(origin)
    }

    /// The part of `range` from the first page that has an origin to the last, if there is any.
    pub(super) fn displaced_within(&self, range: Range<u64>) -> Option<Range<u64>> {
        let mut homes = self.origins.range(range.clone()).map(|(&home, _)| home);
        let first = homes.next()?;
        let last = homes.next_back().unwrap_or(first);
        Some(first..range.end.min(last + self.pages[&last].size))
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
        };
        self.pages.insert(home.start, page);
        self.mappings.insert(home, number);
    }

    /// Makes `new`, where the page is mapped already, its home, and `old` an alias.
    pub(super) fn rehome(&mut self, old: u64, new: u64, last_use: Work, pool: &Arc<Pool>) {
        let mut page = self.pages.remove(&old).expect("a page's home");
        match page.aliases.iter().position(|&(alias, _)| alias == new) {
            Some(revived) => drop(page.aliases.remove(revived)),
            None => self.mappings.insert(new..new + page.size, page.number),
        }
        page.aliases.push((old, last_use));
        let origin = self.origins.remove(&old).unwrap_or(old);
        let origin = (self.history.is_unsettled() && origin != new).then_some(origin);
        self.origins.extend(origin.map(|origin| (new, origin)));
        let most = if self.history.is_looping() {
            MAX_LOOP_ALIASES
        } else {
            MAX_ALIASES
        };
        while page.aliases.len() > most * usize::from(self.has_aliases) {
            let oldest = (page.aliases.iter()).position(|&(alias, _)| Some(alias) != origin);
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
        self.origins.remove(&home);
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
