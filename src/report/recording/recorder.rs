//! Turns the cards' events into the rows of one trace.

use std::collections::HashMap;
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};
use std::{io, process};

use super::destination::Destination;
use super::format::{Entry, Owner, Row, Writer};
use super::ring::Ring;
use super::ring_file::RingFile;
use crate::books::Pool;
use crate::card::Card;
use crate::heap::Block;
use crate::lanes::{Event, Observer};
use crate::report::Label;
use crate::stacks::{Origin, Stack};
use crate::sync::{Inside, Mutex, Rank};
use crate::{Error, runtime, shim};

/// Writing a ring is slow, and a full server refuses request after request.
const RING_INTERVAL: Duration = Duration::from_secs(10);

pub(crate) struct RecordingState {
    pub(crate) path: PathBuf,
    pub(crate) is_ring: bool,
    /// Why, if it has ended by itself.
    pub(crate) ended: Option<String>,
}

pub(super) struct Recorder {
    destination: Destination,
    /// What it is told before this has the time 0.
    start: OnceLock<Instant>,
    /// The process whose events are recorded.
    process: AtomicU32,
    state: Mutex<State>,
}

struct State {
    sink: Sink,
    /// Where it went, which is not the place asked for if that was another process's.
    path: PathBuf,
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
    /// The file has reached its cap, and is whole up to there.
    Full,
}

impl Recorder {
    /// It keeps a `ring` of so many events, or else streams up to `max_bytes`.
    pub(super) fn new(
        destination: Destination,
        ring: Option<NonZeroUsize>,
        max_bytes: u64,
    ) -> Result<Self, Error> {
        let started = match ring {
            // The last run's ring may be all that is left of a crash, so it stays until there is another.
            Some(events) => RingFile::check(&destination).map(|()| {
                let sink = Sink::Ring(Ring::new(events.get()), RingFile::default());
                (destination.path(), sink)
            }),
            None => (destination.start_stream())
                .map(|(path, writer)| (path, Sink::Stream(writer.up_to(max_bytes)))),
        };
        let (path, sink) = started.map_err(|error| destination.error(&error))?;
        let state = State {
            sink,
            path,
            is_started: false,
            ids: HashMap::new(),
            next_id: 0,
            pools: HashMap::new(),
            has_grown: false,
            ring_written: None,
        };
        Ok(Self {
            destination,
            start: OnceLock::new(),
            process: process::id().into(),
            state: Mutex::new(Rank::Recorder, state),
        })
    }

    pub(super) fn start_clock(&self) {
        self.start.get_or_init(Instant::now);
    }

    pub(super) fn is_of_this_process(&self) -> bool {
        self.process.load(Relaxed) == process::id()
    }

    pub(super) fn state(&self) -> RecordingState {
        let state = self.state.lock();
        RecordingState {
            path: state.path.clone(),
            is_ring: matches!(state.sink, Sink::Ring(..)),
            ended: match state.sink {
                Sink::Stream(_) | Sink::Ring(..) => None,
                Sink::Broken(kind) => Some(kind.to_string()),
                Sink::Full => Some("it reached its size cap".into()),
            },
        }
    }

    /// Flushes the stream, or writes out the ring.
    pub(super) fn write(&self) -> Result<(), Error> {
        let outcome = self.state.lock().write(&self.destination);
        outcome.map_err(|error| self.destination.error(&error))
    }

    /// Flushes a stream at exit. A thread that holds a lock then waits for no other.
    pub(super) fn finish(&self) {
        let may_wait = Inside::enter_first().is_some();
        let state = (self.state.try_lock()).or_else(|| may_wait.then(|| self.state.lock()));
        let outcome = match state {
            Some(state) if matches!(state.sink, Sink::Ring(..)) => Ok(()),
            Some(mut state) => state.write(&self.destination),
            None => Err(io::Error::other(
                "the program exited inside an allocator call, so the last events are lost",
            )),
        };
        if let Err(error) = outcome {
            shim::print_error(&self.destination.error(&error).to_string());
        }
    }

    /// The GPUs' hits then no longer pay for it.
    pub(super) fn detach(&self) {
        let cards = runtime::enabled().into_iter().flat_map(|gpus| gpus.cards());
        cards.for_each(|card| card.lanes().observers().remove(self));
    }
}

impl Observer for Recorder {
    fn observe(&self, device: usize, pool: &Pool, event: &Event) {
        let mut state = self.state.lock();
        let time_us = (self.start.get()).map_or(0, |start| start.elapsed().as_micros() as u64);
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
        } else if let Sink::Full = state.sink {
            drop(state);
            self.detach();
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
                let free = self.free(block, None);
                let unmap = free.as_ref().map(|_| Entry::Unmap(memory(block)));
                [free, unmap]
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
            (self.path, *writer) = destination.start_stream()?;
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
            Sink::Stream(writer) => {
                if !writer.row(&row)? {
                    writer.flush()?;
                    self.sink = Sink::Full;
                }
                was_slow
            }
            Sink::Ring(ring, _) => {
                ring.push(row);
                is_out_of_memory
                    && self
                        .ring_written
                        .is_none_or(|time| time.elapsed() >= RING_INTERVAL)
            }
            Sink::Broken(_) | Sink::Full => false,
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
            Sink::Ring(ring, file) => file.write(ring, destination).map(|path| self.path = path),
            Sink::Full => Ok(()),
            Sink::Broken(kind) => Err((*kind).into()),
        }
    }
}
