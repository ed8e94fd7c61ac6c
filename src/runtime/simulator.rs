//! Tells the simulated driver where blocks begin and end, so that it can judge their reuse, and which
//! refusals reach the program, since tallow recovers from most of those that the driver gives it.

#![allow(unsafe_code)]

use std::env;
use std::ops::Range;
use std::sync::Arc;

use crate::backend::Status;
use crate::books::Pool;
use crate::card::Card;
use crate::channel::Machine;
use crate::heap::Block;
use crate::lanes::{Event, Observer};
use crate::shim::driver_symbol;
use crate::stacks::Origin;

/// Gives the text of a block's label, if it has one.
pub(crate) type LabelText = fn(u32) -> Option<Arc<str>>;

#[derive(Clone, Copy)]
pub(crate) struct RaceDetector {
    is_watching: extern "C" fn() -> i32,
    begin: extern "C" fn(address: u64, bytes: u64),
    begin_shared: extern "C" fn(address: u64, bytes: u64),
    filled: extern "C" fn(address: u64),
    end: extern "C" fn(address: u64),
    store: extern "C" fn(address: u64),
    name_owner: unsafe extern "C" fn(address: u64, bytes: u64, name: *const u8, length: usize),
    refusal_caught: extern "C" fn(),
    refused: extern "C" fn(),
    bytes_refused: extern "C" fn(card: usize, bytes: u64),
    label_text: LabelText,
    /// The id of the pool whose blocks several graphs share.
    graph_pool: u64,
}

impl RaceDetector {
    /// `None` on a real driver, which lacks these functions.
    #[allow(clippy::missing_transmute_annotations)]
    pub(super) fn find(graph_pool: &Pool, label_text: LabelText) -> Option<Self> {
        use std::mem::transmute;
        // SAFETY: these are the simulated driver's signatures, and those that are safe take any argument.
        unsafe {
            Some(Self {
                is_watching: transmute(driver_symbol(c"tallow_sim_watches_blocks")?),
                begin: transmute(driver_symbol(c"tallow_sim_block_begin")?),
                begin_shared: transmute(driver_symbol(c"tallow_sim_shared_block_begin")?),
                filled: transmute(driver_symbol(c"tallow_sim_block_filled")?),
                store: transmute(driver_symbol(c"tallow_sim_store")?),
                end: transmute(driver_symbol(c"tallow_sim_block_end")?),
                refused: transmute(driver_symbol(c"tallow_sim_block_refused")?),
                name_owner: transmute(driver_symbol(c"tallow_sim_block_owner")?),
                refusal_caught: transmute(driver_symbol(c"tallow_sim_refusal_caught")?),
                bytes_refused: transmute(driver_symbol(c"tallow_sim_bytes_refused")?),
                label_text,
                graph_pool: graph_pool.id(),
            })
        }
    }

    /// Only the processes of one run whose cards are shared are each other's neighbours.
    pub(super) fn machine(self) -> Machine {
        let settings = env::var("TALLOW_SIM").unwrap_or_default();
        let is_shared = settings.split(',').any(|setting| setting == "shared:true");
        let run = env::var_os("TALLOW_SIM_JOURNAL").filter(|run| is_shared && !run.is_empty());
        Machine::simulated(run.as_ref().map(|run| run.as_encoded_bytes()))
    }

    /// From now on, a refusal counts only if tallow passes it on.
    pub(super) fn answer_for_refusals(self) {
        Status::tell_of_refusals(self.refusal_caught);
    }

    pub(super) fn note_refusal(self) {
        (self.refused)();
    }

    fn begin_block(&self, pool: &Pool, block: &Block) {
        match pool.id() == self.graph_pool {
            true => (self.begin_shared)(block.address, block.size),
            false => (self.begin)(block.address, block.size),
        }
        let owner = match (self.label_text)(Origin::of(block.label).label) {
            Some(label) => format!("{label:?} in the pool {:?}", pool.name()),
            None => format!("the pool {:?}", pool.name()),
        };
        self.name(block.range(), &owner);
    }

    /// For bytes that are in no lane, and have their contents already.
    pub(crate) fn begin_filled(&self, block: Range<u64>, owner: &str) {
        (self.begin)(block.start, block.end - block.start);
        (self.filled)(block.start);
        self.name(block, owner);
    }

    pub(crate) fn end(&self, address: u64) {
        (self.end)(address);
    }

    /// Promises that only copies will touch `pinned`, so that a dry run need not fill it.
    pub(crate) fn note_store(&self, pinned: &[u8]) {
        (self.store)(pinned.as_ptr().addr() as u64);
    }

    fn name(&self, Range { start, end }: Range<u64>, owner: &str) {
        // SAFETY: the text outlasts the call.
        unsafe { (self.name_owner)(start, end - start, owner.as_ptr(), owner.len()) };
    }

    pub(super) fn is_watching(self) -> bool {
        (self.is_watching)() != 0
    }

    pub(super) fn watch(self, card: &Card) {
        if self.is_watching() {
            card.lanes().observers().add(Arc::new(self));
        }
    }
}

impl Observer for RaceDetector {
    fn observe(&self, _: usize, pool: &Pool, event: &Event) {
        match event {
            Event::Allocated { block, .. } => self.begin_block(pool, block),
            Event::Freed { block, .. } => (self.end)(block.address),
            Event::OutOfMemory(lack) => (self.bytes_refused)(lack.device, lack.requested),
            _ => {}
        }
    }

    fn note_filled(&self, block: &Block) {
        (self.filled)(block.address);
    }
}
