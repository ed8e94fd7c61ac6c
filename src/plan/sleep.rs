//! Sleep and wake, as a device offers them, and the host tier.

#![allow(unsafe_code)]

use std::ops::Range;

use crate::backend::Outcome;
use crate::backend::cuda::capture::{self, Capturing};
use crate::backend::cuda::{Link, Piece, Pinned};
use crate::card::{Card, Store};
use crate::machine::{Machine, ThisMachine};
use crate::runtime::{self, Runtime};
use crate::{Adapter, Device, Pool, SleepError};

impl<A: Adapter> Device<A> {
    /// Moves the contents of `pool` to pinned host memory, and gives its pages back to the card.
    ///
    /// It first waits for all work on the device. The pool's tensors keep their addresses, and are
    /// good again after [`Self::wake`]. Those that it gets meanwhile are awake. On the CPU, or
    /// with tallow disabled, it does nothing.
    ///
    /// ```no_run
    /// # let (device, load_model) = (tallow::device(0)?, || ());
    /// let pool = device.create_pool("translator");
    /// let model = device.with_pool(&pool, load_model)?;
    /// // SAFETY: only `model` has tensors in the pool, and it is not used before the wake.
    /// unsafe { device.sleep_to_host(&pool) }?;
    /// device.wake(&pool)?;
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    ///
    /// # Safety
    ///
    /// From this call until a wake has succeeded, the pool's tensors may be dropped but not used,
    /// by any thread or graph: there is no memory at their addresses. That includes whatever a
    /// framework has cached while the pool was in scope. No other thread may allocate from the
    /// pool during the call, and work of other GPUs on its tensors must have ended.
    ///
    /// # Errors
    ///
    /// See [`SleepError`]. The pool is then as it was.
    pub unsafe fn sleep_to_host(&self, pool: &Pool) -> Result<(), SleepError> {
        // SAFETY: the caller leaves the blocks alone.
        self.sleep_with(pool, |link, blocks| unsafe {
            HostStore::save(link, blocks, u64::MAX)
        })
    }

    /// Like [`Self::sleep_to_host`], to a file in `folder`, which is made if need be.
    ///
    /// The file has no name and only its owner may read it, so it is gone however the process
    /// ends. Checksums that stay in memory guard its contents.
    ///
    /// # Safety
    ///
    /// As for [`Self::sleep_to_host`].
    ///
    /// # Errors
    ///
    /// See [`SleepError`]. The pool is then as it was.
    #[cfg(feature = "spill")]
    pub unsafe fn sleep_to_disk(
        &self,
        pool: &Pool,
        folder: impl AsRef<std::path::Path>,
    ) -> Result<(), SleepError> {
        // SAFETY: the caller leaves the blocks alone.
        self.sleep_with(pool, |link, blocks| unsafe {
            super::spill_file::SpillFile::save(link, blocks, folder.as_ref(), u64::MAX)
        })
    }

    /// Brings a sleeping pool's contents back to the addresses that they had.
    ///
    /// Other pools' idle pages make way, and the out-of-memory callback runs if that is not
    /// enough. A pool that is awake stays so.
    ///
    /// # Errors
    ///
    /// See [`SleepError`]. The pool then sleeps on with its contents, and can be woken later.
    pub fn wake(&self, pool: &Pool) -> Result<(), SleepError> {
        self.open_pool_of(pool)?;
        let card = pool.flushed();
        card.map_or(Ok(()), |card| card.wake(pool.inner()))
    }

    /// Puts `pool` to sleep once the device is at rest, with the store that `save` makes.
    pub(crate) fn sleep_with<S: Store + 'static>(
        &self,
        pool: &Pool,
        save: impl FnOnce(Link, &[Range<u64>]) -> Result<S, SleepError>,
    ) -> Result<(), SleepError> {
        self.open_pool_of(pool)?;
        let Ok(card) = self.flushed_gpu() else {
            return Ok(());
        };
        let link = Self::come_to_rest(card)?;
        card.sleep(pool.inner(), |blocks| Ok(Box::new(save(link, blocks)?)))
    }

    /// Waits for all work on `card`.
    pub(crate) fn come_to_rest(card: &'static Card) -> Result<Link, SleepError> {
        let runtime = Runtime::get()?;
        let link = Link {
            driver: runtime.driver(),
            backend: card.supply().pages().backend(),
        };
        if capture::state() == Capturing::Yes {
            return Err(SleepError::InUse);
        }
        link.synchronize()?;
        for context in runtime.contexts().on_device(card.ordinal() as i32) {
            context.synchronize()?;
        }
        Ok(link)
    }
}

/// Every block, end to end in one buffer.
pub(crate) struct HostStore {
    link: Link,
    pieces: Vec<Piece>,
    buffer: Pinned,
}

impl HostStore {
    /// # Safety
    ///
    /// `blocks` must be mapped and unused, now and whenever they are loaded.
    pub(crate) unsafe fn save(
        link: Link,
        blocks: &[Range<u64>],
        budget: u64,
    ) -> Result<Self, SleepError> {
        // The system would promise more than it has, and end the process when that is touched.
        let available = budget.min(ThisMachine.host_available().unwrap_or(u64::MAX));
        let needed = total(blocks);
        let buffer = (needed <= available).then(|| link.pinned(needed)).flatten();
        let mut buffer = buffer.ok_or(SleepError::HostFull { needed, available })?;
        if let Some(detector) = runtime::serving().and_then(|gpus| gpus.race_detector()) {
            detector.note_store(&buffer);
        }
        let mut end = 0;
        let place = |block: &Range<u64>| {
            let on_host = end..end + (block.end - block.start) as usize;
            end = on_host.end;
            let address = block.start;
            Piece { address, on_host }
        };
        let pieces: Vec<_> = blocks.iter().map(place).collect();
        // SAFETY: the caller vouches for the blocks.
        unsafe { link.download(&pieces, &mut buffer) }?;
        Ok(Self {
            link,
            pieces,
            buffer,
        })
    }

    /// In the order of their addresses.
    pub(crate) fn blocks(&self) -> impl Iterator<Item = Range<u64>> {
        let block = |piece: &Piece| piece.address..piece.address + piece.on_host.len() as u64;
        self.pieces.iter().map(block)
    }

    /// Queues a copy of each block to the place that `target` gives for its address.
    ///
    /// # Safety
    ///
    /// As for [`Link::queue_upload`].
    pub(crate) unsafe fn queue_upload(
        &self,
        target: impl Fn(u64) -> u64,
        stream: usize,
    ) -> Outcome {
        let pieces = self.pieces.iter().map(|piece| Piece {
            address: target(piece.address),
            on_host: piece.on_host.clone(),
        });
        // SAFETY: the caller's contract.
        unsafe { self.link.queue_upload(pieces, &self.buffer, stream) }
    }
}

impl Store for HostStore {
    fn load(&mut self, wanted: &[u64]) -> Result<(), SleepError> {
        let is_wanted = |piece: &Piece| wanted.binary_search(&piece.address).is_ok();
        self.pieces.retain(is_wanted);
        // SAFETY: whoever saved the blocks vouched for them.
        Ok(unsafe { self.link.upload(&self.pieces, &self.buffer) }?)
    }
}

pub(super) fn total(blocks: &[Range<u64>]) -> u64 {
    blocks.iter().map(|block| block.end - block.start).sum()
}
