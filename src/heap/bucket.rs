//! Size-class arithmetic.
//!
//! A row covers one power of two and is cut into 32 columns, so the sizes in a bucket differ by
//! at most 1/32. Buckets only index free blocks: a request is never rounded to its bucket.

use super::{ALIGNMENT, MAX_BYTES, Zone};

const COLUMN_BITS: u32 = 5;
pub(super) const COLUMNS: usize = 1 << COLUMN_BITS;
pub(super) const ROWS_PER_ZONE: usize = 32;
pub(super) const ROWS: usize = 2 * ROWS_PER_ZONE;
pub(super) const BUCKETS: usize = ROWS * COLUMNS;

/// One free list. Within a zone, a later bucket holds only larger blocks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Bucket(u16);

impl Bucket {
    /// The bucket that holds free blocks of `size` bytes.
    #[inline]
    pub(super) fn of(zone: Zone, size: u64) -> Self {
        debug_assert!(size <= MAX_BYTES);
        let units = size / ALIGNMENT;
        let shift = (units | COLUMNS as u64).ilog2() - COLUMN_BITS;
        // The leading bit of `units` carries into the row number.
        let in_zone = (u64::from(shift) << COLUMN_BITS) + (units >> shift);
        Self((zone as usize * ROWS_PER_ZONE * COLUMNS) as u16 + in_zone as u16)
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
            let step = Bucket::of(Zone::Small, size).0 - Bucket::of(Zone::Small, smallest).0;
            match step {
                0 => assert!(size - smallest <= smallest / 32),
                1 => smallest = size,
                _ => panic!("{size} bytes skip a bucket"),
            }
        }
    }

    #[test]
    fn the_largest_block_stays_in_its_zone() {
        assert!(Bucket::of(Zone::Small, MAX_BYTES) < Bucket::of(Zone::Large, 0));
        assert!(usize::from(Bucket::of(Zone::Large, MAX_BYTES).0) < BUCKETS);
    }
}
