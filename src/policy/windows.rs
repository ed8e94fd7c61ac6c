//! Finds addresses at which a block would need few driver calls, or none.
//!
//! A *window* is a row of adjacent [spots](Spot) in which no page comes twice.
//!
//! ```text
//!   live | free bytes | home of A | alias of C | live       a window that may be long enough
//!   live | free bytes | home of B | unmapped ...            a window that can be lengthened
//! ```

use super::holes::Holes;
use super::view::Spot;

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Need {
    pub(super) size: u64,
    /// A shorter window is not worth lengthening.
    pub(super) least: u64,
    /// How far the last page may reach past the block.
    pub(super) margin: u64,
}

/// The start of a block, as far as it is mapped already.
#[derive(Debug, Default, PartialEq, Eq)]
pub(super) struct Window {
    /// The idle pages that it uses, each with its address there.
    pub(super) pages: Vec<(usize, u64)>,
    /// Where the rest must be mapped.
    pub(super) end: u64,
    /// How many bytes the rest has.
    pub(super) lacking: u64,
}

/// The shortest window that holds the block. Failing that, the longest that can be lengthened, or
/// an empty one at a new place.
pub(super) fn choose_window(
    spots: &[Spot],
    page_count: usize,
    holes: &Holes,
    Need {
        size,
        least,
        margin,
    }: Need,
) -> Option<Window> {
    let length = |window: &[Spot]| window[window.len() - 1].range.end - window[0].range.start;
    let (mut whole, mut partial): (Option<&[Spot]>, Option<&[Spot]>) = (None, None);
    for window in longest_windows(spots, page_count) {
        let end = window[window.len() - 1].range.end;
        if length(window) >= size {
            if whole.is_none_or(|best| length(window) < length(best)) {
                whole = Some(window);
            }
        } else if length(window) >= least
            && partial.is_none_or(|best| length(window) > length(best))
            && holes.after(end) >= size - length(window) + margin
        {
            partial = Some(window);
        }
    }

    let Some(window) = whole.or(partial) else {
        return Some(Window {
            pages: Vec::new(),
            end: holes.find(size + margin)?,
            lacking: size,
        });
    };
    let block_end = window[0].range.start + size;
    let used = &window[..window.partition_point(|spot| spot.range.start < block_end)];
    let end = used[used.len() - 1].range.end;
    Some(Window {
        pages: used
            .iter()
            .filter_map(|spot| Some((spot.page? as usize, spot.range.start)))
            .collect(),
        end,
        lacking: block_end.saturating_sub(end),
    })
}

/// Every window that no further spot can be added to.
fn longest_windows(spots: &[Spot], page_count: usize) -> impl Iterator<Item = &[Spot]> {
    // For each page, one more than the index of its latest spot.
    let mut seen = vec![0; page_count];
    let mut first = 0;
    (0..spots.len()).filter_map(move |last| {
        if let Some(page) = spots[last].page {
            seen[page as usize] = last + 1;
        }
        let next_first = match spots.get(last + 1) {
            Some(next) if next.range.start == spots[last].range.end => next
                .page
                .map_or(first, |page| seen[page as usize].max(first)),
            _ => last + 1,
        };
        let window = &spots[std::mem::replace(&mut first, next_first)..=last];
        // Not if the next window contains it.
        (window.len() > last + 1 - next_first).then_some(window)
    })
}

#[cfg(test)]
mod tests {
    use std::ops::Range;

    use super::*;

    fn choose(spots: &[(Range<u64>, Option<u32>)], hole: Range<u64>, size: u64) -> Window {
        let spots: Vec<_> = spots
            .iter()
            .cloned()
            .map(|(range, page)| Spot { range, page })
            .collect();
        choose_window(
            &spots,
            3,
            &Holes::new(Some(hole), 10),
            Need {
                size,
                ..Need::default()
            },
        )
        .unwrap()
    }

    #[test]
    fn a_page_is_never_used_at_two_addresses() {
        let spots = [
            (0..10, Some(0)),
            (10..20, Some(1)),
            (20..30, Some(0)),
            (30..40, Some(2)),
        ];
        assert_eq!(
            choose(&spots, 40..90, 30).pages,
            [(1, 10), (0, 20), (2, 30)]
        );
        assert_eq!(choose(&spots, 40..90, 35).lacking, 5);
    }

    #[test]
    fn the_tightest_window_wins_and_only_its_start_is_used() {
        let spots = [
            (0..50, Some(0)),
            (67..70, None),
            (70..80, Some(1)),
            (80..90, Some(2)),
        ];
        let window = choose(&spots, 200..300, 12);
        assert_eq!((window.pages, window.lacking), (vec![(1, 70)], 0));
    }

    #[test]
    fn only_a_window_before_a_large_enough_hole_is_lengthened() {
        let spots = [(0..30, Some(0)), (96..100, None)];
        let window = choose(&spots, 100..200, 40);
        assert_eq!(
            (window.pages, window.end, window.lacking),
            (vec![], 100, 36)
        );
        let window = choose(&spots, 110..200, 40);
        assert_eq!((window.end, window.lacking), (110, 40));
    }
}
