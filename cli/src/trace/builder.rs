//! Turns what a reader finds into a [`Trace`], and refuses a history that cannot have happened.

use std::collections::BTreeMap;
use std::collections::hash_map::Entry;

use anyhow::{Context, Result, bail, ensure};
use foldhash::HashMap;

use super::{Action, Block, BlockId, Event, Format, OwnerId, Owners, Trace, limits};

/// A block as a file describes it.
#[derive(Clone, Copy, Default)]
pub struct Request {
    /// Names the block until it is freed: an id or an address.
    pub key: u64,
    pub bytes: u64,
    pub address: u64,
    pub stream: u64,
    pub owner: OwnerId,
}

/// All that a file has said so far.
#[derive(Default)]
pub struct Builder {
    histories: BTreeMap<u32, History>,
    pub owners: Owners,
    pub warnings: Vec<String>,
}

impl Builder {
    pub fn history(&mut self, device: u64) -> Result<&mut History> {
        ensure!(
            device < limits::DEVICES,
            "device {device} is past the limit of {} cards",
            limits::DEVICES
        );
        Ok(self.histories.entry(device as u32).or_default())
    }

    /// The trace of card `device`, or else of the card with the most allocations.
    pub fn finish(mut self, format: Format, device: Option<u32>) -> Result<Trace> {
        self.histories
            .retain(|_, history| !history.blocks.is_empty());
        let busiest = self
            .histories
            .iter()
            .rev()
            .max_by_key(|(_, history)| history.blocks.len());
        let busiest = *busiest
            .with_context(|| format!("this {format} has no allocations"))?
            .0;
        let cards: Vec<_> = self.histories.keys().map(u32::to_string).collect();
        let cards = cards.join(", ");
        if device.is_none() && self.histories.len() > 1 {
            self.warnings.push(format!(
                "the file covers devices {cards}; this is device {busiest}, and --device picks another"
            ));
        }
        let device = device.unwrap_or(busiest);
        let Some(history) = self.histories.remove(&device) else {
            bail!("there are no allocations on device {device}, only on {cards}");
        };
        let trace = history.into_trace(format, device, self.owners, self.warnings);
        ensure!(
            trace.peak().level.live <= limits::BYTES,
            "the live blocks add up to more than the limit of 8 PiB"
        );
        Ok(trace)
    }
}

/// One card's events.
#[derive(Default)]
pub struct History {
    blocks: Vec<Block>,
    events: Vec<Event>,
    /// Blocks that were already live when the file's history began.
    older: Vec<BlockId>,
    /// Likewise for reserved memory.
    older_maps: Vec<Action>,
    live: HashMap<u64, BlockId>,
    streams: HashMap<u64, u32>,
    first_time_us: Option<u64>,
    time_us: u64,
}

impl History {
    /// Dates the events that follow. A clock that steps back is taken to stand still.
    pub fn set_time(&mut self, time_us: u64) {
        let first = *self.first_time_us.get_or_insert(time_us);
        self.time_us = self.time_us.max(time_us.saturating_sub(first));
    }

    pub fn is_live(&self, key: u64) -> bool {
        self.live.contains_key(&key)
    }

    pub fn allocate(&mut self, request: Request) -> Result<()> {
        let block = self.add_block(request)?;
        self.push(Action::Allocate(block))
    }

    /// Adds a block that was live before the first event.
    pub fn predate(&mut self, request: Request) -> Result<()> {
        let block = self.add_block(request)?;
        self.older.push(block);
        Ok(())
    }

    /// Frees on `stream`, or else on the block's own.
    pub fn free(&mut self, key: u64, stream: Option<u64>) -> Result<()> {
        let Some(block) = self.live.remove(&key) else {
            bail!("block {key} is freed, but it was never allocated or is free already");
        };
        let stream = match stream {
            Some(stream) => self.stream(stream)?,
            None => self.blocks[block as usize].stream,
        };
        self.push(Action::Free { block, stream })
    }

    pub fn wait(&mut self, stream: u64) -> Result<()> {
        let stream = self.stream(stream)?;
        self.push(Action::Wait { stream })
    }

    pub fn map(&mut self, address: u64, bytes: u64) -> Result<()> {
        check_extent(address, bytes)?;
        self.push(Action::Map { address, bytes })
    }

    /// Adds memory that was reserved before the first event.
    pub fn predate_map(&mut self, address: u64, bytes: u64) -> Result<()> {
        check_extent(address, bytes)?;
        self.older_maps.push(Action::Map { address, bytes });
        Ok(())
    }

    pub fn unmap(&mut self, address: u64, bytes: u64) -> Result<()> {
        check_extent(address, bytes)?;
        self.push(Action::Unmap { address, bytes })
    }

    /// An absurd request is what a program really asked for, so it is clamped and not refused.
    pub fn out_of_memory(&mut self, bytes: u64, available: u64, owner: OwnerId) -> Result<()> {
        self.push(Action::OutOfMemory {
            bytes: bytes.min(limits::BYTES),
            available: available.min(limits::BYTES),
            owner,
        })
    }

    fn add_block(&mut self, request: Request) -> Result<BlockId> {
        let Request {
            key,
            bytes,
            address,
            stream,
            owner,
        } = request;
        check_extent(address, bytes)?;
        check_count(self.blocks.len())?;
        let stream = self.stream(stream)?;
        let Entry::Vacant(entry) = self.live.entry(key) else {
            bail!("block {key} is allocated again while it is still live");
        };
        let id = *entry.insert(self.blocks.len() as BlockId);
        self.blocks.push(Block {
            bytes,
            address,
            stream,
            owner,
        });
        Ok(id)
    }

    fn stream(&mut self, handle: u64) -> Result<u32> {
        if let Some(&number) = self.streams.get(&handle) {
            return Ok(number);
        }
        let number = self.streams.len();
        ensure!(
            number < limits::STREAMS,
            "there are more streams than the limit of {}",
            limits::STREAMS
        );
        self.streams.insert(handle, number as u32);
        Ok(number as u32)
    }

    fn push(&mut self, action: Action) -> Result<()> {
        check_count(self.events.len())?;
        self.events.push(Event {
            time_us: self.time_us,
            action,
        });
        Ok(())
    }

    fn into_trace(
        mut self,
        format: Format,
        device: u32,
        owners: Owners,
        warnings: Vec<String>,
    ) -> Trace {
        self.older
            .sort_by_key(|&block| self.blocks[block as usize].address);
        let inherited = self.older_maps.len() + self.older.len();
        let older = self
            .older_maps
            .into_iter()
            .chain(self.older.into_iter().map(Action::Allocate));
        self.events
            .splice(..0, older.map(|action| Event { time_us: 0, action }));
        Trace {
            format,
            device,
            streams: self.streams.len(),
            blocks: self.blocks,
            events: self.events,
            inherited,
            owners,
            warnings,
        }
    }
}

pub fn check_extent(address: u64, bytes: u64) -> Result<()> {
    ensure!(
        bytes <= limits::BYTES,
        "a size of {bytes} bytes is past the limit of 8 PiB"
    );
    ensure!(
        address <= limits::ADDRESS,
        "{address:#x} is not a device address"
    );
    Ok(())
}

pub fn check_count(events: usize) -> Result<()> {
    ensure!(
        events < limits::EVENTS,
        "there are more events than the limit of {}",
        limits::EVENTS
    );
    Ok(())
}
