//! Size-class arithmetic.
//!
//! A row covers one power of two and is cut into 32 columns, so the sizes in a bucket differ by
//! at most 1/32. Buckets only index free blocks: a request is never rounded to its bucket.

use super::{ALIGNMENT, Arena, MAX_BYTES};

const COLUMN_BITS: u32 = 5;
pub(super) const COLUMNS: usize = 1 << COLUMN_BITS;
pub(super) const ROWS_PER_ARENA: usize = 32;
pub(super) const ROWS: usize = 2 * ROWS_PER_ARENA;
pub(super) const BUCKETS: usize = ROWS * COLUMNS;

/// One free list. Within an arena, a later bucket holds only larger blocks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Bucket(u16);

impl Bucket {
    /// The bucket that holds free blocks of `size` bytes.
    #[inline]
    pub(super) fn of(arena: Arena, size: u64) -> Self {
        debug_assert!(size <= MAX_BYTES);
        let units = size / ALIGNMENT;
        let shift = (units | COLUMNS as u64).ilog2() - COLUMN_BITS;
        // The leading bit of `units` carries into the row number.
        let in_arena = (u64::from(shift) << COLUMN_BITS) + (units >> shift);
        Self((arena as usize * ROWS_PER_ARENA * COLUMNS) as u16 + in_arena as u16)
    }

    #[inline]
    pub(super) fn at(row: usize, column: usize) -> Self {
        Self((row * COLUMNS + column) as u16)
    }

    /// The remainder changes nothing, but lets the compiler drop bounds checks.
    #[inline]
    pub(super) fn index(self) -> usize {
        usize::from(self.0) % BUCKETS
    }

    #[inline]
    pub(super) fn row(self) -> usize {
        self.index() / COLUMNS
    }

    #[inline]
    pub(super) fn column(self) -> usize {
        self.index() % COLUMNS
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn buckets_rise_one_at_a_time_and_stay_narrow() {
        let mut smallest = ALIGNMENT;
        for size in (2..1 << 16).map(|units| units * ALIGNMENT) {
            let step = Bucket::of(Arena::Small, size).0 - Bucket::of(Arena::Small, smallest).0;
            match step {
                0 => assert!(size - smallest <= smallest / 32),
                1 => smallest = size,
                _ => panic!("{size} bytes skip a bucket"),
            }
        }
    }

    #[test]
    fn the_largest_block_stays_in_its_arena() {
        assert!(Bucket::of(Arena::Small, MAX_BYTES) < Bucket::of(Arena::Large, 0));
        assert!(usize::from(Bucket::of(Arena::Large, MAX_BYTES).0) < BUCKETS);
    }
}
