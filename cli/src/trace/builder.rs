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

    /// The trace of card `device`, or else of one that ran out of memory, or else of the busiest.
    pub fn finish(mut self, format: Format, device: Option<u32>) -> Result<Trace> {
        let ran_out = self.devices(|history| history.has_run_out);
        self.histories
            .retain(|_, history| !history.blocks.is_empty());
        let (&foremost, _) = (self.histories.iter().rev())
            .max_by_key(|(_, history)| (history.has_run_out, history.blocks.len()))
            .with_context(|| format!("this {format} has no allocations"))?;
        let cards = self.devices(|_| true);
        if device.is_none() && self.histories.len() > 1 {
            self.warnings.push(format!(
                "the file covers devices {cards}; this is device {foremost}, and --device picks another"
            ));
        }
        let device = device.unwrap_or(foremost);
        let is_telling = self.histories.len() > 1 || ran_out != device.to_string();
        if !ran_out.is_empty() && is_telling {
            (self.warnings).push(format!("memory ran out on device {ran_out}"));
        }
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

    /// As in `0, 2`.
    fn devices(&self, is_wanted: impl Fn(&History) -> bool) -> String {
        let wanted = (self.histories.iter()).filter(|(_, history)| is_wanted(history));
        let names: Vec<_> = wanted.map(|(device, _)| device.to_string()).collect();
        names.join(", ")
    }
}

/// One card's events.
#[derive(Default)]
pub struct History {
    blocks: Vec<Block>,
    by_driver: Vec<BlockId>,
    events: Vec<Event>,
    has_run_out: bool,
    /// Those that matter only if this card is chosen.
    warnings: Vec<String>,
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

    pub fn has_events(&self) -> bool {
        !self.events.is_empty()
    }

    pub fn warn(&mut self, warning: String) {
        self.warnings.push(warning);
    }

    pub fn allocate(&mut self, request: Request) -> Result<()> {
        let stream = self.stream(request.stream)?;
        let block = self.add_block(request, stream)?;
        self.push(Action::Allocate(block))
    }

    /// Adds a block that the driver served. The request's stream is not used.
    pub fn allocate_by_driver(&mut self, request: Request) -> Result<()> {
        let block = self.add_block(request, 0)?;
        self.by_driver.push(block);
        self.push(Action::Allocate(block))
    }

    /// Adds a block that was live before the first event.
    pub fn predate(&mut self, request: Request) -> Result<()> {
        let stream = self.stream(request.stream)?;
        let block = self.add_block(request, stream)?;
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
        self.has_run_out = true;
        self.push(Action::OutOfMemory {
            bytes: bytes.min(limits::BYTES),
            available: available.min(limits::BYTES),
            owner,
        })
    }

    fn add_block(&mut self, request: Request, stream: u32) -> Result<BlockId> {
        let Request {
            key,
            bytes,
            address,
            owner,
            ..
        } = request;
        check_extent(address, bytes)?;
        check_count(self.blocks.len())?;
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
        mut warnings: Vec<String>,
    ) -> Trace {
        warnings.append(&mut self.warnings);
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
            streams: self.streams.len().max(1),
            blocks: self.blocks,
            by_driver: self.by_driver,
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
