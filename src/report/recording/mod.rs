//! Records what the cards do, as a trace for `tallow replay`, `report` and `export`.
//!
//! A streamed trace goes to its file as it happens. A ring keeps only the latest events, and is
//! written when memory runs out.

mod destination;
mod format;
mod ring;
mod ring_file;

use std::collections::HashMap;
use std::io;
use std::path::PathBuf;
use std::process;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use super::Label;
use crate::Error;
use crate::books::Pool;
use crate::card::Card;
use crate::config::Reports;
use crate::heap::Block;
use crate::lanes::{Event, Observer};
use crate::stacks::{Origin, Stack};
use crate::sync::{Mutex, Rank};
use destination::Destination;
use format::{Entry, Owner, Row, Writer};
use ring::Ring;
use ring_file::RingFile;

/// Writing a ring is slow, and a full server refuses request after request.
const RING_INTERVAL: Duration = Duration::from_secs(10);

/// Where `tallow sim` wants a trace, to name the owners. It is not a setting in `TALLOW_CONF`, which
/// would override the program's own.
const DRY_RUN_VARIABLE: &str = "TALLOW_SIM_TRACE";

static RECORDER: OnceLock<Arc<Recorder>> = OnceLock::new();

/// Brings the trace file up to date now: flushes a streamed trace, or writes out the ring.
/// Does nothing if no trace is being recorded.
///
/// # Errors
///
/// If the file cannot be written.
pub fn write_trace() -> Result<(), Error> {
    let Some(recorder) = own_recorder() else {
        return Ok(());
    };
    let mut state = recorder.state.lock();
    state
        .write(&recorder.destination)
        .map_err(|error| recorder.destination.error(&error))
}

/// Where `tallow sim` wants the trace, unless the program records one for itself.
pub(super) fn for_dry_run(reports: &Reports) -> Option<PathBuf> {
    let pattern = std::env::var_os(DRY_RUN_VARIABLE).filter(|_| reports.trace.is_none());
    pattern.map(Into::into)
}

pub(super) fn start(reports: &Reports) -> Result<Option<Arc<dyn Observer>>, Error> {
    let Some(pattern) = reports.trace.clone().or_else(|| for_dry_run(reports)) else {
        return Ok(None);
    };
    // The CPU and the GPUs share one.
    if let Some(recorder) = RECORDER.get() {
        return Ok(Some(recorder.clone()));
    }
    let destination = Destination::new(&pattern);
    let sink = match reports.trace_ring {
        // The last run's ring may be all that is left of a crash, so it stays until there is another.
        Some(events) => RingFile::check(&destination)
            .map(|()| Sink::Ring(Ring::new(events.get()), RingFile::default())),
        None => destination.start_stream().map(Sink::Stream),
    };
    let state = State {
        sink: sink.map_err(|error| destination.error(&error))?,
        is_started: false,
        ids: HashMap::new(),
        next_id: 0,
        pools: HashMap::new(),
        has_grown: false,
        ring_written: None,
    };
    let recorder = Recorder {
        destination,
        start: Instant::now(),
        process: process::id().into(),
        state: Mutex::new(Rank::Recorder, state),
    };
    Ok(Some(RECORDER.get_or_init(|| Arc::new(recorder)).clone()))
}

/// Finds out whether the trace could be written, and leaves no mark.
pub(super) fn check(reports: &Reports) -> Result<(), Error> {
    let Some(destination) = reports.trace.as_deref().map(Destination::new) else {
        return Ok(());
    };
    let outcome = match reports.trace_ring {
        Some(_) => RingFile::check(&destination),
        None => destination.check(),
    };
    outcome.map_err(|error| destination.error(&error))
}

/// Flushes a streamed trace at exit.
pub(super) fn flush(may_wait: bool) -> Result<(), Error> {
    let Some(recorder) = own_recorder() else {
        return Ok(());
    };
    let mut state = match recorder.state.try_lock() {
        Some(state) => state,
        None if may_wait => recorder.state.lock(),
        None => {
            let reason = "the program exited inside an allocator call, so the last events are lost";
            return Err(recorder.destination.error(&io::Error::other(reason)));
        }
    };
    let outcome = match state.sink {
        Sink::Ring(..) => Ok(()),
        Sink::Stream(_) | Sink::Broken(_) => state.write(&recorder.destination),
    };
    outcome.map_err(|error| recorder.destination.error(&error))
}

/// `None` in a forked child that has recorded nothing itself. What is buffered there is its
/// parent's, and the lock may belong to a thread that is gone.
fn own_recorder() -> Option<&'static Recorder> {
    let recorder = RECORDER.get()?;
    (recorder.process.load(Relaxed) == process::id()).then_some(recorder)
}

struct Recorder {
    destination: Destination,
    start: Instant,
    /// The process whose events are recorded.
    process: AtomicU32,
    state: Mutex<State>,
}

struct State {
    sink: Sink,
    is_started: bool,
    /// Each live block's id, by its address.
    ids: HashMap<u64, u64>,
    next_id: u64,
    /// One copy of each pool's name.
    pools: HashMap<Box<str>, Arc<str>>,
    /// Pages have come since the last allocation.
    has_grown: bool,
    ring_written: Option<Instant>,
}

enum Sink {
    Stream(Writer),
    Ring(Ring, RingFile),
    /// The file failed. The program carries on without its trace.
    Broken(io::ErrorKind),
}

impl Observer for Recorder {
    fn observe(&self, device: usize, pool: &Pool, event: &Event) {
        let mut state = self.state.lock();
        let time_us = self.start.elapsed().as_micros() as u64;
        let entries = state.entries(device, pool, event).into_iter().flatten();
        let mut rows = entries.map(|entry| Row {
            device,
            time_us,
            entry,
        });
        if let Err(error) = rows.try_for_each(|row| state.add(row, self)) {
            if let Sink::Stream(_) = state.sink {
                state.sink = Sink::Broken(error.kind());
            }
            drop(state);
            // On the host, the logger may be what is allocating. The exit reports it instead.
            if device != Card::HOST {
                log::error!("{}", self.destination.error(&error));
            }
        }
    }
}

impl State {
    /// A block of the driver's brings its own memory, so it takes two rows.
    fn entries(&mut self, device: usize, pool: &Pool, event: &Event) -> [Option<Entry>; 2] {
        let memory = |block: Block| block.address..block.address + block.size;
        match *event {
            Event::Allocated { block, stream } => {
                [Some(self.allocation(pool, block, Some(stream))), None]
            }
            Event::AllocatedByDriver(block) => [
                Entry::Map(memory(block)),
                self.allocation(pool, block, None),
            ]
            .map(Some),
            Event::Freed { block, stream } => [self.free(block, Some(stream)), None],
            Event::FreedByDriver(block) => {
                [self.free(block, None), Some(Entry::Unmap(memory(block)))]
            }
            Event::PageAdded(ref page) => [Some(Entry::Map(page.clone())), None],
            Event::PageRemoved(ref page) => [Some(Entry::Unmap(page.clone())), None],
            Event::Synchronized { stream } => [Some(Entry::Wait { stream }), None],
            Event::OutOfMemory(shortage) => {
                let entry = Entry::OutOfMemory {
                    bytes: shortage.requested,
                    available: shortage.available,
                    owner: self.owner(pool, Label::in_force_on(device), None),
                };
                [Some(entry), None]
            }
        }
    }

    fn allocation(&mut self, pool: &Pool, block: Block, stream: Option<u64>) -> Entry {
        self.next_id += 1;
        self.ids.insert(block.address, self.next_id);
        let origin = Origin::of(block.label);
        Entry::Allocate {
            id: self.next_id,
            bytes: block.requested,
            stream,
            address: block.address,
            owner: self.owner(pool, Label(origin.label), origin.stack().cloned()),
        }
    }

    fn free(&mut self, block: Block, stream: Option<u64>) -> Option<Entry> {
        let id = self.ids.remove(&block.address)?;
        Some(Entry::Free { id, stream })
    }

    fn owner(&mut self, pool: &Pool, label: Label, stack: Option<Arc<Stack>>) -> Owner {
        let is_named = !pool.is_default();
        let pool = is_named.then(|| match self.pools.get(pool.name()) {
            Some(name) => Arc::clone(name),
            None => Arc::clone(
                self.pools
                    .entry(pool.name().into())
                    .or_insert(pool.name().into()),
            ),
        });
        Owner { label, pool, stack }
    }

    fn add(&mut self, row: Row, recorder: &Recorder) -> io::Result<()> {
        let destination = &recorder.destination;
        // A worker that was forked before its first allocation needs a file of its own.
        if !std::mem::replace(&mut self.is_started, true)
            && recorder.process.swap(process::id(), Relaxed) != process::id()
            && let Sink::Stream(writer) = &mut self.sink
        {
            *writer = destination.start_stream()?;
        }
        // A crash loses what is buffered, so the buffer is flushed whenever the program has just
        // been through something much slower than that.
        let is_out_of_memory = matches!(row.entry, Entry::OutOfMemory { .. });
        let was_slow = match row.entry {
            Entry::Allocate { id, .. } => std::mem::take(&mut self.has_grown) || id == 1,
            Entry::Map(_) => {
                self.has_grown = true;
                false
            }
            Entry::Wait { .. } | Entry::OutOfMemory { .. } => true,
            Entry::Free { .. } | Entry::Unmap(_) => false,
        };
        let is_due = match &mut self.sink {
            Sink::Stream(writer) => writer.row(&row).map(|()| was_slow)?,
            Sink::Ring(ring, _) => {
                ring.push(row);
                is_out_of_memory
                    && self
                        .ring_written
                        .is_none_or(|time| time.elapsed() >= RING_INTERVAL)
            }
            Sink::Broken(_) => false,
        };
        if is_due && is_out_of_memory {
            self.ring_written = Some(Instant::now());
        }
        if is_due {
            self.write(destination)
        } else {
            Ok(())
        }
    }

    fn write(&mut self, destination: &Destination) -> io::Result<()> {
        match &mut self.sink {
            Sink::Stream(writer) => writer.flush(),
            Sink::Ring(ring, file) => file.write(ring, destination),
            Sink::Broken(kind) => Err((*kind).into()),
        }
    }
}
