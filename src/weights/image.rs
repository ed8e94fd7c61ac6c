//! A layer that has left the card: its bytes on the host, and the addresses that its tensors keep.

#![allow(unsafe_code)]

use std::ops::Range;
use std::sync::{Arc, OnceLock};

use super::slot::Slot;
use crate::backend::Outcome;
use crate::card::{Card, Store};
use crate::plan::HostStore;
use crate::policy::sizes;
use crate::runtime::{Gate, Runtime};
use crate::{Adapter, Device, Pool, SleepError, books};

/// The ring's hold on a layer. A tensor may outlive the ring, so the sleeping pool has one too,
/// until its last block is freed.
pub(super) struct Image {
    shared: Arc<Shared>,
    /// After `shared`, so that the pool's hold is the last by then.
    _release: Release,
}

struct Shared {
    card: &'static Card,
    pool: Arc<books::Pool>,
    host: HostStore,
    /// The granules that the blocks touch, each row with its place in a slot.
    rows: Vec<(Range<u64>, u64)>,
    gate: Gate,
    /// Where the slot is mapped.
    views: OnceLock<(Vec<Range<u64>>, Arc<Slot>)>,
}

struct Release(&'static Card);

impl Image {
    /// Moves the blocks of `pool` to the host, if they are at most `budget` bytes.
    pub(super) fn take<A: Adapter>(
        device: &Device<A>,
        pool: &Pool,
        gate: Gate,
        budget: u64,
    ) -> Result<Self, SleepError> {
        let (card, mut kept) = (pool.card()?, None);
        device.sleep_with(pool, |link, blocks| {
            gate.close();
            gate.add_addresses(blocks.iter().cloned());
            // SAFETY: the device is at rest, the blocks are mapped, and this store is never loaded.
            // Their addresses stay reserved, so a stray use before they are mapped again faults.
            let host = unsafe { HostStore::save(link, blocks, budget) }?;
            let mut end = 0;
            let place = |row: Range<u64>| {
                let start = end;
                end += row.end - row.start;
                (row, start)
            };
            let rows = sizes::rows_under(host.blocks(), card.properties().granule);
            Ok(Arc::clone(kept.insert(Arc::new(Shared {
                card,
                pool: Arc::clone(pool.inner()),
                host,
                rows: rows.into_iter().map(place).collect(),
                gate,
                views: OnceLock::new(),
            }))))
        })?;
        Ok(Self {
            shared: kept.ok_or(SleepError::Unsupported)?,
            _release: Release(card),
        })
    }

    pub(super) fn gate(&self) -> &Gate {
        &self.shared.gate
    }

    pub(super) fn blocks(&self) -> impl Iterator<Item = Range<u64>> {
        self.shared.host.blocks()
    }

    pub(super) fn bytes(&self) -> u64 {
        self.blocks().map(|block| block.end - block.start).sum()
    }

    /// The places in a slot at which its rows end.
    pub(super) fn cuts(&self) -> impl Iterator<Item = u64> {
        (self.shared.rows.iter()).map(|(row, place)| place + (row.end - row.start))
    }

    /// Has the layer's addresses show `slot`, whose pages must end at its [cuts](Self::cuts). Only once.
    pub(super) fn map_onto(&self, slot: &Arc<Slot>) -> Outcome {
        let Shared { card, pool, .. } = &*self.shared;
        let (mut mapper, mut views) = (card.supply().mapper(), Vec::new());
        // Going to sleep may have left mappings at these addresses.
        mapper.collect_garbage()?;
        let outcome = self.shared.rows.iter().try_for_each(|(row, place)| {
            let start = slot.start() + place;
            let homes = start..start + (row.end - row.start);
            mapper.map_views(pool, homes, row.start, &mut views)
        });
        self.shared.views.get_or_init(|| (views, Arc::clone(slot)));
        outcome
    }

    /// Queues the copy of the layer to the slot that it is mapped onto.
    ///
    /// # Safety
    ///
    /// `stream` must be valid and behind all work on `slot`. The image must outlive the copy.
    pub(super) unsafe fn queue_copy(&self, slot: &Slot, stream: usize) -> Outcome {
        let rows = &self.shared.rows;
        let target = |address| {
            let (row, place) = &rows[rows.partition_point(|(row, _)| row.end <= address)];
            slot.start() + place + (address - row.start)
        };
        // SAFETY: the rows fit the slot, which the image keeps. The caller vouches for the rest.
        slot.write(|| unsafe { self.shared.host.queue_upload(target, stream) })
    }
}

impl Store for Arc<Shared> {
    fn load(&mut self, _: &[u64]) -> Result<(), SleepError> {
        Err(SleepError::InUse)
    }

    fn is_in_use(&self) -> bool {
        Self::strong_count(self) > 1
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        let Some((views, _slot)) = self.views.take() else {
            return;
        };
        if let Some(runtime) = Runtime::if_open().filter(|_| self.gate.was_misused()) {
            let contexts = runtime.contexts().on_device(self.card.ordinal() as i32);
            contexts.iter().for_each(|one| _ = one.synchronize());
        }
        self.card.supply().mapper().unmap_views(&self.pool, views);
    }
}

impl Drop for Release {
    fn drop(&mut self) {
        self.0.forget_unused_stores();
    }
}
