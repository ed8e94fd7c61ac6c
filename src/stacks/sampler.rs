//! Decides which allocations have their stacks walked.
//!
//! A block's chance is its size over an *interval* of bytes. No one interval suits both a server
//! that allocates a few times a second and one that decodes, so [`Backtraces::Sampled`] keeps an
//! account: walks run up a debt that passing time pays off, and the interval grows with the debt.

use std::cell::Cell;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Instant;

use crate::Backtraces;

/// Walks may take one part in this many of the time.
const TIME_SHARE: u64 = 256;
/// The interval doubles for each so many nanoseconds of debt, which is a few walks. A request that
/// comes after a pause runs all of the debt up anew, and so pays about thirty times this.
const DEBT_PER_DOUBLING: u64 = 20_000;
/// Also bounds the debt, which a thread that was suspended in a walk would make huge.
const MAX_DOUBLINGS: u64 = 44;
/// A thread reads the clock only once in so many allocations that it passes over.
const ALLOCATIONS_PER_READING: u32 = 32;

const OFF: u64 = 0;
const BY_ACCOUNT: u64 = u64::MAX;

/// [`OFF`], [`BY_ACCOUNT`] or a fixed interval.
static SETTING: AtomicU64 = AtomicU64::new(OFF);
static ACCOUNT: Account = Account::new();

thread_local! {
    static RANDOM: Cell<u64> = const { Cell::new(0) };
    /// The account's interval, and for how many more allocations to go by it.
    static READING: Cell<(u64, u32)> = const { Cell::new((0, 0)) };
}

pub(crate) fn set_backtraces(backtraces: Backtraces) {
    let setting = match backtraces {
        Backtraces::Off => OFF,
        Backtraces::All => 1,
        Backtraces::Every(bytes) => bytes.clamp(1, BY_ACCOUNT - 1),
        Backtraces::Sampled => BY_ACCOUNT,
    };
    SETTING.store(setting, Relaxed);
}

pub(crate) fn backtraces() -> Backtraces {
    match SETTING.load(Relaxed) {
        OFF => Backtraces::Off,
        1 => Backtraces::All,
        BY_ACCOUNT => Backtraces::Sampled,
        bytes => Backtraces::Every(bytes),
    }
}

pub(super) fn is_on() -> bool {
    SETTING.load(Relaxed) != OFF
}

/// Calls `walk` with the interval, if the lot falls on a block of `bytes`.
pub(super) fn now_and_then<T>(bytes: u64, walk: impl FnOnce(u64) -> T) -> Option<T> {
    let setting = SETTING.load(Relaxed);
    if setting != BY_ACCOUNT {
        return (random_below(setting) < bytes).then(|| walk(setting.max(1)));
    }
    let (interval, uses) = match READING.get() {
        (_, 0) => (ACCOUNT.interval(now()), ALLOCATIONS_PER_READING),
        reading => reading,
    };
    if random_below(interval) >= bytes {
        READING.set((interval, uses - 1));
        return None;
    }
    let start = now();
    let result = walk(interval);
    ACCOUNT.charge(start, now() - start);
    READING.set((0, 0));
    Some(result)
}

/// When the debt will have been paid off. All times are in nanoseconds.
struct Account(AtomicU64);

impl Account {
    const fn new() -> Self {
        Self(AtomicU64::new(0))
    }

    fn interval(&self, now: u64) -> u64 {
        let debt = self.0.load(Relaxed).saturating_sub(now) / TIME_SHARE;
        1 << (debt / DEBT_PER_DOUBLING).min(MAX_DOUBLINGS)
    }

    fn charge(&self, now: u64, cost: u64) {
        let latest = now + MAX_DOUBLINGS * DEBT_PER_DOUBLING * TIME_SHARE;
        let later = |paid: u64| (paid.max(now) + cost * TIME_SHARE).min(latest);
        self.0.update(Relaxed, Relaxed, later);
    }
}

fn now() -> u64 {
    static START: LazyLock<Instant> = LazyLock::new(Instant::now);
    START.elapsed().as_nanos() as u64
}

/// By lot, since every nth byte could fall on the same tensor of each step.
fn random_below(bound: u64) -> u64 {
    /// Odd, and with its bits well mixed: 2^64 over the golden ratio.
    const STEP: u64 = 0x9E37_79B9_7F4A_7C15;
    static THREADS: AtomicU64 = AtomicU64::new(1);
    let count = match RANDOM.get() {
        // Or threads that each serve one request would all pass over the same blocks.
        0 => THREADS.fetch_add(1, Relaxed) << 32,
        count => count + 1,
    };
    RANDOM.set(count);
    let mix = |value: u64| (value ^ (value >> 32)).wrapping_mul(STEP);
    ((u128::from(mix(mix(mix(count)))) * u128::from(bound)) >> 64) as u64
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The share of ten seconds that goes to walks of 10 µs, and the share of blocks that get one.
    fn shares(bytes: u64, gap: u64) -> (f64, f64) {
        const COST: u64 = 10_000;
        let (account, mut time, mut walks, mut blocks) = (Account::new(), 0, 0, 0);
        while time < 10_000_000_000 {
            if random_below(account.interval(time)) < bytes {
                account.charge(time, COST);
                (time, walks) = (time + COST, walks + 1);
            }
            (time, blocks) = (time + gap, blocks + 1);
        }
        let walks = walks as f64;
        (walks * COST as f64 / time as f64, walks / blocks as f64)
    }

    #[test]
    fn walks_take_their_share_of_the_time_whatever_the_blocks_are() {
        for bytes in [512, 1 << 20, 1 << 30] {
            let (time, _) = shares(bytes, 20_000);
            assert!((0.003..0.005).contains(&time), "{bytes}: {time}");
        }
    }

    #[test]
    fn a_program_that_seldom_allocates_has_every_stack_walked() {
        assert_eq!(shares(512, 4_000_000).1, 1.0);
    }

    #[test]
    fn no_place_in_a_loop_is_favoured() {
        let mut hits = [0; 64];
        for step in 0..64 * 4000 {
            hits[step % 64] += u32::from(random_below(64) < 16);
        }
        let is_fair = |count| (880..1120).contains(count);
        assert!(hits.iter().all(is_fair), "{hits:?}");
    }
}
