//! Brings each streaming layer to its slot before its turn.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use cudarc::driver::CudaStream;

use super::image::Image;
use super::slot::Slot;
use crate::backend::cuda::{Context, PER_THREAD_STREAM};
use crate::backend::{Fence, Outcome, Status};
use crate::books::{Entry, Pool};
use crate::order::Timeline;
use crate::policy::Walk;
use crate::policy::tuning::SLOTS;
use crate::runtime::scopes::OpenPool;
use crate::runtime::{self, RaceDetector, Runtime};
use crate::safeguard::Safeguard;

pub(super) struct Ring {
    /// By index, each with the number of its slot.
    layers: BTreeMap<usize, (Image, usize)>,
    stations: Vec<Station>,
    walk: Walk,
    /// The streaming layer whose turn it is.
    turn: Option<usize>,
    /// The program's stream. If it is a per-thread one, each thread has its own.
    compute: Queue,
    copies: Queue,
    /// Where the copies are counted.
    home: Arc<OpenPool>,
    detector: Option<RaceDetector>,
}

/// A stream.
pub(super) struct Queue {
    context: Arc<Context>,
    handle: usize,
    timeline: Arc<Timeline>,
}

/// A slot, and what is going on there.
struct Station {
    slot: Arc<Slot>,
    /// The layer that it has once its work has ended.
    holds: Option<usize>,
    last_use: LastUse,
}

enum LastUse {
    Never,
    /// On this stream, which could not be fenced so far.
    Unfenced(Arc<Timeline>),
    Fenced(Arc<dyn Fence>),
}

impl Queue {
    pub(super) fn of_cudarc(stream: &CudaStream) -> Outcome<Self> {
        let context = Runtime::context_of(stream.context())?;
        let known = (Runtime::get()?.streams()).find_in(&context, stream.cu_stream().addr());
        Self::of(&known.ok_or(Status::NOT_SUPPORTED)?.timeline)
    }

    pub(super) fn of(timeline: &Arc<Timeline>) -> Outcome<Self> {
        let is_its = |context: &Context| Some(context.id()) == timeline.context();
        let context = Runtime::get()?.contexts().matching(is_its).pop();
        let (context, handle) = (context.zip(timeline.handle())).ok_or(Status::NOT_SUPPORTED)?;
        Ok(Self {
            context,
            handle,
            timeline: Arc::clone(timeline),
        })
    }

    fn on_this_thread(&self) -> Outcome<Arc<Timeline>> {
        let timeline = match self.handle {
            PER_THREAD_STREAM => (Runtime::get()?.streams())
                .find_in(&self.context, self.handle)
                .map(|known| known.timeline),
            _ => Some(Arc::clone(&self.timeline)),
        };
        (timeline.filter(|timeline| !timeline.is_closed())).ok_or(Status::NOT_READY)
    }
}

impl Station {
    /// Orders `stream` behind the slot's last use, and makes it the next user.
    fn pass_to(&mut self, stream: &Arc<Timeline>, wait: Safeguard) -> Outcome {
        if let Some(fence) = self.fence()?.filter(|_| wait.is_on()) {
            stream.wait_for(&*fence)?;
        }
        self.last_use = LastUse::Unfenced(Arc::clone(stream));
        Ok(())
    }

    /// One behind the last use. If it cannot be made now, the next user tries again.
    fn fence(&mut self) -> Outcome<Option<Arc<dyn Fence>>> {
        let fence = match &self.last_use {
            LastUse::Never => return Ok(None),
            LastUse::Unfenced(stream) => stream.own_fence()?,
            LastUse::Fenced(fence) => Arc::clone(fence),
        };
        self.last_use = LastUse::Fenced(Arc::clone(&fence));
        Ok(Some(fence))
    }

    fn wait_on_host(&mut self) -> Outcome {
        self.fence()?.map_or(Ok(()), |fence| fence.wait())
    }
}

impl Ring {
    /// For the streaming `layers` of a model of `count`. They are used on `compute`, and copied on
    /// `stream`.
    pub(super) fn new(
        layers: BTreeMap<usize, (Image, usize)>,
        count: usize,
        compute: Queue,
        stream: Arc<CudaStream>,
        home: &Arc<OpenPool>,
    ) -> Outcome<Self> {
        let pool = OpenPool::new(home.card(), &Pool::new("ring of layers"));
        let detector = runtime::serving().and_then(|gpus| gpus.race_detector());
        let mut stations = Vec::new();
        for number in 0..SLOTS.min(layers.len()) {
            let own = || layers.values().filter(|(_, slot)| *slot == number);
            let cuts = BTreeSet::from_iter(own().flat_map(|(image, _)| image.cuts()));
            let slot = Arc::new(Slot::new(&pool, &cuts, &stream, detector)?);
            own().try_for_each(|(image, _)| image.map_onto(&slot))?;
            stations.push(Station {
                slot,
                holds: None,
                last_use: LastUse::Never,
            });
        }
        let mut ring = Self {
            layers,
            stations,
            walk: Walk::new(count),
            turn: None,
            compute,
            copies: Queue::of_cudarc(&stream)?,
            home: Arc::clone(home),
            detector,
        };
        ring.look_ahead(None);
        Ok(ring)
    }

    pub(super) fn streams(&self, index: usize) -> bool {
        self.layers.contains_key(&index)
    }

    /// Makes the layer usable for the work that this thread queues until [`Self::end_turn`].
    pub(super) fn begin_turn(&mut self, index: usize) -> Outcome {
        let number = self.layers.get(&index).map(|&(_, number)| number);
        if let Some(number) = number {
            let stream = self.compute.on_this_thread()?;
            self.fetch(index)?;
            self.stations[number].pass_to(&stream, Safeguard::CopyBeforeTurn)?;
            let (image, _) = &self.layers[&index];
            image
                .gate()
                .open_to(self.compute.handle, self.compute.context.id());
            self.turn = Some(index);
            if let Some(detector) = self.detector {
                let owner = format!("layer {index}, which streams");
                (image.blocks()).for_each(|block| detector.begin_filled(block, &owner));
            }
        }
        self.walk.visit(index);
        self.look_ahead(number);
        Ok(())
    }

    pub(super) fn end_turn(&mut self) {
        self.close_turn();
        self.look_ahead(None);
    }

    fn close_turn(&mut self) {
        let Some((image, number)) = self.turn.take().map(|index| &self.layers[&index]) else {
            return;
        };
        image.gate().close();
        if let Some(detector) = self.detector {
            image.blocks().for_each(|block| detector.end(block.start));
        }
        let _ = self.stations[*number].fence();
    }

    /// Fills each slot but the one `in_use` with the next layer that is expected there.
    fn look_ahead(&mut self, in_use: Option<usize>) {
        let mut vacant =
            Vec::from_iter((0..self.stations.len()).filter(|&one| Some(one) != in_use));
        let (mut ahead, mut wanted) = (self.walk.ahead(), Vec::new());
        while !vacant.is_empty()
            && let Some(index) = ahead.next()
        {
            let number = self.layers.get(&index).map(|(_, number)| number);
            if let Some(position) = vacant.iter().position(|one| Some(one) == number) {
                vacant.swap_remove(position);
                wanted.push(index);
            }
        }
        drop(ahead);
        for index in wanted {
            // Its turn tries again, and reports the failure.
            let _ = self.fetch(index);
        }
    }

    /// Queues the copy of a streaming layer, unless its slot has it.
    #[allow(unsafe_code)]
    fn fetch(&mut self, index: usize) -> Outcome {
        let (image, number) = &self.layers[&index];
        let (station, copies) = (&mut self.stations[*number], &self.copies);
        if station.holds == Some(index) {
            return Ok(());
        }
        station.pass_to(&copies.timeline, Safeguard::TurnBeforeCopy)?;
        station.holds = None;
        // SAFETY: the slot keeps the stream, which was just ordered. The ring waits for it at its end.
        (copies.context).run(|| unsafe { image.queue_copy(&station.slot, copies.handle) })?;
        station.holds = Some(index);
        let _ = station.fence();
        let bytes = image.bytes();
        (self.home.card().lanes()).record(self.home.pool(), [Entry::Streamed { bytes }]);
        Ok(())
    }
}

impl Drop for Ring {
    fn drop(&mut self) {
        // A turn may have been leaked, and a tensor may outlive the ring.
        self.close_turn();
        let mut wait = || self.stations.iter_mut().try_for_each(Station::wait_on_host);
        if let Err(status) = wait().or_else(|_| wait()) {
            log::warn!("streaming layers keep their memory, as their work may go on: {status}");
            std::mem::forget(std::mem::take(&mut self.layers));
        }
    }
}
