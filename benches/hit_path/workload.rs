//! A steady load: each step frees a random live block and allocates one of the same size class.

const ROOM_MAKERS: usize = 100_000;

pub trait Allocator {
    type Block: Copy;

    fn allocate(&mut self, bytes: u64) -> Self::Block;
    fn free(&mut self, block: Self::Block);
}

pub struct Workload<A: Allocator> {
    allocator: A,
    blocks: Vec<(A::Block, u64)>,
    random: u64,
}

impl<A: Allocator> Workload<A> {
    /// The sizes are spread evenly over the powers of two from 256 bytes to `largest`.
    pub fn new(allocator: A, live: usize, largest: u64) -> Self {
        let mut workload = Self {
            allocator,
            blocks: Vec::with_capacity(live),
            random: 1,
        };
        for _ in 0..live {
            let class = 256 << workload.below(u64::from(largest.ilog2()) - 8);
            let bytes = class + workload.below(class);
            workload
                .blocks
                .push((workload.allocator.allocate(bytes), class));
        }
        workload
    }

    /// Leaves plenty in a caching allocator, so that what follows is all hits.
    pub fn make_room(&mut self) {
        let spare: Vec<_> = self
            .blocks
            .iter()
            .take(ROOM_MAKERS)
            .map(|&(_, class)| self.allocator.allocate(2 * class))
            .collect();
        spare
            .into_iter()
            .for_each(|block| self.allocator.free(block));
    }

    pub fn run(&mut self, steps: usize) {
        for _ in 0..steps {
            let slot = self.below(self.blocks.len() as u64) as usize;
            let (block, class) = self.blocks[slot];
            self.allocator.free(block);
            let bytes = class + self.below(class);
            self.blocks[slot].0 = self.allocator.allocate(bytes);
        }
    }

    /// What the workload itself holds.
    pub fn host_bytes(&self) -> usize {
        size_of_val(&*self.blocks)
    }

    /// A linear congruential generator, which costs next to nothing.
    fn below(&mut self, bound: u64) -> u64 {
        self.random = self
            .random
            .wrapping_mul(6_364_136_223_846_793_005)
            .wrapping_add(1);
        ((self.random >> 32) * bound) >> 32
    }
}

impl<A: Allocator> Drop for Workload<A> {
    fn drop(&mut self) {
        for &(block, _) in &self.blocks {
            self.allocator.free(block);
        }
    }
}
