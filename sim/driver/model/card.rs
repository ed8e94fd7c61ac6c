//! The cards: their attributes, and how much of their memory is taken.

use super::Driver;
use super::calls::Step;
use crate::protocol::sharing::{Sharing, Turn};
use crate::protocol::{Code, MIB, Quirk, Settings};
use crate::support::table::Handle;
use crate::{Result, require, valid};

/// The unit in which the driver takes physical memory.
pub const GRANULARITY: u64 = 2 * MIB;

#[derive(Default)]
pub struct Card {
    /// Its number on the machine, which is not its ordinal if some cards are hidden.
    pub number: usize,
    pub total: u64,
    /// What this process has taken.
    pub used: u64,
    pub peak: u64,
    /// The most that it has seen all processes of the run hold at once.
    shared_peak: u64,
    /// What a test says that other processes have taken.
    pub foreign: u64,
    /// Zero until the primary context is first retained.
    pub primary: Handle,
    pub default_pool: Handle,
    pub current_pool: Handle,
    /// The sum of small plain allocations, which share pages.
    pub small: u64,
    pub graph_used: u64,
    pub graph_reserved: u64,
}

impl Card {
    pub fn new(number: usize, total: u64, pool: Handle) -> Self {
        Self {
            number,
            total,
            default_pool: pool,
            current_pool: pool,
            ..Self::default()
        }
    }

    fn held_by_others(&self, turn: Option<&Turn<'_>>) -> u64 {
        let held = turn.and_then(|turn| turn.held_by_others(self.number).ok());
        held.unwrap_or(0)
    }

    fn free_beside(&self, others: u64) -> u64 {
        (self.total - self.used).saturating_sub(self.foreign.saturating_add(others))
    }
}

/// The numbers of the cards that a process of a shared run sees. As on a real driver, the list ends
/// at the first that is not there.
pub fn visible(settings: &Settings) -> Vec<usize> {
    let count = settings.cards.len();
    let chosen = std::env::var("CUDA_VISIBLE_DEVICES").ok();
    let Some(chosen) = chosen.filter(|_| settings.sharing().is_some()) else {
        return (0..count).collect();
    };
    let number = |text: &str| text.trim().parse().ok().filter(|&number| number < count);
    chosen.split(',').map_while(number).take(count).collect()
}

/// A process that outlives its run finds no files to share by, and has the cards to itself.
fn take_turn(sharing: &mut Option<Sharing>) -> Option<Turn<'_>> {
    sharing.as_mut()?.turn().ok()
}

fn publish(turn: Option<Turn<'_>>, cards: &[Card]) {
    if let Some(mut turn) = turn {
        let _ = turn.publish(cards.iter().map(|card| (card.number, card.used)));
    }
}

/// Rounds up. A size too large for that stays too large for any card.
pub fn round_up(bytes: u64, unit: u64) -> u64 {
    bytes.checked_next_multiple_of(unit).unwrap_or(u64::MAX)
}

impl Driver {
    /// Checks a `CUdevice`.
    pub fn card(&self, device: i32) -> Result<usize> {
        let card = usize::try_from(device).ok();
        card.filter(|&card| card < self.cards.len())
            .ok_or(Code::INVALID_DEVICE)
    }

    /// Whether `card` can be given access to the memory of `home`.
    pub fn can_reach(&self, card: usize, home: usize) -> bool {
        card == home || !self.has(Quirk::NoPeerAccess)
    }

    /// Checks that every card in the set `access` can reach the memory of `home`.
    pub(super) fn check_reach(&self, access: u64, home: usize) -> Result {
        let mut cards = (0..self.cards.len()).filter(|card| access >> card & 1 == 1);
        require(
            cards.all(|card| self.can_reach(card, home)),
            Code::INVALID_DEVICE,
        )
    }

    pub(super) fn out_of_memory(&mut self, card: usize, bytes: u64) -> Code {
        self.journal.refuse(self.cards[card].number, bytes);
        Code::OUT_OF_MEMORY
    }

    /// What no process has taken.
    pub fn free_bytes(&mut self, card: usize) -> u64 {
        let (card, turn) = (&self.cards[card], take_turn(&mut self.sharing));
        card.free_beside(card.held_by_others(turn.as_ref()))
    }

    pub(super) fn charge(&mut self, card: usize, bytes: u64) -> Result {
        let (own, turn) = (&mut self.cards[card], take_turn(&mut self.sharing));
        let others = own.held_by_others(turn.as_ref());
        if bytes > own.free_beside(others) {
            drop(turn);
            return Err(self.out_of_memory(card, bytes));
        }
        own.used += bytes;
        own.peak = own.peak.max(own.used);
        if own.used + others > own.shared_peak {
            own.shared_peak = own.used + others;
            self.journal.peak(own.number, own.shared_peak);
        }
        publish(turn, &self.cards);
        Ok(())
    }

    pub(super) fn refund(&mut self, card: usize, bytes: u64) {
        self.cards[card].used -= bytes;
        publish(take_turn(&mut self.sharing), &self.cards);
    }

    /// Changes the size of something that the driver maps for itself, priced as one page.
    pub(super) fn resize(&mut self, card: usize, from: u64, to: u64) -> Result {
        if to > from {
            self.charge(card, to - from)?;
            let steps = [Step::Create, Step::Map, Step::SetAccess];
            self.calls.price(&steps, to - from);
        } else {
            self.shrink(card, from - to);
        }
        Ok(())
    }

    pub(super) fn shrink(&mut self, card: usize, bytes: u64) {
        if bytes > 0 {
            self.refund(card, bytes);
            self.calls.price(&[Step::Unmap, Step::Release], bytes);
        }
    }

    /// A `CUdevice_attribute`, for a card like an A100 in all but its compute capability.
    pub fn attribute(&self, attribute: u32, device: i32) -> Result<i32> {
        let card = self.card(device)?;
        valid((1..=162).contains(&attribute))?;
        let capability = self.settings.capability_of(self.cards[card].number) as i32;
        let virtual_memory = !self.has(Quirk::NoVirtualMemory);
        Ok(match attribute {
            1..=3 => 1024,         // threads in a block, and its first two sides
            4 => 64,               // a block's third side
            5 | 11 => i32::MAX,    // a grid's first side; pitch
            6 | 7 => 65_535,       // a grid's other sides
            8 => 48 << 10,         // shared memory in a block
            9 | 12 | 82 => 65_536, // constant memory; registers
            10 | 106 => 32,        // warp size; blocks in a multiprocessor
            13 | 36 => 1_410_000,  // clock rates
            14 => 512,             // texture alignment
            16 => 108,             // multiprocessors
            18 => self.has(Quirk::Integrated).into(),
            33 => card as i32 + 1, // PCI bus
            37 => 5120,            // memory bus width
            38 => 40 << 20,        // L2 cache
            39 => 2048,            // threads in a multiprocessor
            75 => capability / 10,
            76 => capability % 10,
            81 => 164 << 10, // shared memory in a multiprocessor
            97 => 163 << 10, // shared memory that a block may opt in to
            102 | 103 | 110 => virtual_memory.into(),
            115 => (!self.has(Quirk::NoPools)).into(),
            141 => (virtual_memory && self.version() >= 12020).into(),
            145 => (virtual_memory && self.version() >= 13000).into(),
            15 | 19 | 31 | 41 | 78 | 83 | 89 | 95 | 99 | 116 => 1,
            _ => 0,
        })
    }
}
