//! A model while its layers are loaded, each into a pool of its own so that it can leave alone.

use std::collections::BTreeMap;
use std::sync::Arc;

use cudarc::driver::{CudaContext, CudaStream};

use super::image::Image;
use super::ring::{Queue, Ring};
use crate::order::Timeline;
use crate::policy::{Residency, sizes};
use crate::runtime::{Gate, Runtime};
use crate::{Adapter, Device, Error, Pool, SleepError};

/// What the weights may have.
#[derive(Clone, Copy)]
pub(super) struct Budgets {
    pub(super) card: u64,
    pub(super) host: u64,
    /// What the card has for them and all else.
    pub(super) available: u64,
}

pub(super) struct Loading<'a, A: Adapter> {
    device: &'a Device<A>,
    budgets: Budgets,
    residency: Residency,
    /// These two have every layer so far, by index.
    on_card: BTreeMap<usize, (Pool, Gate)>,
    on_host: BTreeMap<usize, Image>,
    /// Those on which the layers on the host were made.
    streams: Vec<Arc<Timeline>>,
}

impl<'a, A: Adapter> Loading<'a, A> {
    pub(super) fn new(device: &'a Device<A>, count: usize, budgets: Budgets) -> Self {
        Self {
            device,
            budgets,
            residency: Residency::new(count, budgets.card, budgets.available),
            on_card: BTreeMap::new(),
            on_host: BTreeMap::new(),
            streams: Vec::new(),
        }
    }

    /// The pool for the next layer.
    pub(super) fn begin_layer(&mut self) -> Result<Pool, Error> {
        let index = self.count();
        let pool = self.device.create_pool(&format!("layer {index}"));
        pool.inner().set_merges_with(self.residency.resident());
        let gate = (Runtime::get()?.turns()).gate(pool.card()?.ordinal(), pool.inner().id(), index);
        self.on_card.insert(index, (pool.clone(), gate));
        Ok(pool)
    }

    /// Measures the layer, and makes room for the next.
    pub(super) fn end_layer(&mut self, pool: &Pool) -> Result<(), Error> {
        pool.empty_cache()?;
        let card = pool.card()?;
        let blocks = card.lanes().live_blocks(Some(pool.inner())).into_iter();
        let mut blocks = Vec::from_iter(blocks.map(|(_, block)| block.range()));
        blocks.sort_unstable_by_key(|block| block.start);
        let rows = sizes::rows_under(blocks.iter().cloned(), card.properties().granule);
        let [bytes, span] =
            [blocks, rows].map(|all| all.iter().map(|one| one.end - one.start).sum());
        self.residency.add(bytes, span);

        let budget = self.budgets.card;
        let too_small = |needed| Error::BudgetTooSmall { needed, budget };
        while let Some(index) = self.residency.evict().map_err(too_small)? {
            self.send_to_host(index)?;
        }
        Ok(())
    }

    fn send_to_host(&mut self, index: usize) -> Result<(), Error> {
        let (needed, available) = (self.residency.expected_on_host(), self.budgets.host);
        if needed > available {
            return Err(Error::HostTooSmall { needed, available });
        }
        let (pool, gate) = self.on_card.remove(&index).expect("a resident layer");
        let lanes = pool.card()?.lanes().of(Some(pool.inner())).into_iter();
        let used = lanes.filter(|lane| lane.lock().levels().allocated > 0);
        self.streams.extend(used.map(|lane| lane.stream()));

        let taken: u64 = self.on_host.values().map(Image::bytes).sum();
        let image = Image::take(self.device, &pool, gate, available.saturating_sub(taken));
        let image = image.map_err(|error| match error {
            SleepError::HostFull { available, .. } => {
                let available = taken + available;
                Error::HostTooSmall { needed, available }
            }
            error => of_sleep(error),
        })?;
        self.on_host.insert(index, image);
        Ok(())
    }

    /// The ring, if any layer streams. They are used on `stream`, or else where they were made.
    pub(super) fn finish(mut self, stream: Option<Arc<CudaStream>>) -> Result<Option<Ring>, Error> {
        gather(self.device, self.on_card.values().map(|(pool, _)| pool))?;
        let (count, home) = (self.count(), self.device.serving_pool());
        if self.on_host.is_empty() {
            return Ok(None);
        }
        let (compute, context) = match stream {
            Some(stream) if !stream.context().is_event_tracking() => {
                let reason = "cudarc's event tracking is off, so a use out of turn would go unseen";
                return Err(Error::CannotStream(reason));
            }
            Some(stream) => (Queue::of_cudarc(&stream)?, Arc::clone(stream.context())),
            None => (
                self.only_stream()?,
                CudaContext::new(home.card()?.ordinal())?,
            ),
        };
        let with_image = |(index, slot)| Some((index, (self.on_host.remove(&index)?, slot)));
        let layers = self.residency.streaming().filter_map(with_image).collect();
        let ring = Ring::new(layers, count, compute, context.new_stream()?, home.open()?)?;
        Ok(Some(ring))
    }

    fn only_stream(&self) -> Result<Queue, Error> {
        // Without their context, nothing would show a use out of turn.
        let has_slices = self.on_host.values().any(|one| one.gate().has_events());
        let name = |stream: &Timeline| (stream.context(), stream.handle());
        match &self.streams[..] {
            [first, rest @ ..]
                if !has_slices && rest.iter().all(|one| name(one) == name(first)) =>
            {
                Ok(Queue::of(first)?)
            }
            _ => Err(Error::CannotStream(
                "its stream is not known. Name it with `Loader::stream`, or switch on the `cuda` \
                 feature of tallow's crate for the framework",
            )),
        }
    }

    fn count(&self) -> usize {
        self.on_card.len() + self.on_host.len()
    }
}

/// Gives the blocks of `pools` to the pool that is current, as if they had been made there.
pub(super) fn gather<'p, A: Adapter>(
    device: &Device<A>,
    pools: impl IntoIterator<Item = &'p Pool>,
) -> Result<(), Error> {
    let home = device.serving_pool();
    let card = home.flushed().ok_or(Error::NotManaged(home.location()))?;
    match Device::<A>::come_to_rest(card) {
        // Some thread is capturing. The pools serve as they are.
        Err(SleepError::InUse) => return Ok(()),
        outcome => outcome.map_err(of_sleep)?,
    };
    let merge = |pool: &Pool| card.merge(pool.inner(), home.inner());
    Ok(pools.into_iter().try_for_each(merge)?)
}

fn of_sleep(error: SleepError) -> Error {
    match error {
        SleepError::Device(error) => error,
        _ => Error::CannotStream("a graph or a capture may use its memory"),
    }
}
