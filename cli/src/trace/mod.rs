//! One model of an allocation history, and the file formats that lead to it and from it.

mod builder;
mod layout;
mod limits;
mod owners;
pub mod perfetto;
pub mod pytorch;
mod ranges;
mod read;
mod table;
#[cfg(test)]
mod tests;

use std::fmt;
use std::ops::RangeInclusive;

pub use owners::{OwnerId, Owners};
pub use ranges::Ranges;
pub use read::read;

/// The number under which recordings have the CPU's pool.
const CPU: u32 = 255;

/// What one card's memory went through.
///
/// A block is allocated exactly once and freed at most once, later. Time never runs backwards.
#[derive(Debug)]
pub struct Trace {
    pub format: Format,
    /// The card's ordinal.
    pub device: u32,
    /// Streams are numbered from 0 as they first appear.
    pub streams: usize,
    pub blocks: Vec<Block>,
    /// The blocks that the driver served, in ascending order.
    by_driver: Vec<BlockId>,
    pub events: Vec<Event>,
    /// How many of the first events stand for what was there before the file's history began.
    pub inherited: usize,
    pub owners: Owners,
    /// What the reader had to leave out or assume.
    pub warnings: Vec<String>,
}

/// The kinds of file that can be read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    Plain,
    Recording,
    PyTorch,
    Rmm,
    Minimalloc,
}

/// An index into [`Trace::blocks`].
pub type BlockId = u32;

/// What one allocation returned.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Block {
    /// As requested, before rounding.
    pub bytes: u64,
    /// 0 where the file does not say.
    pub address: u64,
    pub stream: u32,
    pub owner: OwnerId,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Event {
    /// Since the first event. Always 0 where the file has no clock.
    pub time_us: u64,
    pub action: Action,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    Allocate(BlockId),
    Free {
        block: BlockId,
        stream: u32,
    },
    /// The host waited for a stream.
    Wait {
        stream: u32,
    },
    /// Reserved memory came to be at an address. A page that moves is unmapped, then mapped.
    Map {
        address: u64,
        bytes: u64,
    },
    Unmap {
        address: u64,
        bytes: u64,
    },
    /// A request was refused.
    OutOfMemory {
        bytes: u64,
        available: u64,
        owner: OwnerId,
    },
}

/// The totals just after an event.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Level {
    /// Allocations and frees so far.
    pub ops: u64,
    /// Requested bytes in live blocks.
    pub live: u64,
    pub reserved: u64,
}

/// The first moment at which the most bytes were live.
#[derive(Clone, Copy, Debug, Default)]
pub struct Peak {
    /// How many events had happened.
    pub events: usize,
    pub level: Level,
}

impl Trace {
    pub fn block(&self, id: BlockId) -> &Block {
        &self.blocks[id as usize]
    }

    /// Whether the driver served the block. If so it has no stream, and counts as stream 0's.
    pub fn is_by_driver(&self, id: BlockId) -> bool {
        self.by_driver.binary_search(&id).is_ok()
    }

    pub fn is_on_cpu(&self) -> bool {
        self.device == CPU
    }

    pub fn device_name(&self) -> String {
        if self.is_on_cpu() {
            "CPU".into()
        } else {
            format!("GPU {}", self.device)
        }
    }

    /// Each event, with the totals that it led to.
    pub fn levels(&self) -> impl Iterator<Item = (&Event, Level)> {
        self.events.iter().scan(Level::default(), |level, event| {
            match event.action {
                Action::Allocate(block) => {
                    level.ops += 1;
                    level.live = level.live.saturating_add(self.block(block).bytes);
                }
                Action::Free { block, .. } => {
                    level.ops += 1;
                    level.live = level.live.saturating_sub(self.block(block).bytes);
                }
                Action::Map { bytes, .. } => level.reserved = level.reserved.saturating_add(bytes),
                Action::Unmap { bytes, .. } => {
                    level.reserved = level.reserved.saturating_sub(bytes);
                }
                Action::Wait { .. } | Action::OutOfMemory { .. } => {}
            }
            Some((event, *level))
        })
    }

    pub fn peak(&self) -> Peak {
        let mut peak = Peak::default();
        for (index, (_, level)) in self.levels().enumerate() {
            if level.live > peak.level.live {
                peak = Peak {
                    events: index + 1,
                    level,
                };
            }
        }
        peak
    }

    /// The number of allocations and frees.
    pub fn ops(&self) -> u64 {
        self.levels().last().map_or(0, |(_, level)| level.ops)
    }

    pub fn duration_us(&self) -> u64 {
        self.events.last().map_or(0, |event| event.time_us)
    }

    /// Whether the file says where blocks lay and what was reserved.
    pub fn has_layout(&self) -> bool {
        let is_map = |event: &Event| matches!(event.action, Action::Map { .. });
        self.events.iter().any(is_map)
    }

    /// The blocks that are live after the first `events` events, in address order. Empty blocks
    /// lie nowhere and are left out.
    pub fn live_blocks(&self, events: usize) -> Vec<&Block> {
        self.survivors(events, &(0..=u64::MAX))
    }

    /// Like [`Self::live_blocks`] at the end, but only those that were allocated at these times.
    pub fn survivors_from(&self, times_us: &RangeInclusive<u64>) -> Vec<&Block> {
        self.survivors(self.events.len(), times_us)
    }

    fn survivors(&self, events: usize, times_us: &RangeInclusive<u64>) -> Vec<&Block> {
        let mut is_live = vec![false; self.blocks.len()];
        for event in &self.events[..events] {
            match event.action {
                Action::Allocate(block) => {
                    is_live[block as usize] = times_us.contains(&event.time_us)
                }
                Action::Free { block, .. } => is_live[block as usize] = false,
                _ => {}
            }
        }
        let mut live: Vec<_> = (self.blocks.iter().zip(is_live))
            .filter_map(|(block, is_live)| (is_live && block.bytes > 0).then_some(block))
            .collect();
        live.sort_by_key(|block| block.address);
        live
    }

    /// The addresses that are reserved, or hold a live block, after the first `events` events.
    pub fn occupied(&self, events: usize) -> Ranges {
        let mut ranges = Ranges::default();
        for event in &self.events[..events] {
            match event.action {
                Action::Map { address, bytes } => ranges.insert(address..address + bytes),
                Action::Unmap { address, bytes } => ranges.remove(address..address + bytes),
                _ => {}
            }
        }
        for block in self.live_blocks(events) {
            ranges.insert(block.address..block.address + block.bytes);
        }
        ranges
    }
}

impl fmt::Display for Format {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Plain => "plain trace",
            Self::Recording => "tallow recording",
            Self::PyTorch => "PyTorch snapshot",
            Self::Rmm => "RMM log",
            Self::Minimalloc => "minimalloc table",
        })
    }
}
