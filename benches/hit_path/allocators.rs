//! The contenders.

use tallow_sim::cuda::{Cuda, Event, Stream};

use crate::heap::{ALIGNMENT, Heap, Request, Zone};
use crate::workload::Allocator;

const HEAP_BYTES: u64 = 64 << 30;
const RELEASE_THRESHOLD: u32 = 4;

/// `offset-allocator`: a heap in offsets, with no lock, stream, address lookup or statistics.
pub struct Floor(offset_allocator::Allocator);

impl Floor {
    pub fn new() -> Self {
        let units = (HEAP_BYTES / ALIGNMENT) as u32;
        Self(offset_allocator::Allocator::with_max_allocs(
            units, 3_000_000,
        ))
    }
}

impl Allocator for Floor {
    type Block = offset_allocator::Allocation;

    fn allocate(&mut self, bytes: u64) -> Self::Block {
        self.0.allocate(bytes.div_ceil(ALIGNMENT) as u32).unwrap()
    }

    fn free(&mut self, block: Self::Block) {
        self.0.free(block);
    }
}

pub struct BareHeap(Heap);

impl BareHeap {
    pub fn new() -> Self {
        let mut heap = Heap::new();
        heap.add(Zone::Small, HEAP_BYTES..2 * HEAP_BYTES, 0);
        heap.add(Zone::Large, 2 * HEAP_BYTES..3 * HEAP_BYTES, 0);
        Self(heap)
    }
}

impl Allocator for BareHeap {
    type Block = u64;

    fn allocate(&mut self, bytes: u64) -> u64 {
        self.0
            .allocate(Request::new(bytes, 0).unwrap())
            .unwrap()
            .address
    }

    fn free(&mut self, address: u64) {
        let block = self.0.hold(address).unwrap();
        self.0.release(block, 0);
    }
}

/// The driver's entry points, at first on the per-thread stream as in candle.
#[derive(Clone, Copy)]
pub struct Driver(Cuda, Stream);

impl Driver {
    pub fn with_tallow(cuda: Cuda) -> Self {
        let find = |name: &_| {
            let entry = tallow::__private::entry_points()
                .iter()
                .find(|(known, _)| *known == name);
            entry.map(|&(_, address)| address)
        };
        // SAFETY: each entry point has the signature of the driver's function of that name.
        Self(unsafe { cuda.through(find) }, Stream::PER_THREAD).bind()
    }

    /// The driver's own pool, told to keep its memory.
    pub fn tuned(cuda: Cuda) -> Self {
        let pool = cuda.default_pool(0).unwrap();
        cuda.set_pool_attribute(pool, RELEASE_THRESHOLD, u64::MAX)
            .unwrap();
        Self(cuda, Stream::PER_THREAD)
    }

    pub fn on_new_stream(self) -> Self {
        Self(self.0, self.0.create_stream().unwrap())
    }

    /// Readies the calling thread.
    pub fn bind(self) -> Self {
        self.0.bind(0).unwrap();
        self
    }
}

impl Allocator for Driver {
    type Block = u64;

    fn allocate(&mut self, bytes: u64) -> u64 {
        self.0.alloc_async(bytes, self.1).unwrap()
    }

    fn free(&mut self, address: u64) {
        self.0.free_async(address, self.1).unwrap();
    }
}

/// What cudarc does for each of candle's tensors: a block, and two events that are never recorded.
#[derive(Clone, Copy)]
pub struct Tensors(pub Driver);

impl Allocator for Tensors {
    type Block = (u64, [Event; 2]);

    fn allocate(&mut self, bytes: u64) -> Self::Block {
        let Driver(cuda, stream) = &self.0;
        let address = cuda.alloc_async(bytes, *stream).unwrap();
        (address, [(); 2].map(|()| cuda.create_event().unwrap()))
    }

    fn free(&mut self, (address, events): Self::Block) {
        for event in events {
            self.0.0.destroy_event(event).unwrap();
        }
        self.0.free(address);
    }
}
