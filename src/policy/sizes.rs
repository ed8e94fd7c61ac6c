//! The smaller choices of size: what to release, to reserve and to wake on, and when to fence.

use std::ops::Range;

use super::growth::take_nearest;
use super::tuning::{
    FENCES_PER_ROOM, FIRST_PAGES_SHARE, MANY_LANES, MAX_UNFENCED, MAX_UNFENCED_ON_DEFAULT_STREAM,
    MAX_WAKE_PAGE, PAGES_PER_WAKE, RESERVATION_EXTRA, RESERVATION_TO_GROW_INTO,
};
use super::view::IdlePage;

/// Whether a page is released that is larger than what is left to release.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Rounding {
    Up,
    Down,
}

/// The indices of as few pages as make up `bytes`, if there are so many.
pub(crate) fn pages_to_release(idle: &[IdlePage], bytes: u64, rounding: Rounding) -> Vec<usize> {
    let mut by_size: Vec<_> = idle.iter().map(IdlePage::size).zip(0..).collect();
    by_size.sort_unstable();
    let (mut chosen, mut rest) = (Vec::new(), bytes);
    while rest > 0 && !by_size.is_empty() {
        let (size, index) = take_nearest(&mut by_size, rest);
        if rounding == Rounding::Down && size > rest {
            break;
        }
        chosen.push(index);
        rest = rest.saturating_sub(size);
    }
    chosen
}

/// How many lanes a card can have before a new one puts its small blocks on the others' pages.
pub(crate) fn lanes_with_small_pages(capacity: u64, granule: u64) -> usize {
    ((capacity / FIRST_PAGES_SHARE / granule) as usize).max(MANY_LANES)
}

/// How many addresses to ask for where they are rationed, for a block of `size`.
pub(crate) fn reservation(size: u64) -> u64 {
    size + size / RESERVATION_TO_GROW_INTO + RESERVATION_EXTRA
}

/// Pages that cover the granules which `blocks`, in address order, touch, and no others. Each comes
/// with the index of its first block.
pub(crate) fn pages_under(blocks: &[Range<u64>], granule: u64) -> Vec<(Range<u64>, usize)> {
    let total: u64 = blocks.iter().map(|block| block.end - block.start).sum();
    let largest = ((total / PAGES_PER_WAKE).min(MAX_WAKE_PAGE) / granule).max(1) * granule;
    let mut pages: Vec<(Range<u64>, usize)> = Vec::new();
    for (index, &Range { start, end }) in blocks.iter().enumerate() {
        let covered = pages.last().map_or(0, |(page, _)| page.end);
        let mut next = covered.max(start - start % granule);
        while next < end {
            let page = next..(next + largest).min(end.next_multiple_of(granule));
            next = page.end;
            pages.push((page, index));
        }
    }
    pages
}

/// The rows of granules that `blocks`, in address order, touch.
pub(crate) fn rows_under(
    blocks: impl Iterator<Item = Range<u64>>,
    granule: u64,
) -> Vec<Range<u64>> {
    let whole =
        |Range { start, end }: Range<u64>| start - start % granule..end.next_multiple_of(granule);
    let mut rows = Vec::from_iter(blocks.map(whole));
    rows.dedup_by(|next, row| {
        let touches = next.start <= row.end;
        row.end = if touches { next.end } else { row.end };
        touches
    });
    rows
}

/// How many bytes a stream may free before it is fenced, if its pool can still grow by `room`.
pub(crate) fn bytes_per_fence(room: u64, is_default_beside_others: bool, granule: u64) -> u64 {
    let most = match is_default_beside_others {
        true => MAX_UNFENCED_ON_DEFAULT_STREAM,
        false => MAX_UNFENCED,
    };
    (room / FENCES_PER_ROOM).min(most).max(granule)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rounding_decides_whether_the_last_page_is_released() {
        let idle = [8, 2, 4].map(|size| IdlePage::of_size(size, true));
        assert_eq!(pages_to_release(&idle, 7, Rounding::Up), [2, 1, 0]);
        assert_eq!(pages_to_release(&idle, 7, Rounding::Down), [2, 1]);
    }

    #[test]
    fn blocks_on_the_same_or_the_next_granule_are_in_one_row() {
        let rows = rows_under([12..15, 17..22, 35..38, 55..60].into_iter(), 10);
        assert_eq!(rows, [10..40, 50..60]);
    }

    #[test]
    fn a_granule_that_two_blocks_share_is_covered_once() {
        let pages = pages_under(&[12..15, 17..22, 45..50], 10);
        assert_eq!(pages, [(10..20, 0), (20..30, 1), (40..50, 2)]);
    }
}
