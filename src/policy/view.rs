//! What the planner is shown of a card.

use std::borrow::Cow;
use std::ops::Range;

use super::holes::Holes;
use crate::heap::Zone;
use crate::range_map::RangeMap;

pub(crate) struct View<'a> {
    /// The pages that a plan may use.
    pub(crate) idle: &'a [IdlePage],
    pub(crate) mappings: Mappings<'a>,
    /// What the lane has free on partly used pages, in address order. An empty one marks the end of
    /// a full page that has no neighbour.
    pub(crate) free_edges: &'a [Range<u64>],
    pub(crate) holes: &'a Holes,
    /// The sizes and addresses of pages are multiples of this.
    pub(crate) granule: u64,
}

/// A page that no block uses.
#[derive(Clone, Debug)]
pub(crate) struct IdlePage {
    pub(crate) home: Range<u64>,
    /// Its number in the page table.
    pub(crate) number: usize,
    pub(crate) zone: Zone,
    /// The last epoch in which its lane used it.
    pub(crate) epoch: u64,
    /// Whether that epoch has finished.
    pub(crate) is_finished: bool,
    /// Which of the lanes that were searched has it.
    pub(crate) lane: u32,
}

impl IdlePage {
    pub(crate) fn size(&self) -> u64 {
        self.home.end - self.home.start
    }

    #[cfg(test)]
    pub(super) fn of_size(size: u64, is_finished: bool) -> Self {
        Self {
            home: 0..size,
            number: 0,
            zone: Zone::Large,
            epoch: 0,
            is_finished,
            lane: 0,
        }
    }
}

/// The homes and aliases of the idle pages, perhaps among those of others.
pub(crate) struct Mappings<'a> {
    /// Each with a key to its page.
    pub(super) all: Cow<'a, RangeMap<usize>>,
    /// By key, an index into the idle pages.
    pub(super) indices: Vec<Option<u32>>,
}

impl<'a> Mappings<'a> {
    /// `all` has the card's, each with its page's number, which is under `page_count`.
    pub(crate) fn among(all: &'a RangeMap<usize>, page_count: usize, idle: &[IdlePage]) -> Self {
        let mut indices = vec![None; page_count];
        for (page, index) in idle.iter().zip(0..) {
            indices[page.number] = Some(index);
        }
        let all = Cow::Borrowed(all);
        Self { all, indices }
    }

    /// `own` has only those of the `idle_count` pages, each with its page's index.
    pub(crate) fn only(own: RangeMap<usize>, idle_count: usize) -> Self {
        let indices = (0..idle_count as u32).map(Some).collect();
        let all = Cow::Owned(own);
        Self { all, indices }
    }
}
