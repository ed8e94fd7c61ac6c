//! Lays a block out over idle and new pages: a window, and a filling for what that lacks.

use super::growth::{self, Budget, Filling};
use super::pages::PageTable;
use super::placement::{self, Need, Window};
use super::survey::IdlePage;

/// A smaller block would waste too much of its last page in a place of its own.
const OWN_PLACE: u64 = 8 << 20;

/// Without a budget, only a window that needs no driver call will do.
pub(super) fn lay_out(
    table: &PageTable,
    spots: &[placement::Spot],
    idle: &[IdlePage],
    size: u64,
    budget: Option<Budget>,
) -> Option<(Window, Filling)> {
    // The last page may reach past the block's end by nearly its whole size.
    let largest = idle.iter().map(IdlePage::size).max().unwrap_or(0);
    let margin = budget.map_or(0, |budget| largest.max(budget.granule));
    // A block that is made of moved pages is likely to come back a little larger, as a KV cache
    // does. At a place of its own it can then be lengthened instead of being moved again.
    let will_move = budget.is_some_and(|budget| size > budget.slack.max(OWN_PLACE))
        && idle.iter().map(IdlePage::size).sum::<u64>() >= size / 2;
    let least = if will_move { size / 5 } else { 0 };
    let choose = |margin| {
        placement::choose_window(
            spots,
            idle.len(),
            &table.holes,
            Need {
                size,
                least,
                margin,
            },
        )
    };
    let window = choose(margin).or_else(|| choose(0).filter(|_| idle.is_empty()))?;
    if window.lacking == 0 {
        return Some((window, Filling::default()));
    }
    let budget = budget?;
    let mut is_spare = vec![true; idle.len()];
    for &(index, _) in &window.pages {
        is_spare[index] = false;
    }
    let spare = (0..idle.len()).filter(|&index| is_spare[index]);
    let filling = growth::fill(window.lacking, idle, spare, budget)?;
    Some((window, filling))
}

/// Where pages cannot be mapped, a block needs one page that holds all of it.
pub(super) fn lay_out_unmapped(
    idle: &[IdlePage],
    size: u64,
    budget: Option<Budget>,
) -> Option<(Window, Filling)> {
    let fitting = idle
        .iter()
        .enumerate()
        .filter(|(_, page)| page.size() >= size);
    if let Some((index, page)) = fitting.min_by_key(|(_, page)| page.size()) {
        let pages = vec![(index, page.home.start)];
        return Some((
            Window {
                pages,
                ..Window::default()
            },
            Filling::default(),
        ));
    }
    let budget = budget?;
    let size = size.next_multiple_of(budget.granule);
    let created = vec![size];
    (size <= budget.room).then(|| {
        (
            Window::default(),
            Filling {
                created,
                ..Filling::default()
            },
        )
    })
}
