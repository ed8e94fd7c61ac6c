//! One fixed range of memory, dealt out in regions.

mod memory;
mod region;
mod rooms;

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use cudarc::driver::CudaStream;

use memory::Memory;
pub use region::Region;
use rooms::Rooms;

use crate::order::Work;
use crate::sync::{Mutex, Rank};
use crate::{Error, Location};

/// A range of device or host memory that never moves, grows or shrinks, so that it can be
/// registered with NCCL or RDMA once and then stage any number of transfers.
///
/// The memory lives as long as any handle or any [`Region`]. Clones are handles to the same arena.
///
/// ```
/// let arena = tallow::FixedArena::on_host(1024, 8)?;
/// let regions = arena.copy_in(&[b"key", b"a longer value"])?;
/// assert_eq!(regions[0].read()?, b"key");
/// assert!(arena.addresses().contains(&regions[1].address()));
///
/// drop(regions);
/// assert_eq!(arena.free_bytes(), 1024);
/// # Ok::<(), tallow::Error>(())
/// ```
#[derive(Clone)]
pub struct FixedArena(Arc<Shared>);

struct Shared {
    memory: Memory,
    capacity: usize,
    state: Mutex<State>,
}

struct State {
    rooms: Rooms,
    /// Work that may still use rooms that were given back.
    pending: Vec<(Range<usize>, Work)>,
}

impl FixedArena {
    /// An alignment that suits every kernel and library: that of the driver's own allocations.
    pub const DEFAULT_ALIGNMENT: usize = 256;
    const ALIGNMENTS: std::ops::RangeInclusive<usize> = 8..=2 << 20;

    /// An arena of ordinary host memory. It needs no GPU.
    ///
    /// # Errors
    ///
    /// If `alignment` is not a power of two from 8 bytes to 2 MiB, or there is no such memory.
    pub fn on_host(capacity: usize, alignment: usize) -> Result<Self, Error> {
        Self::new(capacity, alignment, || Memory::on_host(capacity, alignment))
    }

    /// An arena on the GPU of `stream`, which carries its copies.
    ///
    /// It is one plain allocation of the driver. That counts against the device's limit, but is
    /// in no pool.
    ///
    /// # Errors
    ///
    /// As for [`Self::on_host`] and [`install`](crate::install).
    pub fn on_device(
        stream: &Arc<CudaStream>,
        capacity: usize,
        alignment: usize,
    ) -> Result<Self, Error> {
        let allocate = || Memory::on_device(stream, capacity, alignment);
        Self::new(capacity, alignment, allocate)
    }

    fn new(
        capacity: usize,
        alignment: usize,
        allocate: impl FnOnce() -> Result<Memory, Error>,
    ) -> Result<Self, Error> {
        if !alignment.is_power_of_two() || !Self::ALIGNMENTS.contains(&alignment) {
            return Err(Error::Alignment(alignment));
        }
        Ok(Self(Arc::new(Shared {
            memory: allocate()?,
            capacity,
            state: Mutex::new(
                Rank::Arena,
                State {
                    rooms: Rooms::new(capacity, alignment),
                    pending: Vec::new(),
                },
            ),
        })))
    }

    /// Where its memory is.
    pub fn location(&self) -> Location {
        self.0.memory.location()
    }

    /// The range to register.
    pub fn addresses(&self) -> Range<u64> {
        self.0.memory.start..self.0.memory.start + self.0.capacity as u64
    }

    /// Its size in bytes.
    pub fn capacity(&self) -> usize {
        self.0.capacity
    }

    /// The bytes that are in no region and pad none.
    pub fn free_bytes(&self) -> usize {
        self.0.state.lock().rooms.free()
    }

    /// The largest region that it could give now.
    pub fn largest_free(&self) -> usize {
        self.0.state.lock().rooms.largest()
    }

    /// A region for each of `sizes`, in their order: all of them or none. The largest is placed
    /// first. What they contain is unspecified.
    ///
    /// If work is still queued on a tensor that had the same room, this waits for it.
    ///
    /// # Errors
    ///
    /// [`Error::ArenaFull`], or if the driver fails. Nothing has changed then.
    pub fn allocate(&self, sizes: &[usize]) -> Result<Vec<Region>, Error> {
        let mut state = self.0.state.lock();
        let rooms = state
            .rooms
            .take_all(sizes)
            .ok_or_else(|| Error::ArenaFull {
                requested: sizes.iter().fold(0, |sum, &size| size.saturating_add(sum)),
                free: state.rooms.free(),
                largest_free: state.rooms.largest(),
            })?;
        state.pending.retain(|(_, work)| !work.poll());
        let is_in_the_way = |old: &Range<usize>| {
            (rooms.iter()).any(|room| room.start < old.end && old.start < room.end)
        };
        let pending = state.pending.iter();
        let awaited: Vec<_> = pending
            .filter(|(room, _)| is_in_the_way(room))
            .map(|(_, work)| work.clone())
            .collect();
        drop(state);

        let region = |(room, &len)| Region::new(self.clone(), room, len);
        let regions = rooms.into_iter().zip(sizes).map(region).collect();
        // On the host, since a network card heeds no stream.
        awaited.iter().try_for_each(Work::wait_on_host)?;
        Ok(regions)
    }

    /// Like [`Self::allocate`], with a copy of one of `items` in each region.
    ///
    /// # Errors
    ///
    /// As for [`Self::allocate`].
    pub fn copy_in(&self, items: &[&[u8]]) -> Result<Vec<Region>, Error> {
        let sizes: Vec<_> = items.iter().map(|item| item.len()).collect();
        let mut regions = self.allocate(&sizes)?;
        for (region, item) in regions.iter_mut().zip(items) {
            region.write(item)?;
        }
        Ok(regions)
    }

    fn give_back(&self, room: Range<usize>, users: Vec<Work>) {
        let mut state = self.0.state.lock();
        let pending = users.into_iter().map(|work| (room.clone(), work));
        state.pending.extend(pending);
        state.rooms.give_back(room);
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        let pending = std::mem::take(&mut self.state.lock().pending);
        for (_, work) in pending {
            // The driver's free waits too, but promises only to do so mostly.
            let _ = work.wait_on_host();
        }
    }
}

impl fmt::Debug for FixedArena {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "FixedArena({:x?} on {})",
            self.addresses(),
            self.location()
        )
    }
}
