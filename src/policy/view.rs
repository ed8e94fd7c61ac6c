//! What the planner is shown of a card.

use std::ops::Range;

use super::holes::Holes;
use crate::heap::Zone;

#[derive(Clone, Copy)]
pub(crate) struct View<'a> {
    /// The pages that a plan may use.
    pub(crate) idle: &'a [IdlePage],
    /// What the lane has free on its partly used pages, in address order. An empty range marks the
    /// end of a full page that has no neighbour.
    pub(crate) free_edges: &'a [Range<u64>],
    /// Those of all pages, in address order.
    pub(crate) mappings: &'a [Mapping],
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

/// A page's home, or one of its aliases.
pub(crate) struct Mapping {
    pub(crate) range: Range<u64>,
    /// The page's number.
    pub(crate) page: usize,
}
