//! Refuses the use of a streaming layer outside its turn, when its addresses show another layer.
//!
//! Launches and copies are refused beforehand, by their addresses. cuBLAS's are out of sight, but
//! cudarc gives each slice events of its own, and records one after every use. Refusing that record
//! fails the use, although its work is queued by then.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use super::routes;
use crate::backend::cuda::{Driver, NamedStream, PER_THREAD_STREAM, this_thread};
use crate::backend::{Outcome, Status};
use crate::range_map::RangeMap;
use crate::sync::{Mutex, Rank, RwLock};

thread_local! {
    /// The thread has queued work that reads the wrong bytes. cudarc gives the error of a record to
    /// whichever thread calls it next, so this one's next copy fails too.
    static HAS_WRONG_RESULT: Cell<bool> = const { Cell::new(false) };
}

pub(crate) struct Turns {
    /// A program that has no gate pays for nothing but this.
    has_gates: AtomicBool,
    has_streaming_layers: AtomicBool,
    state: RwLock<State>,
}

#[derive(Default)]
struct State {
    /// By the layer's device, and the id of its pool.
    by_pool: BTreeMap<(usize, u64), Arc<Layer>>,
    by_event: BTreeMap<usize, Arc<Layer>>,
    by_address: RangeMap<Arc<Layer>>,
}

struct Layer {
    index: usize,
    admits: Mutex<Admits>,
    was_misused: AtomicBool,
}

#[derive(Clone, Copy)]
enum Admits {
    Anybody,
    Nobody,
    /// The stream and the thread that have the turn. A default stream's handle is the same in every context.
    Stream {
        handle: usize,
        context: u64,
        thread: u64,
    },
}

/// Says who may use one layer, until it is dropped.
pub(crate) struct Gate {
    turns: &'static Turns,
    layer: Arc<Layer>,
}

impl Turns {
    pub(super) fn new() -> Self {
        Self {
            has_gates: AtomicBool::new(false),
            has_streaming_layers: AtomicBool::new(false),
            state: RwLock::new(Rank::Registry, State::default()),
        }
    }

    /// An open gate for the slices that will be made in the pool with this id.
    pub(crate) fn gate(&'static self, device: usize, pool: u64, index: usize) -> Gate {
        let layer = Arc::new(Layer {
            index,
            admits: Mutex::new(Rank::Leaf, Admits::Anybody),
            was_misused: AtomicBool::new(false),
        });
        let mut state = self.state.write();
        state.by_pool.insert((device, pool), Arc::clone(&layer));
        self.has_gates.store(true, Relaxed);
        Gate { turns: self, layer }
    }

    #[inline]
    pub(super) fn note_created(&self, event: usize) {
        if self.has_gates.load(Relaxed) {
            self.set_owner(event, routes::chosen_pools());
        }
    }

    #[inline]
    pub(super) fn note_destroyed(&self, event: usize) {
        if self.has_gates.load(Relaxed) {
            self.set_owner(event, Vec::new());
        }
    }

    /// Gives `event` to the layer that has one of `pools`, or to none.
    #[cold]
    fn set_owner(&self, event: usize, pools: Vec<(usize, u64)>) {
        let state = self.state.read();
        let owner = (pools.iter()).find_map(|pool| state.by_pool.get(pool).cloned());
        if owner.is_some() || state.by_event.contains_key(&event) {
            drop(state);
            let by_event = &mut self.state.write().by_event;
            by_event.remove(&event);
            by_event.extend(owner.map(|layer| (event, layer)));
        }
    }

    pub(super) fn admit_record(
        &self,
        driver: &Driver,
        event: usize,
        stream: Option<NamedStream>,
    ) -> Outcome {
        let layer = self.find(|state| state.by_event.get(&event));
        let outcome = layer.map_or(Ok(()), |layer| layer.admit(driver, stream, true));
        outcome.inspect_err(|_| HAS_WRONG_RESULT.set(true))
    }

    #[inline]
    pub(crate) fn has_streaming_layers(&self) -> bool {
        self.has_streaming_layers.load(Relaxed)
    }

    /// It may come from a framework's own thread, as in Burn, unless that means another stream.
    pub(crate) fn admit_read(&self, driver: &Driver, address: u64, stream: NamedStream) -> Outcome {
        let layer = self.find(|state| state.by_address.get(address));
        let is_per_thread = stream.handle() == PER_THREAD_STREAM;
        layer.map_or(Ok(()), |layer| {
            layer.admit(driver, Some(stream), is_per_thread)
        })
    }

    /// The same for the source of a copy, which may take a result to the host.
    pub(crate) fn admit_copy(&self, driver: &Driver, address: u64, stream: NamedStream) -> Outcome {
        if HAS_WRONG_RESULT.take() {
            return Err(Status::NOT_PERMITTED);
        }
        self.admit_read(driver, address, stream)
    }

    pub(crate) fn admit_write(&self, address: u64) -> Outcome {
        let layer = self.find(|state| state.by_address.get(address));
        layer.map_or(Ok(()), |layer| layer.refuse("written to"))
    }

    fn find(&self, find: impl FnOnce(&State) -> Option<&Arc<Layer>>) -> Option<Arc<Layer>> {
        (self.has_gates.load(Relaxed)).then(|| find(&self.state.read()).cloned())?
    }
}

impl Layer {
    fn admit(&self, driver: &Driver, stream: Option<NamedStream>, checks_thread: bool) -> Outcome {
        let admits = *self.admits.lock();
        match (admits, stream) {
            (Admits::Anybody, _) => Ok(()),
            (Admits::Nobody, _) => self.refuse("used outside its turn"),
            (Admits::Stream { thread, .. }, _) if checks_thread && thread != this_thread() => {
                self.refuse("used by another thread than its turn's")
            }
            (
                Admits::Stream {
                    handle, context, ..
                },
                Some(stream),
            ) if handle == stream.handle()
                && (!stream.is_default() || driver.current_context_id() == Ok(context)) =>
            {
                match stream.is_capturing(driver) {
                    true => self.refuse("used in a graph"),
                    false => Ok(()),
                }
            }
            (Admits::Stream { .. }, _) => self.refuse("used on another stream than its turn's"),
        }
    }

    fn refuse(&self, fault: &str) -> Outcome {
        self.was_misused.store(true, Relaxed);
        let index = self.index;
        log::error!("a tensor of layer {index}, which streams, is {fault}");
        Err(Status::NOT_PERMITTED)
    }
}

impl Gate {
    /// Whether the layer has slices with events.
    pub(crate) fn has_events(&self) -> bool {
        let state = self.turns.state.read();
        state.by_event.values().any(|layer| self.is_of(layer))
    }

    pub(crate) fn add_addresses(&self, ranges: impl Iterator<Item = Range<u64>>) {
        let by_address = &mut self.turns.state.write().by_address;
        self.turns.has_streaming_layers.store(true, Relaxed);
        ranges.for_each(|range| by_address.insert(range, Arc::clone(&self.layer)));
    }

    /// Admits only this thread, on the stream with this `handle` in the context with this id.
    pub(crate) fn open_to(&self, handle: usize, context: u64) {
        let thread = this_thread();
        *self.layer.admits.lock() = Admits::Stream {
            handle,
            context,
            thread,
        };
    }

    pub(crate) fn close(&self) {
        *self.layer.admits.lock() = Admits::Nobody;
    }

    /// If so, work may be queued on the layer that no fence covers.
    pub(crate) fn was_misused(&self) -> bool {
        self.layer.was_misused.load(Relaxed)
    }

    fn is_of(&self, layer: &Arc<Layer>) -> bool {
        Arc::ptr_eq(layer, &self.layer)
    }
}

impl Drop for Gate {
    fn drop(&mut self) {
        let mut state = self.turns.state.write();
        state.by_pool.retain(|_, layer| !self.is_of(layer));
        state.by_event.retain(|_, layer| !self.is_of(layer));
        let own = (state.by_address.iter()).filter(|(_, layer)| self.is_of(layer));
        for start in Vec::from_iter(own.map(|(range, _)| range.start)) {
            state.by_address.remove(start);
        }
        let is_any_left = state.by_address.iter().next().is_some();
        self.turns.has_streaming_layers.store(is_any_left, Relaxed);
        (self.turns.has_gates).store(!state.by_pool.is_empty(), Relaxed);
    }
}
