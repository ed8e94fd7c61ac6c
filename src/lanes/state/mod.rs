//! What a lane's lock guards.

mod waiting;

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::slice;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use waiting::Waiting;

use crate::books::{Counters, Levels};
use crate::heap::{Block, Heap, Held, MAX_SMALL, Request, Zone};
use crate::order::{Timeline, Work};

pub(crate) struct LaneState {
    /// Replaced when a new stream takes over the lane of one that has ended.
    stream: Arc<Timeline>,
    counters: Counters,
    /// The free that takes this many more bytes also does the lane's [chores](super::Chores).
    until_chores: u64,
    /// The latest epoch of any free block.
    latest_free: u64,
    /// The latest that a free block has only because the stream was its possible user.
    possible_use: u64,
    waiting: Vec<Waiting>,
    /// Live blocks that other streams have borrowed, by address.
    loans: BTreeMap<u64, Loan>,
    /// The buffer ids that pointer queries have handed out, by the block's address.
    block_ids: BTreeMap<u64, u64>,
    /// The addresses of the live blocks for which a loop has moved pages.
    loop_blocks: BTreeSet<u64>,
    /// One of those has been freed since the last chores.
    has_pages_to_return: bool,
    heap: Heap,
}

struct Loan {
    block: Held,
    borrower: Arc<Timeline>,
}

#[derive(Clone)]
pub(crate) struct LiveBlock {
    pub(crate) block: Block,
    /// The stream that allocated it, if that is not its lane's.
    pub(crate) borrower: Option<Arc<Timeline>>,
}

impl LaneState {
    pub(super) fn new(stream: &Arc<Timeline>) -> Self {
        Self {
            stream: Arc::clone(stream),
            counters: Counters::default(),
            until_chores: 0,
            latest_free: 0,
            possible_use: 0,
            waiting: Vec::new(),
            loans: BTreeMap::new(),
            block_ids: BTreeMap::new(),
            loop_blocks: BTreeSet::new(),
            has_pages_to_return: false,
            heap: Heap::new(),
        }
    }

    #[inline]
    pub(crate) fn stream(&self) -> &Arc<Timeline> {
        &self.stream
    }

    pub(crate) fn is_for(&self, stream: &Arc<Timeline>) -> bool {
        Arc::ptr_eq(&self.stream, stream)
    }

    /// Gives the lane to `stream`, if its own has ended and so has that stream's work.
    pub(super) fn pass_on_to(&mut self, stream: &Arc<Timeline>) -> bool {
        let is_abandoned = self.stream.is_over();
        if is_abandoned {
            self.stream = Arc::clone(stream);
            (self.latest_free, self.possible_use, self.until_chores) = (0, 0, 0);
            self.heap.clear_epochs();
        }
        is_abandoned
    }

    pub(crate) fn heap(&self) -> &Heap {
        &self.heap
    }

    /// `pages_within` gives the span of the whole pages in a block.
    pub(super) fn idle_bytes(
        &mut self,
        granule: u64,
        pages_within: impl Fn(Range<u64>) -> Option<Range<u64>>,
    ) -> u64 {
        let granules = |block| {
            pages_within(block).map_or(0, |pages| ((pages.end - pages.start) / granule) as u32)
        };
        self.heap.measure_free_blocks(granule, granules) * granule
    }

    #[inline]
    pub(crate) fn counters(&mut self) -> &mut Counters {
        &mut self.counters
    }

    pub(crate) fn levels(&self) -> Levels {
        self.counters.levels()
    }

    /// The work of its own stream that may still use its free blocks.
    pub(crate) fn work_on_free_blocks(&self) -> Work {
        Work::new(&self.stream, self.latest_free)
    }

    pub(crate) fn live_blocks(&self) -> impl Iterator<Item = LiveBlock> {
        let own = self.heap.live_blocks().map(|block| (block, None));
        let loans = self.loans.values();
        let lent = loans.map(|loan| (self.heap.block(&loan.block), Some(&loan.borrower)));
        own.chain(lent).map(|(block, borrower)| LiveBlock {
            block,
            borrower: borrower.cloned(),
        })
    }

    /// The live block that `address` lies in, and an id that no other block ever has.
    pub(crate) fn identify(&mut self, address: u64) -> Option<(Block, u64)> {
        // Far from the driver's own ids, which count up from 1.
        static NEXT_ID: AtomicU64 = AtomicU64::new(1 << 62);
        let loan = self.loans.range(..=address).next_back();
        let lent = loan.map(|(_, loan)| self.heap.block(&loan.block));
        let block = (lent.filter(|block| block.contains(address)))
            .or_else(|| self.heap.live_block_at(address))?;
        let id = self.block_ids.entry(block.address);
        Some((block, *id.or_insert_with(|| NEXT_ID.fetch_add(1, Relaxed))))
    }
}

/// Allocating. The caller has each new block [recorded](super::Lanes::record_allocation).
impl LaneState {
    #[inline]
    pub(super) fn allocate(&mut self, request: Request) -> Option<Block> {
        self.heap.allocate(request)
    }

    /// Looks through all free blocks of `zone`.
    pub(crate) fn search(&mut self, request: Request, zone: Zone) -> Option<Block> {
        self.heap.allocate_thoroughly(request, zone, u64::MAX)
    }

    /// The bytes there must be free.
    pub(crate) fn allocate_at(&mut self, request: Request, address: u64) -> Block {
        let block = request.at(address);
        self.heap.withdraw(slice::from_ref(&block.range()));
        self.heap.add_live(request.zone(), &block);
        block
    }

    /// A block for `borrower`, from those of `zones` that were free by `epoch`.
    pub(super) fn lend(
        &mut self,
        request: Request,
        zones: &[Zone],
        epoch: u64,
        borrower: &Arc<Timeline>,
    ) -> Option<Block> {
        let search = |zone| self.heap.allocate_thoroughly(request, zone, epoch);
        let block = zones.iter().copied().find_map(search)?;
        self.note_loan(block.address, borrower);
        Some(block)
    }

    /// See [`Heap::resize`].
    pub(super) fn resize(&mut self, address: u64, request: Request) -> Option<(Block, Block)> {
        let epoch = self.stream.epoch();
        let blocks = self.heap.resize(address, request, epoch)?;
        self.latest_free = epoch;
        Some(blocks)
    }

    fn note_loan(&mut self, address: u64, borrower: &Arc<Timeline>) {
        let block = self.heap.hold(address).expect("a live block");
        let borrower = Arc::clone(borrower);
        self.loans.insert(address, Loan { block, borrower });
    }
}

/// Freeing.
impl LaneState {
    /// Begins to free the block at `address`, if the lane's own stream has allocated one there.
    #[inline]
    pub(super) fn hold(&mut self, address: u64) -> Option<Held> {
        self.heap.hold(address)
    }

    /// The same for a block that was lent. Also returns its borrower.
    pub(super) fn end_loan(&mut self, address: u64) -> Option<(Held, Arc<Timeline>)> {
        let Loan { block, borrower } = self.loans.remove(&address)?;
        Some((block, borrower))
    }

    /// Counts `block` towards the next chores, and says whether they are due.
    #[inline]
    pub(super) fn note_free(&mut self, block: &Block) -> bool {
        if !(self.block_ids.is_empty() & self.loop_blocks.is_empty()) {
            self.drop_notes_on(block.address);
        }
        self.until_chores = self.until_chores.saturating_sub(block.size);
        self.until_chores == 0
    }

    #[cold]
    fn drop_notes_on(&mut self, address: u64) {
        self.block_ids.remove(&address);
        if self.loop_blocks.remove(&address) {
            (self.has_pages_to_return, self.until_chores) = (true, 0);
        }
    }

    /// Has the free of the block at `address` return the pages that were moved for it.
    pub(crate) fn note_loop_block(&mut self, address: u64) {
        self.loop_blocks.insert(address);
    }

    /// Whether such a block has been freed since the last call.
    pub(crate) fn take_pages_to_return(&mut self) -> bool {
        std::mem::take(&mut self.has_pages_to_return)
    }

    /// Has the chores done after at most `bytes` more have been freed.
    pub(crate) fn request_chores(&mut self, bytes: u64) {
        self.until_chores = self.until_chores.min(bytes);
    }

    pub(crate) fn begin_chores(&mut self) {
        self.until_chores = u64::MAX;
    }

    /// Makes `block` free. No stream but the lane's own may still be using it.
    #[inline]
    pub(super) fn make_free(&mut self, block: Held) {
        self.latest_free = self.stream.epoch();
        self.heap.release(block, self.latest_free);
    }
}

/// Pages that come and go.
impl LaneState {
    /// The lane's epoch in which `work` ends. A lane changes hands only when all of its work has
    /// finished, so that of an earlier stream is over.
    pub(crate) fn epoch_of(&self, work: &Work) -> u64 {
        if work.is_on(&self.stream) {
            work.epoch()
        } else {
            0
        }
    }

    /// Takes in `pages`, as free since `epoch`. Unless they `are_mapped`, no block may span two.
    pub(crate) fn add_pages(
        &mut self,
        zone: Zone,
        pages: Range<u64>,
        epoch: u64,
        are_mapped: bool,
    ) {
        self.latest_free = self.latest_free.max(epoch);
        match are_mapped {
            true => self.heap.add(zone, pages, epoch),
            false => self.heap.add_apart(zone, pages, epoch),
        }
        self.counters.set_reserved(self.heap.bytes());
    }

    /// Gives up `pages`, which must be idle and in address order.
    pub(crate) fn withdraw(&mut self, pages: &[Range<u64>]) {
        self.heap.withdraw(pages);
        self.counters.set_reserved(self.heap.bytes());
    }

    /// Gives up all pages, and returns the blocks that are live on them. None may be waiting.
    pub(crate) fn take_everything(&mut self) -> Vec<LiveBlock> {
        let blocks = self.live_blocks().collect();
        self.loans.clear();
        self.block_ids.clear();
        self.loop_blocks.clear();
        self.heap = Heap::new();
        self.counters.clear_levels();
        blocks
    }

    /// Takes in `pages`, which no work uses, with `blocks` live on them in address order.
    pub(crate) fn add_live_pages(&mut self, pages: Range<u64>, blocks: &[LiveBlock]) {
        let is_small = blocks.iter().all(|live| live.block.size <= MAX_SMALL);
        let zone = if is_small { Zone::Small } else { Zone::Large };
        self.add_pages(zone, pages, 0, true);
        let ranges: Vec<_> = blocks.iter().map(|live| live.block.range()).collect();
        self.heap.withdraw(&ranges);
        for LiveBlock { block, borrower } in blocks {
            self.heap.add_live(zone, block);
            self.counters.count_live_bytes(block);
            if let Some(borrower) = borrower {
                self.note_loan(block.address, borrower);
            }
        }
    }

    pub(super) fn forget_everything(&mut self) {
        self.waiting.clear();
        self.take_everything();
        self.counters.count_all_as_freed();
    }
}
