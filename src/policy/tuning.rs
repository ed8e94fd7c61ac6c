//! Every constant of the policy, each with its reason.
//!
//! A share is given by its divisor, so 64 means one sixty-fourth.

use std::ops::RangeInclusive;
use std::time::Duration;

const MIB: u64 = 1 << 20;

// Page sizes

/// The driver charges by the page, but beyond this size hardly less for each byte.
pub(crate) const MAX_PAGE: u64 = 128 * MIB;
/// A page is this share of its pool, since one live block pins all of it.
pub(crate) const PAGES_PER_POOL: u64 = 64;
/// But a pool of few, large blocks has few pages that they could pin in part. So pages may always be
/// this share of the largest block.
pub(crate) const PAGES_PER_BLOCK: u64 = 8;
/// Up to this size, which is what any pool's footprint may pass its bound by.
pub(crate) const MAX_PAGE_BY_BLOCK: u64 = 32 * MIB;
/// And to this share of the room, since on a small card the small blocks need those pages too.
pub(crate) const PAGES_BY_BLOCK_PER_ROOM: u64 = 1024;
/// No page is more than this share of the room that is left, so that a full card is made of small pages.
pub(crate) const PAGES_PER_ROOM: u64 = 256;
/// Pages halve for each percent of the pool that is stranded on them, up to this often.
pub(crate) const MAX_HALVINGS: u64 = 3;
/// A loop that the slack does not settle moves pages for ever, so its pages are this many times larger.
pub(crate) const LOOP_PAGE_FACTOR: u64 = 2;
/// And they halve only for each of this many percent, which the loop's slack pays for.
pub(crate) const LOOP_PERCENT_PER_HALVING: u64 = 4;
/// Large pages pay off only by moving. For plain growth, they get this share of the size that the
/// pool and the room allow.
pub(crate) const UNPROVEN_PAGE_SHARE: u64 = 2;
/// So many small pages are worth trading for one large one, which then moves with one call.
pub(crate) const WORTH_TRADING: u64 = 4;
/// A page of more than this many times that size strands too much, and is traded for smaller ones.
pub(crate) const OVERSIZED: u64 = 2;
/// A pool wakes on about this many pages: few make it quick, and small ones are sooner idle.
pub(crate) const PAGES_PER_WAKE: u64 = 64;
/// For the same reason none of those pages is larger than this.
pub(crate) const MAX_WAKE_PAGE: u64 = 64 * MIB;

// Growing or moving

/// A pool may always grow this far past its peak: to save less, moving pages is not worth its calls.
pub(crate) const MIN_SLACK: u64 = 16 * MIB;
/// A miss that has moved pages this often is part of a loop, and may grow the pool instead.
pub(crate) const MAX_REPEATS: u8 = 6;
/// The same where streams share the pool. There growth tends towards a whole cache for each.
pub(crate) const MAX_SHARED_REPEATS: u8 = 48;
/// After this many, growing has not ended the loop, and moved pages return to their origins. That
/// makes each of their blocks a miss, so it comes last.
pub(crate) const UNSETTLED_REPEATS: u8 = 10;
/// A loop may grow a pool this share past its peak, which leaves it under 1.10 times its live bytes.
pub(crate) const LOOP_SLACK_SHARE: u64 = 12;
/// The same where pages cannot move. Beyond that, idle ones are traded for one that fits.
pub(crate) const UNMOVABLE_SLACK_SHARE: u64 = 4;
/// A thread that drives several streams may grow a pool this share past its peak before it waits for them.
pub(crate) const RUN_AHEAD_SHARE: u64 = 5;
/// A pool counts as looping until this many misses have moved pages with no loop among them.
pub(crate) const LOOP_MEMORY: u32 = 256;
/// How many different misses are remembered, which bounds the memory that this takes.
pub(crate) const REMEMBERED_MISSES: usize = 4096;
/// After this many bytes of equal blocks, skipping part of a granule to align them wastes under 1%.
pub(crate) const LONG_RUN: u64 = 256 * MIB;

// Large pools

/// A miss looks at so many of a lane's free blocks and ends, unless it needs more, so that it does
/// not cost as much as the pool holds.
pub(crate) const SAMPLED_BLOCKS: usize = 128;
/// It looks on until it has seen this many times its size in idle pages, to have a choice.
pub(crate) const SAMPLED_BYTES_FACTOR: u64 = 2;
/// A miss visits every listed lane, so beyond this many, those without pages leave the list.
pub(crate) const MANY_LANES: usize = 16;
/// A stream's first page makes its small blocks hits. All such pages may take this share of a card.
pub(crate) const FIRST_PAGES_SHARE: u64 = 256;
/// Sorting the mappings of some pages costs about as much as walking past this many times more.
pub(crate) const SORT_COST: usize = 16;

// Addresses

/// Earlier homes that stay mapped. More would swell the driver's tables and slow down each miss.
pub(crate) const MAX_ALIASES: usize = 16;
/// A loop needs one for each of its blocks that a page serves, or it never stops calling the driver.
pub(crate) const MAX_LOOP_ALIASES: usize = 64;
/// Aliases are given up once less than this share of the addresses is unmapped.
pub(crate) const SCARCE_ADDRESSES: u64 = 2;
/// A block at new addresses leaves this share of all addresses for the block below to grow into.
pub(crate) const ADDRESSES_TO_GROW_INTO: u64 = 1024;
/// But no more than this share of the hole, which later blocks need too.
pub(crate) const HOLE_SHARE_TO_GROW_INTO: u64 = 4;
/// A smaller block would waste too much of its last page at addresses of its own.
pub(crate) const OWN_PLACE_BYTES: u64 = 8 * MIB;
/// A block is taken to consist of moved pages if idle ones can make up this share of it.
pub(crate) const MOSTLY_MOVED_SHARE: u64 = 2;
/// Such a block continues pages that are mapped already only if they are this share of it.
pub(crate) const WORTH_CONTINUING_SHARE: u64 = 5;
/// Where addresses are rationed, a reservation has this share more than its block, to grow into.
pub(crate) const RESERVATION_TO_GROW_INTO: u64 = 4;
/// And this much more, so that small blocks do not each need a reservation.
pub(crate) const RESERVATION_EXTRA: u64 = 2 * MAX_PAGE;

// Headroom

/// The default headroom: enough for the workspaces and modules of cuBLAS, cuDNN and NCCL.
pub(crate) const MAX_HEADROOM: u64 = 512 * MIB;
/// But at most this share of a small card.
pub(crate) const HEADROOM_SHARE: u64 = 16;
/// Refilling begins once this share of the headroom is cached, so that it is worth its calls.
pub(crate) const FIRST_REFILL: u64 = 2;
/// Whenever the program takes a refill back, this many times more must be cached for the next.
pub(crate) const REFILL_BACK_OFF: u64 = 8;
/// A refill that fell short is tried again after this share of the headroom has been freed.
pub(crate) const REFILL_RETRY: u64 = 8;
/// Frees watch the free memory only while it is under this many times the headroom.
pub(crate) const NEAR_HEADROOM: u64 = 2;
/// Asking the driver takes about 10 µs, so in the long run it is asked no more often than this.
pub(crate) const QUERY_INTERVAL: Duration = Duration::from_millis(1);
/// How often the program's waits may ask in quick succession.
pub(crate) const QUERIES_AT_WAITS: u32 = 256;
/// The same for frees, which so leave some for the next wait.
pub(crate) const QUERIES_AT_FREES: u32 = 128;
/// Where the card's memory is the machine's, a cache keeps at most this share of what is unused.
pub(crate) const SHARE_OF_MACHINE: u64 = 4;
/// A graph's kernels may allocate unseen, so this share of a card is made free for a new graph.
pub(crate) const SHARE_FOR_GRAPHS: u64 = 4;

// Fences and waits

/// A stream is fenced whenever it has freed this share of the room that is left. That bounds the
/// memory which others cannot safely wait for, and a fence costs as much as many hits.
pub(crate) const FENCES_PER_ROOM: u64 = 256;
/// And at the latest after this many bytes, so that a roomy card shares its cache too.
pub(crate) const MAX_UNFENCED: u64 = 256 * MIB;
/// The same for a default stream beside others, which cannot fence it when they want its memory.
pub(crate) const MAX_UNFENCED_ON_DEFAULT_STREAM: u64 = 64 * MIB;
/// How much more than it asks for a stream may take of a block that others are still using. A few
/// requests can then be hits, and a stream that gets stuck keeps little from the rest.
pub(crate) const MAX_SURPLUS: u64 = 4 * MIB;
/// The fences that a stream keeps. The driver lets it run about this many launches ahead.
pub(crate) const MAX_FENCES: usize = 1024;
/// After this many new fences the old ones are polled, so that their events can be used again.
pub(crate) const FENCES_PER_POLL: usize = 32;
/// Long enough for the queue of an ordinary step to drain, and too short to feel like a hang.
pub(crate) const BRIEF_WAIT: Duration = Duration::from_millis(200);
/// How often a brief wait polls, which is about the length of a large kernel.
pub(crate) const POLL_INTERVAL: Duration = Duration::from_micros(200);
/// Work that passes no fence for this long may be waiting for the thread that waits for it.
pub(crate) const STALL: Duration = Duration::from_secs(5);
/// How often a failed allocation is retried. A callback that always claims success must not hang it.
pub(crate) const MAX_RETRIES: usize = 64;

// Weights that do not fit

/// One slot of the ring is in use while the other is filled. A third would only keep a layer off
/// the card.
pub(crate) const SLOTS: usize = 2;
/// Weights leave this share of a card to temporaries and caches, unless the program says otherwise.
pub(crate) const ROOM_SHARE: u64 = 8;
/// But no less than cuBLAS and a short prompt need, and no more than a long context of a 7B model.
pub(crate) const ROOM: RangeInclusive<u64> = 1024 * MIB..=4096 * MIB;

// Other processes

/// How long a neighbour has to answer. It may wait briefly for its work, on a busy machine.
pub(crate) const PATIENCE: Duration = Duration::from_secs(1);
/// The same for one that did not answer last time, and is probably stopped.
pub(crate) const PATIENCE_WITH_THE_SILENT: Duration = Duration::from_millis(50);
/// After this long, a request that lacks memory asks its neighbours nothing more.
pub(crate) const PLEA_TIME: Duration = Duration::from_secs(2);
/// How often it asks them, since others may take the room that was made.
pub(crate) const MAX_PLEAS: usize = 4;
/// Finding the neighbours costs more than a miss, so a card that stays crowded does it seldom.
pub(crate) const HEADROOM_PLEA_INTERVAL: Duration = Duration::from_secs(1);
/// A cache that nothing has needed for this long goes back. Taking it again costs far less.
pub(crate) const LONG_IDLE: Duration = Duration::from_secs(30);
/// A pool that is in use then keeps this share more than it needed, which covers a loop's slack.
pub(crate) const BUSY_POOL_SHARE: u64 = 8;

// Peaks

/// What a collision at the ledger adds to its contention. Each tally takes 1 off.
pub(crate) const COLLISION: u32 = 8;
/// Above this contention, exact peaks would cost threads more time than their allocations.
pub(crate) const CONTENDED: u32 = 256;
/// Contention stops rising here, so that peaks are soon exact again when it has passed.
pub(crate) const MAX_CONTENTION: u32 = 2 * CONTENDED;
