//! Refuses the use of a streaming layer outside its turn, when its addresses show another layer.
//!
//! cudarc gives each slice events of its own, and records one after every use, also by cuBLAS. So a
//! record tells of a use, and refusing it makes that use fail. Where a layer has no such events, as
//! in Burn, the arguments of each launch are searched for its addresses.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use super::routes;
use crate::backend::cuda::{Driver, NamedStream, PER_THREAD_STREAM, this_thread};
use crate::backend::{Outcome, Status};
use crate::range_map::RangeMap;
use crate::sync::{Mutex, Rank, RwLock};

pub(crate) struct Turns {
    /// A program that has no gate pays for nothing but this.
    has_gates: AtomicBool,
    /// Some layer that streams has no events.
    reads_launches: AtomicBool,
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

#[derive(Clone, Copy, PartialEq, Eq)]
enum Admits {
    Anybody,
    Nobody,
    /// A stream's handle, and the thread if the handle's meaning depends on that.
    Stream(usize, Option<u64>),
}

impl Admits {
    fn stream(handle: usize) -> Self {
        Self::Stream(handle, (handle == PER_THREAD_STREAM).then(this_thread))
    }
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
            reads_launches: AtomicBool::new(false),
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
        self.admit(driver, stream, |state| state.by_event.get(&event))
    }

    #[inline]
    pub(crate) fn reads_launches(&self) -> bool {
        self.reads_launches.load(Relaxed)
    }

    /// For a launch, and for a read-back, which has returned by the time that cudarc reports a record.
    pub(crate) fn admit_address(
        &self,
        driver: &Driver,
        address: u64,
        stream: NamedStream,
    ) -> Outcome {
        self.admit(driver, Some(stream), |state| state.by_address.get(address))
    }

    fn admit(
        &self,
        driver: &Driver,
        stream: Option<NamedStream>,
        find: impl FnOnce(&State) -> Option<&Arc<Layer>>,
    ) -> Outcome {
        let found = (self.has_gates.load(Relaxed)).then(|| find(&self.state.read()).cloned());
        let Some(layer) = found.flatten() else {
            return Ok(());
        };
        let (user, admits) = (
            stream.map(|one| Admits::stream(one.handle())),
            *layer.admits.lock(),
        );
        let fault = match admits {
            Admits::Nobody => "outside its turn",
            Admits::Stream(..) if user != Some(admits) => {
                "on another stream or thread than its turn's"
            }
            Admits::Stream(..) if stream.is_some_and(|one| one.is_capturing(driver)) => {
                "in a graph"
            }
            _ => return Ok(()),
        };
        layer.was_misused.store(true, Relaxed);
        log::error!(
            "a tensor of layer {}, which streams, is used {fault}",
            layer.index
        );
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
        (self.turns.reads_launches).fetch_or(!self.has_events(), Relaxed);
        let by_address = &mut self.turns.state.write().by_address;
        ranges.for_each(|range| by_address.insert(range, Arc::clone(&self.layer)));
    }

    /// Admits only the stream that `handle` means to this thread.
    pub(crate) fn open_to(&self, handle: usize) {
        *self.layer.admits.lock() = Admits::stream(handle);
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
        let has_gates = !state.by_pool.is_empty();
        self.turns.has_gates.store(has_gates, Relaxed);
        self.turns.reads_launches.fetch_and(has_gates, Relaxed);
    }
}
