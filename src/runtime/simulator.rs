//! Tells the simulated driver where blocks begin and end, so that it can judge their reuse, and when
//! a request is refused, which it would otherwise never learn.

#![allow(unsafe_code)]

use std::sync::Arc;

use crate::books::Pool;
use crate::card::Card;
use crate::lanes::{Event, Observer};
use crate::shim::driver_symbol;

#[derive(Clone, Copy)]
pub(super) struct RaceDetector {
    is_watching: extern "C" fn() -> i32,
    begin: extern "C" fn(address: u64, bytes: u64),
    begin_shared: extern "C" fn(address: u64, bytes: u64),
    end: extern "C" fn(address: u64),
    refused: extern "C" fn(),
    /// The id of the pool whose blocks several graphs share.
    graph_pool: u64,
}

impl RaceDetector {
    /// `None` on a real driver, which lacks these functions.
    #[allow(clippy::missing_transmute_annotations)]
    pub(super) fn find(graph_pool: &Pool) -> Option<Self> {
        use std::mem::transmute;
        // SAFETY: these are the simulated driver's signatures, and any argument is safe.
        unsafe {
            Some(Self {
                is_watching: transmute(driver_symbol(c"tallow_sim_watches_blocks")?),
                begin: transmute(driver_symbol(c"tallow_sim_block_begin")?),
                begin_shared: transmute(driver_symbol(c"tallow_sim_shared_block_begin")?),
                end: transmute(driver_symbol(c"tallow_sim_block_end")?),
                refused: transmute(driver_symbol(c"tallow_sim_block_refused")?),
                graph_pool: graph_pool.id(),
            })
        }
    }

    pub(super) fn watch(self, card: &Card) {
        if (self.is_watching)() != 0 {
            card.lanes().observers().add(Arc::new(self));
        }
    }
}

impl Observer for RaceDetector {
    fn observe(&self, _: usize, pool: &Pool, event: &Event) {
        match event {
            Event::Allocated { block, .. } if pool.id() == self.graph_pool => {
                (self.begin_shared)(block.address, block.size);
            }
            Event::Allocated { block, .. } => (self.begin)(block.address, block.size),
            Event::Freed { block, .. } => (self.end)(block.address),
            Event::OutOfMemory(_) => (self.refused)(),
            _ => {}
        }
    }
}
