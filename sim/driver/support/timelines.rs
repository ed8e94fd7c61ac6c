//! Queues of work, one for each stream, and the order in which that work runs.
//!
//! Work is *finished* once it has run, and *known* once the host has been told so. Rules are judged
//! by what is known, so that a race is caught even when its work happened to finish in time.

use std::collections::{BTreeSet, VecDeque};
use std::mem;

use super::clock::{Clock, Stamp};
use super::contents::Effect;
use crate::protocol::Work;

/// A real launch queue is bounded too.
const BACKLOG: usize = 1024;

struct Queued {
    tick: u64,
    waits: Clock,
    effect: Option<Box<Effect>>,
}

#[derive(Default)]
struct Timeline {
    /// All that the next work will be ordered behind, with all that this in turn is behind.
    clock: Clock,
    /// The waits since the last work.
    waits: Clock,
    queue: VecDeque<Queued>,
    last: u64,
    known: u64,
}

pub struct Timelines {
    timelines: Vec<Timeline>,
    closed: Vec<usize>,
    /// The ticks of work that may not run yet.
    held: BTreeSet<u64>,
    tick: u64,
    work: Work,
    random: u64,
}

impl Timelines {
    pub fn new(work: Work, seed: u64) -> Self {
        Self {
            timelines: Vec::new(),
            closed: Vec::new(),
            held: BTreeSet::new(),
            tick: 0,
            work,
            random: seed,
        }
    }

    /// Starts a timeline, in the place of a closed one whose work is all known if there is one.
    pub fn open(&mut self) -> usize {
        let over = |&index: &usize| self.timelines[index].known >= self.timelines[index].last;
        let Some(at) = self.closed.iter().position(over) else {
            self.timelines.push(Timeline::default());
            return self.timelines.len() - 1;
        };
        let index = self.closed.swap_remove(at);
        self.timelines[index].clock = Clock::default();
        self.timelines[index].waits = Clock::default();
        index
    }

    /// Ends a timeline. Its queued work still runs.
    pub fn close(&mut self, timeline: usize) {
        self.closed.push(timeline);
    }

    pub fn clock(&self, timeline: usize) -> &Clock {
        &self.timelines[timeline].clock
    }

    pub fn is_known(&self, stamp: Stamp) -> bool {
        stamp.tick <= self.timelines[stamp.timeline].known
    }

    /// Whether work queued now on `timeline` is certain to run after `stamp`.
    pub fn is_behind(&self, timeline: usize, stamp: Stamp) -> bool {
        self.is_known(stamp) || self.clock(timeline).covers(stamp)
    }

    /// Some of `work` that `timeline` is not ordered behind.
    pub fn unordered(&self, timeline: usize, work: &Clock) -> Option<Stamp> {
        let mut stamps = work.stamps().iter().copied();
        stamps.find(|&stamp| !self.is_behind(timeline, stamp))
    }

    pub fn is_finished(&self, work: &Clock) -> bool {
        work.stamps().iter().all(|&stamp| self.has_run(stamp))
    }

    fn has_run(&self, stamp: Stamp) -> bool {
        let next = self.timelines[stamp.timeline].queue.front();
        next.is_none_or(|next| next.tick > stamp.tick)
    }

    /// Orders later work on `timeline` behind `work`.
    pub fn wait(&mut self, timeline: usize, work: &Clock) {
        for &stamp in work.stamps() {
            if !self.is_behind(timeline, stamp) {
                self.timelines[timeline].clock.add(stamp);
                self.timelines[timeline].waits.add(stamp);
            }
        }
    }

    /// The stamp that the next work on `timeline` will get.
    pub fn next_stamp(&self, timeline: usize) -> Stamp {
        let tick = self.tick + 1;
        Stamp { timeline, tick }
    }

    pub fn submit(&mut self, timeline: usize, effect: Option<Effect>, held: bool) -> Stamp {
        let stamp = self.next_stamp(timeline);
        self.tick = stamp.tick;
        if held {
            self.held.insert(stamp.tick);
        }
        let own = &mut self.timelines[timeline];
        own.clock.add(stamp);
        own.last = stamp.tick;
        let backlog = own.queue.len();
        // Past the backlog, work that changes nothing finishes with the work before it.
        if backlog < BACKLOG || held || effect.is_some() || !own.waits.is_empty() {
            own.queue.push_back(Queued {
                tick: stamp.tick,
                waits: mem::take(&mut own.waits),
                effect: effect.map(Box::new),
            });
        }
        let mode = self.work;
        let budget = match mode {
            Work::Immediate => usize::MAX,
            Work::Late if backlog >= BACKLOG => BACKLOG / 2,
            Work::Late if self.below(32) == 0 => self.below(backlog + 1),
            _ => return stamp,
        };
        let work = mem::take(&mut self.timelines[timeline].clock);
        self.run(&work, budget);
        self.timelines[timeline].clock = work;
        stamp
    }

    /// Lets held work run.
    pub fn release(&mut self, tick: u64) {
        self.held.remove(&tick);
        if self.work == Work::Immediate {
            self.finish_all();
        }
    }

    /// Keeps queued work from changing memory, as a fault does.
    pub fn cancel_effects(&mut self) {
        let queued = self.timelines.iter_mut().flat_map(|own| &mut own.queue);
        queued.for_each(|queued| queued.effect = None);
    }

    /// Answers a query. Late work makes progress, but this query still says no.
    pub fn poll(&mut self, work: &Clock) -> bool {
        let finished = self.is_finished(work);
        if finished {
            self.learn(work);
        } else if self.work == Work::Late {
            let budget = 1 << self.below(10) >> 2;
            self.run(work, budget);
        }
        finished
    }

    /// Runs `work`, and says whether all of it has finished, which held work prevents.
    pub fn finish(&mut self, work: &Clock) -> bool {
        self.run(work, usize::MAX);
        self.is_finished(work)
    }

    pub fn finish_all(&mut self) {
        self.finish(&self.everything());
    }

    pub fn everything(&self) -> Clock {
        let mut all = Clock::default();
        for (timeline, &Timeline { last: tick, .. }) in self.timelines.iter().enumerate() {
            all.add(Stamp { timeline, tick });
        }
        all
    }

    /// Notes that the host has seen `work` finish.
    pub fn learn(&mut self, work: &Clock) {
        for stamp in work.stamps() {
            let known = &mut self.timelines[stamp.timeline].known;
            *known = stamp.tick.max(*known);
        }
    }

    /// Runs up to `budget` pieces of `work` in a random order that respects every wait.
    fn run(&mut self, work: &Clock, budget: usize) {
        let stamps = work.stamps();
        for _ in 0..budget {
            let (before, after) = stamps.split_at(self.below(stamps.len().max(1)));
            let Some(next) = after.iter().chain(before).find(|&&s| self.can_advance(s)) else {
                return;
            };
            let queued = self.timelines[next.timeline].queue.pop_front();
            if let Some(effect) = queued.and_then(|queued| queued.effect) {
                effect.apply();
            }
        }
    }

    fn can_advance(&self, goal: Stamp) -> bool {
        let next = self.timelines[goal.timeline].queue.front();
        next.is_some_and(|next| {
            next.tick <= goal.tick
                && !self.held.contains(&next.tick)
                && self.is_finished(&next.waits)
        })
    }

    /// A seeded number below `bound`, by SplitMix64.
    fn below(&mut self, bound: usize) -> usize {
        self.random = self.random.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.random ^ self.random >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        (((mixed >> 32) * bound as u64) >> 32) as usize
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn queues_and_timelines_stay_bounded() {
        for work in [Work::Immediate, Work::Late, Work::UntilWaited] {
            let mut timelines = Timelines::new(work, 1);
            for _ in 0..10 {
                let timeline = timelines.open();
                for _ in 0..10 * BACKLOG {
                    timelines.submit(timeline, None, false);
                }
                assert!(timelines.timelines[timeline].queue.len() <= BACKLOG);
                timelines.close(timeline);
                timelines.finish_all();
                timelines.learn(&timelines.everything());
            }
            assert_eq!(timelines.timelines.len(), 1);
        }
    }

    #[test]
    fn a_closed_timeline_with_unknown_work_is_not_used_again() {
        let mut timelines = Timelines::new(Work::Immediate, 1);
        let first = timelines.open();
        let stamp = timelines.submit(first, None, false);
        timelines.close(first);
        let second = timelines.open();
        assert!(!timelines.is_behind(second, stamp));
    }
}
