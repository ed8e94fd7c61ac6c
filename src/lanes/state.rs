//! What a lane's lock guards.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::slice;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crate::books::{Counters, Levels};
use crate::heap::{Block, Heap, Held, MAX_SMALL, Request, Zone};
use crate::order::{Timeline, Work};
use crate::policy::tuning::MAX_SURPLUS;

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

/// A block that was freed, but that other streams may still be using.
struct Waiting {
    block: Held,
    /// The work of the streams that freed it.
    users: Vec<Work>,
    /// That of streams which the driver would not wait for, such as the one that allocated it.
    /// tallow does, because candle frees on the stream of whichever thread drops a tensor, and
    /// orders nothing. But no stream is made to wait for it, and it is given up once it is stuck.
    possible_users: Vec<Work>,
}

impl Waiting {
    fn work(&self) -> impl Iterator<Item = &Work> {
        self.users.iter().chain(&self.possible_users)
    }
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

    /// Keeps `block` out of use until the work of all its users is over.
    pub(super) fn make_free_after(&mut self, block: Held, users: &[Work], possible: &[Work]) {
        if users.is_empty() && possible.is_empty() {
            return self.heap.release(block, 0);
        }
        self.waiting.push(Waiting {
            block,
            users: users.to_vec(),
            possible_users: possible.to_vec(),
        });
    }
}

/// Blocks that wait for other streams.
impl LaneState {
    pub(crate) fn waiting_blocks(&self) -> impl Iterator<Item = Block> {
        (self.waiting.iter()).map(|waiting| self.heap.block(&waiting.block))
    }

    /// All the work that they wait for, that of the lane's own stream included.
    pub(crate) fn awaited(&self) -> Vec<Work> {
        Work::merge(self.waiting.iter().flat_map(Waiting::work))
    }

    /// The part of their users' work that the lane's stream follows.
    pub(super) fn awaited_and_followed(&self) -> Vec<Work> {
        let users = self.waiting.iter().flat_map(|waiting| &waiting.users);
        let is_followed = |work: &&Work| work.epoch() <= self.stream.followed_on(work.stream());
        Work::merge(users.filter(is_followed))
    }

    /// What the oldest waiting block of `bytes` waits for; else what the oldest few together do.
    pub(super) fn awaited_for(&self, bytes: u64) -> Vec<Work> {
        let size = |waiting: &Waiting| self.heap.block(&waiting.block).size;
        let is_behind = |work: &Work| work.is_finished() || work.is_on(&self.stream);
        let can_be_awaited = |waiting: &&Waiting| {
            (waiting.users.iter()).all(|work| is_behind(work) || work.stream().is_real())
                && waiting.possible_users.iter().all(is_behind)
        };
        let candidates = || self.waiting.iter().filter(can_be_awaited);
        let whole = candidates().find(|waiting| size(waiting) >= bytes);
        let mut found = 0;
        let enough = whole.into_iter().chain(candidates()).take_while(|waiting| {
            let is_needed = found < bytes;
            found += size(waiting);
            is_needed
        });
        Work::merge(enough.flat_map(|waiting| &waiting.users))
    }

    /// Frees those that wait for nothing, unless for the lane's own stream which has freed them.
    pub(super) fn reclaim_finished(&mut self) {
        for waiting in self.take_ready(&[]) {
            self.end_wait(waiting);
        }
    }

    /// Frees those whose work is the lane's own, or is among `ordered`, which the lane's stream has
    /// been made to wait for. Says whether there were any.
    ///
    /// From then on other streams can have them only behind all the work of this one, which may be
    /// stuck. So of a block that is much larger than the `bytes` wanted, the rest goes on waiting.
    pub(super) fn reclaim_ordered(&mut self, mut ordered: Vec<Work>, bytes: u64) -> bool {
        ordered.push(Work::new(&self.stream, u64::MAX));
        let ready = self.take_ready(&ordered);
        let (has_any, part) = (!ready.is_empty(), bytes.max(MAX_SURPLUS));
        let size = |waiting: &Waiting| self.heap.block(&waiting.block).size;
        let is_too_large = |waiting: &Waiting| size(waiting) > part + MAX_SURPLUS;
        let (mut too_large, others): (Vec<_>, Vec<_>) = ready.into_iter().partition(is_too_large);
        if others.iter().all(|waiting| size(waiting) < bytes) && !too_large.is_empty() {
            let mut oldest = too_large.remove(0);
            let end = self.heap.block(&oldest.block).address + part;
            let block;
            (block, oldest.block) = self.heap.split(oldest.block, end);
            self.end_wait(Waiting {
                block,
                users: oldest.users.clone(),
                possible_users: oldest.possible_users.clone(),
            });
            too_large.insert(0, oldest);
        }
        others.into_iter().for_each(|one| self.end_wait(one));
        self.waiting.splice(..0, too_large);
        has_any
    }

    fn take_ready(&mut self, ordered: &[Work]) -> Vec<Waiting> {
        let is_over = |work: &Work| work.is_finished() || ordered.iter().any(|o| o.covers(work));
        let is_ready = |one: &mut Waiting| {
            let mut others = one.users.iter().filter(|work| !work.is_on(&self.stream));
            others.all(is_over) && one.possible_users.iter().all(is_over)
        };
        self.waiting.extract_if(.., is_ready).collect()
    }

    /// The lane's stream must be behind all that the block waits for.
    fn end_wait(&mut self, waiting: Waiting) {
        let epoch = |work: &Work| match work.is_finished() || work.is_on(&self.stream) {
            true => self.epoch_of(work),
            false => self.stream.epoch(),
        };
        let latest = |all: &[Work]| all.iter().map(epoch).max().unwrap_or(0);
        let (sure, possible) = (latest(&waiting.users), latest(&waiting.possible_users));
        if possible > sure {
            self.possible_use = self.possible_use.max(possible);
        }
        let epoch = sure.max(possible);
        self.latest_free = self.latest_free.max(epoch);
        self.heap.release_cautiously(waiting.block, epoch, sure);
    }

    /// Also of the blocks that the lane's stream has taken back, and may never have used.
    pub(super) fn possible_users(&self) -> Vec<Work> {
        let own = Some(Work::new(&self.stream, self.possible_use)).filter(|own| !own.is_finished());
        let others = self.waiting.iter().flat_map(|one| &one.possible_users);
        Work::merge(others.chain(&own))
    }

    /// Has the blocks wait only for the streams that freed them, as the driver's would, and no
    /// longer for the possible users among `stuck`.
    pub(crate) fn give_up_on(&mut self, stuck: &[Work]) {
        for waiting in &mut self.waiting {
            (waiting.possible_users).retain(|work| !stuck.iter().any(|one| one.covers(work)));
        }
        if let Some(own) = stuck.iter().find(|work| work.is_on(&self.stream)) {
            self.heap.give_up_on(own.epoch());
            if self.possible_use <= own.epoch() {
                self.possible_use = 0;
            }
        }
        self.reclaim_finished();
    }

    /// Takes out of the lane the pages that wait for one other stream, and for nothing else.
    /// `pages_within` gives the span of the whole pages in a block.
    pub(super) fn take_waiting_pages(
        &mut self,
        pages_within: impl Fn(Range<u64>) -> Option<Range<u64>>,
    ) -> Vec<(Range<u64>, Work)> {
        let mut taken = Vec::new();
        for waiting in std::mem::take(&mut self.waiting) {
            let block = self.heap.block(&waiting.block).range();
            let (pages, user) = match (pages_within(block.clone()), &waiting.users[..]) {
                (Some(pages), [user])
                    if user.stream().is_real()
                        && !user.is_on(&self.stream)
                        && waiting.possible_users.iter().all(Work::is_finished) =>
                {
                    (pages, user.clone())
                }
                _ => {
                    self.waiting.push(waiting);
                    continue;
                }
            };
            let mut middle = waiting.block;
            if block.start < pages.start {
                let (lower, rest) = self.heap.split(middle, pages.start);
                self.make_free_after(lower, slice::from_ref(&user), &[]);
                middle = rest;
            }
            if pages.end < block.end {
                let (rest, upper) = self.heap.split(middle, pages.end);
                self.make_free_after(upper, slice::from_ref(&user), &[]);
                middle = rest;
            }
            self.heap.release(middle, 0);
            self.withdraw(slice::from_ref(&pages));
            taken.push((pages, user));
        }
        taken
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
