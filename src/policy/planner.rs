//! Turns a goal into a plan: which idle pages to use and where, and which new ones to create.

use std::cmp::Reverse;

use super::growth::{self, Budget, Filling};
use super::sizes::{Rounding, pages_to_release};
use super::tuning::{
    MOSTLY_MOVED_SHARE, OWN_PLACE_BYTES, SAMPLED_BYTES_FACTOR, WORTH_CONTINUING_SHARE,
};
use super::view::{IdlePage, View};
use super::windows::{self, Need};
use crate::heap::{Request, Zone};

/// What a lane needs pages for.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Goal {
    /// A block of this size, anywhere.
    Block(u64),
    /// The same on one page, for a card that cannot map.
    WholePage(u64),
    /// The same on a new page that has unmapped addresses on both sides.
    GuardedPage(u64),
    /// At least `bytes` at `start`, where a block ends.
    AtLeast { start: u64, bytes: u64 },
    /// Exactly `bytes`, which are whole granules, at the unmapped address `start`.
    Exactly { start: u64, bytes: u64 },
}

/// Pages in a row: those that stay where they are mapped, then moved ones, then new ones.
#[derive(Debug, Default, PartialEq, Eq)]
pub(crate) struct PagePlan {
    /// Indices of idle pages, each with the address of the home or alias that is used.
    pub(crate) in_place: Vec<(usize, u64)>,
    /// Where the moved and the new pages begin.
    pub(crate) start: u64,
    /// Indices of idle pages.
    pub(crate) moved: Vec<usize>,
    /// Sizes of new pages.
    pub(crate) created: Vec<u64>,
    /// Indices of idle pages that go back to the driver to pay for new ones.
    pub(crate) traded: Vec<usize>,
}

impl PagePlan {
    fn new(in_place: Vec<(usize, u64)>, start: u64, filling: Filling) -> Self {
        Self {
            in_place,
            start,
            moved: filling.moved,
            created: filling.created,
            traded: filling.traded,
        }
    }

    /// Uses these pages at their homes, which must lie in a row.
    pub(crate) fn at_homes(pages: &[IdlePage]) -> Self {
        let homes = pages.iter().map(|page| page.home.start);
        Self::new(homes.enumerate().collect(), 0, Filling::default())
    }

    pub(crate) fn stays_near_peak(&self, budget: Budget) -> bool {
        self.created.iter().sum::<u64>() <= budget.near_peak()
    }

    fn one_new_page(start: u64, size: u64, budget: Budget) -> Option<Self> {
        (size <= budget.room()).then(|| Self {
            start,
            created: vec![size],
            ..Self::default()
        })
    }
}

/// Which idle pages a plan is offered.
#[derive(Clone, Copy)]
pub(crate) struct Offer {
    only_zone: Option<Zone>,
    largest: u64,
    /// A lane with many free blocks need not be searched for more bytes than this.
    enough: u64,
}

impl Offer {
    pub(crate) const ALL: Self = Self {
        only_zone: None,
        largest: u64::MAX,
        enough: u64::MAX,
    };

    /// For `request`. A card that `may_use_headroom` is less choosy.
    pub(crate) fn new(
        request: Request,
        granule: u64,
        budget: Option<Budget>,
        may_use_headroom: bool,
    ) -> Self {
        // A small block would pin a large page for a long time.
        let needs_small_page = request.zone() == Zone::Small && !may_use_headroom;
        // Zones that took each other's pages in turn would keep a loop from settling.
        let pages = request.size().next_multiple_of(granule);
        let must_cross_zones = budget.is_some_and(|budget| budget.slack() < pages);
        Self {
            only_zone: (!must_cross_zones).then_some(request.zone()),
            largest: if needs_small_page { granule } else { u64::MAX },
            enough: match may_use_headroom {
                true => u64::MAX,
                false => budget.map_or(0, |_| SAMPLED_BYTES_FACTOR * pages),
            },
        }
    }

    pub(crate) fn enough(self) -> u64 {
        self.enough
    }

    pub(crate) fn has_zone(self, zone: Zone) -> bool {
        self.only_zone.is_none_or(|only| only == zone)
    }

    pub(crate) fn has_size(self, size: u64) -> bool {
        size <= self.largest
    }
}

/// Without a budget, only a plan that needs no driver call will do.
pub(crate) fn plan(view: &View<'_>, goal: Goal, budget: Option<Budget>) -> Option<PagePlan> {
    let View { idle, granule, .. } = *view;
    match goal {
        Goal::Block(size) => block(view, size, budget),
        Goal::WholePage(size) => {
            let fitting = (0..idle.len()).filter(|&index| idle[index].size() >= size);
            match fitting.min_by_key(|&index| idle[index].size()) {
                Some(index) => {
                    let in_place = vec![(index, idle[index].home.start)];
                    Some(PagePlan::new(in_place, 0, Filling::default()))
                }
                None => {
                    let (size, budget) = (size.next_multiple_of(granule), budget?);
                    let traded = pages_to_release(idle, budget.bytes_to_trade(size), Rounding::Up);
                    let plan = PagePlan::one_new_page(0, size, budget)?;
                    Some(PagePlan { traded, ..plan })
                }
            }
        }
        Goal::GuardedPage(size) => {
            let size = size.next_multiple_of(granule);
            let guard = view.holes.find(granule + size + granule)?;
            PagePlan::one_new_page(guard + granule, size, budget?)
        }
        Goal::AtLeast { start, bytes } => {
            (view.holes.after(start) >= bytes + overshoot(view)).then_some(())?;
            let filling = growth::fill(bytes, idle, 0..idle.len(), budget?)?;
            Some(PagePlan::new(Vec::new(), start, filling))
        }
        Goal::Exactly { start, bytes } => {
            let mut moved: Vec<_> = (0..idle.len()).collect();
            moved.sort_by_key(|&index| Reverse(idle[index].size()));
            let mut rest = bytes;
            moved.retain(|&index| {
                let left = rest.checked_sub(idle[index].size());
                left.map(|left| rest = left).is_some()
            });
            let new = growth::fill(rest, &[], 0..0, budget?)?;
            Some(PagePlan::new(Vec::new(), start, Filling { moved, ..new }))
        }
    }
}

fn block(view: &View<'_>, size: u64, budget: Option<Budget>) -> Option<PagePlan> {
    let idle = view.idle;
    // A block that is made of moved pages is likely to come back a little larger, as a KV cache
    // does. At addresses of its own it can then be lengthened instead of being moved again.
    let will_move = budget.is_some_and(|budget| size > budget.slack().max(OWN_PLACE_BYTES))
        && idle.iter().map(IdlePage::size).sum::<u64>() >= size / MOSTLY_MOVED_SHARE;
    let least = match budget {
        None => size,
        Some(_) if will_move => size / WORTH_CONTINUING_SHARE,
        Some(_) => 0,
    };
    let choose = |margin| {
        let need = Need {
            size,
            least,
            margin,
        };
        windows::choose_window(view, need)
    };
    let margin = budget.map_or(0, |_| overshoot(view));
    let window = choose(margin).or_else(|| choose(0).filter(|_| idle.is_empty()))?;
    if window.lacking == 0 {
        return Some(PagePlan::new(window.pages, window.end, Filling::default()));
    }
    let budget = budget?;
    let mut is_spare = vec![true; idle.len()];
    for &(index, _) in &window.pages {
        is_spare[index] = false;
    }
    let spare = (0..idle.len()).filter(|&index| is_spare[index]);
    let filling = growth::fill(window.lacking, idle, spare, budget)?;
    Some(PagePlan::new(window.pages, window.end, filling))
}

/// How far a block's last page may reach past its end: by nearly the page's whole size.
fn overshoot(view: &View<'_>) -> u64 {
    let sizes = view.idle.iter().map(IdlePage::size);
    sizes.fold(view.granule, u64::max)
}

#[cfg(test)]
mod tests {
    use std::ops::Range;

    use super::*;
    use crate::Size;
    use crate::policy::{Holes, Mappings, Situation};

    const MIB: u64 = 1 << 20;

    /// Plans on a card whose first 100 MiB of addresses are mapped, with idle pages at `homes`.
    fn plan_with(homes: &[Range<u64>], goal: Goal, room: Option<u64>) -> Option<PagePlan> {
        let idle = homes.iter().enumerate().map(|(number, home)| IdlePage {
            home: home.start * MIB..home.end * MIB,
            number,
            ..IdlePage::of_size(0, true)
        });
        let idle: Vec<_> = idle.collect();
        let mappings = idle.iter().map(|page| page.home.clone()).zip(0..);
        let view = View {
            idle: &idle,
            mappings: Mappings::only(mappings.collect(), idle.len()),
            free_edges: &[],
            holes: &Holes::new(Some(100 * MIB..1000 * MIB), 2 * MIB),
            granule: 2 * MIB,
        };
        let budget = room.map(|room| {
            let pool = Situation {
                high_water: 50 * MIB,
                reserved: 100 * MIB,
                room: room * MIB,
                ..Situation::default()
            };
            Budget::new(Size::bytes(0), view.granule, pool)
        });
        plan(&view, goal, budget)
    }

    #[test]
    fn pages_in_a_row_serve_without_a_budget_and_scattered_ones_are_moved() {
        let goal = Goal::Block(20 * MIB);
        let in_a_row = plan_with(&[10..20, 20..30], goal, None).unwrap();
        assert_eq!(in_a_row.in_place, [(0, 10 * MIB), (1, 20 * MIB)]);
        assert_eq!(plan_with(&[10..20, 30..40], goal, None), None);
        let scattered = plan_with(&[10..20, 30..40], goal, Some(0)).unwrap();
        assert_eq!((scattered.moved.len(), scattered.created), (2, vec![]));
    }

    #[test]
    fn an_exact_range_takes_only_the_pages_that_fit() {
        let (start, bytes) = (100 * MIB, 12 * MIB);
        let homes = [0..20, 20..30];
        let plan = plan_with(&homes, Goal::Exactly { start, bytes }, Some(2)).unwrap();
        assert_eq!((plan.moved, plan.created), (vec![1], vec![2 * MIB]));
        let plan = plan_with(&homes, Goal::AtLeast { start, bytes }, Some(0)).unwrap();
        assert_eq!((plan.moved, plan.created), (vec![1, 0], vec![]));
    }

    #[test]
    fn a_guarded_page_is_new_and_begins_after_a_hole() {
        let homes = [0..20, 20..30];
        let plan = plan_with(&homes, Goal::GuardedPage(MIB), Some(2)).unwrap();
        assert_eq!((plan.start, plan.created), (102 * MIB, vec![2 * MIB]));
        assert_eq!(plan_with(&homes, Goal::GuardedPage(3 * MIB), Some(2)), None);
    }
}
