//! Tells the simulated driver where blocks begin and end, so that it can judge their reuse, and when
//! a request is refused, which it would otherwise never learn.

#![allow(unsafe_code)]

use std::sync::Arc;

use super::graph_pool;
use crate::pool::{Account, Card, Event, Observer};
use crate::shim::driver_symbol;

struct RaceDetector {
    begin: extern "C" fn(address: u64, bytes: u64),
    begin_shared: extern "C" fn(address: u64, bytes: u64),
    end: extern "C" fn(address: u64),
    refused: extern "C" fn(),
}

/// `None` on a real driver, which lacks these functions.
pub(super) fn race_detector() -> Option<Arc<dyn Observer>> {
    let symbols = [
        c"tallow_sim_watches_blocks",
        c"tallow_sim_block_begin",
        c"tallow_sim_shared_block_begin",
        c"tallow_sim_block_end",
        c"tallow_sim_block_refused",
    ];
    let [
        Some(is_watching),
        Some(begin),
        Some(begin_shared),
        Some(end),
        Some(refused),
    ] = symbols.map(driver_symbol)
    else {
        return None;
    };
    // SAFETY: these are the simulated driver's signatures, and any argument is safe.
    let (is_watching, detector) = unsafe {
        use std::mem::transmute;
        let detector = RaceDetector {
            begin: transmute::<usize, extern "C" fn(u64, u64)>(begin),
            begin_shared: transmute::<usize, extern "C" fn(u64, u64)>(begin_shared),
            end: transmute::<usize, extern "C" fn(u64)>(end),
            refused: transmute::<usize, extern "C" fn()>(refused),
        };
        (
            transmute::<usize, extern "C" fn() -> i32>(is_watching),
            detector,
        )
    };
    (is_watching() != 0).then(|| Arc::new(detector) as _)
}

impl Observer for RaceDetector {
    fn observe(&self, _: &Card, pool: &Account, event: &Event) {
        match event {
            Event::Allocated { block, .. } if graph_pool::is_its_account(pool) => {
                (self.begin_shared)(block.address, block.size);
            }
            Event::Allocated { block, .. } => (self.begin)(block.address, block.size),
            Event::Freed { block, .. } => (self.end)(block.address),
            Event::OutOfMemory(_) => (self.refused)(),
            _ => {}
        }
    }
}
