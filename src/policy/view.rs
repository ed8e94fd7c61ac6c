//! What the planner is shown of a card.

use std::ops::Range;

use super::holes::Holes;
use crate::heap::Zone;

pub(crate) struct View<'a> {
    /// The pages that a plan may use.
    pub(crate) idle: &'a [IdlePage],
    /// In address order.
    pub(crate) spots: Vec<Spot>,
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

/// Addresses that could serve at once: the home or an alias of an idle page, or what the lane has
/// free on a partly used page. An empty one marks the end of a full page that has no neighbour.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Spot {
    pub(super) range: Range<u64>,
    /// An index into the idle pages.
    pub(super) page: Option<u32>,
}

impl Spot {
    pub(crate) fn page(range: Range<u64>, index: u32) -> Self {
        let page = Some(index);
        Self { range, page }
    }

    pub(crate) fn free_edge(range: Range<u64>) -> Self {
        Self { range, page: None }
    }

    /// Sorts by this.
    pub(crate) fn order(&self) -> (u64, u64) {
        (self.range.start, self.range.end)
    }
}
