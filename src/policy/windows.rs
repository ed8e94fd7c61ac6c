//! Finds addresses at which a block would need few driver calls, or none.
//!
//! A *window* is a row of idle pages' mappings and of free edges, in which no page comes twice.
//!
//! ```text
//!   live | free bytes | home of A | alias of C | live       a window that may be long enough
//!   live | free bytes | home of B | unmapped ...            a window that can be lengthened
//! ```

use std::ops::Range;

use super::view::View;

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
    /// Where the rest must be mapped, if there is any.
    pub(super) end: u64,
    /// How many bytes the rest has.
    pub(super) lacking: u64,
}

/// The shortest window that holds the block. Failing that, the longest that can be lengthened, or
/// an empty one at a new place.
pub(super) fn choose_window(view: &View<'_>, need: Need) -> Option<Window> {
    let (Need { size, margin, .. }, holes) = (need, view.holes);
    let length = |window: &Range<u64>| window.end - window.start;
    let (mut whole, mut partial) = (None, None);
    for_each_window(view, |window| {
        if length(&window) >= size {
            if (whole.as_ref()).is_none_or(|best| length(&window) < length(best)) {
                whole = Some(window);
            }
        } else if length(&window) >= need.least
            && (partial.as_ref()).is_none_or(|best| length(&window) > length(best))
            && holes.after(window.end) >= size - length(&window) + margin
        {
            partial = Some(window);
        }
    });

    let Some(window) = whole.or(partial) else {
        return Some(Window {
            pages: Vec::new(),
            end: holes.find(size + margin)?,
            lacking: size,
        });
    };
    let used = window.start..window.end.min(window.start + size);
    let mappings = view.mappings.all.above(used.start);
    let pages = (mappings.take_while(|(range, _)| range.start < used.end))
        .filter_map(|(range, key)| Some((view.mappings.indices[*key]? as usize, range.start)));
    Some(Window {
        pages: pages.collect(),
        end: used.end,
        lacking: size - length(&used),
    })
}

/// Visits every window that cannot be made longer, after an empty one at address 0 that can serve
/// nothing. A miss spends most of its time here.
fn for_each_window(view: &View<'_>, mut visit: impl FnMut(Range<u64>)) {
    const NOT_IDLE: u64 = u64::MAX;
    // For each page, the end of its latest mapping so far.
    let ends = (view.mappings.indices.iter()).map(|index| index.map_or(NOT_IDLE, |_| 0));
    let (ends, mut window) = (&mut Vec::from_iter(ends)[..], 0..0);
    let mut append = |next: &Range<u64>, earliest_start: u64| {
        let is_adjacent = next.start == window.end;
        if !is_adjacent || earliest_start > window.start {
            visit(window.clone());
            window.start = if is_adjacent {
                earliest_start
            } else {
                next.start
            };
        }
        window.end = next.end;
    };
    let mut edges = view.free_edges;
    let all = view.mappings.all.within(0..u64::MAX);
    for batch in all.flat_map(|run| run.chunks(u64::BITS as usize)) {
        // A branch on each mapping could not be predicted, and would cost more than all the rest.
        let is_idle = batch
            .iter()
            .map(|(_, key)| u64::from(ends[*key] != NOT_IDLE));
        let mut idle = is_idle.rfold(0, |later, bit| later << 1 | bit);
        while idle != 0 {
            let (range, key) = &batch[idle.trailing_zeros() as usize];
            while let [edge, later @ ..] = edges
                && edge.start <= range.start
            {
                append(edge, 0);
                edges = later;
            }
            append(range, std::mem::replace(&mut ends[*key], range.end));
            idle &= idle - 1;
        }
    }
    edges.iter().for_each(|edge| append(edge, 0));
    visit(window);
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::policy::{Holes, Mappings};

    /// `spots` are mappings of three pages, and free edges.
    fn choose(spots: &[(Range<u64>, Option<usize>)], hole: Range<u64>, size: u64) -> Window {
        let pages = (spots.iter()).filter_map(|(range, page)| Some((range.clone(), (*page)?)));
        let edges = spots.iter().filter(|(_, page)| page.is_none());
        let view = View {
            idle: &[],
            mappings: Mappings::only(pages.collect(), 3),
            free_edges: &Vec::from_iter(edges.map(|(range, _)| range.clone())),
            holes: &Holes::new(Some(hole), 10),
            granule: 10,
        };
        let need = Need {
            size,
            ..Need::default()
        };
        choose_window(&view, need).unwrap()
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
