//! A lane's freed blocks that wait for other streams.

use std::ops::Range;
use std::slice;

use super::LaneState;
use crate::heap::{Block, Held};
use crate::order::Work;
use crate::policy::tuning::MAX_SURPLUS;

/// A block that was freed, but that other streams may still be using.
pub(super) struct Waiting {
    block: Held,
    /// The work of the streams that freed it.
    users: Vec<Work>,
    /// That of streams which the driver would not wait for, such as the one that allocated it.
    /// tallow does, because candle frees on the stream of whichever thread drops a tensor, and
    /// orders nothing. But no stream is made to wait for it, and it is given up once it is stuck.
    possible_users: Vec<Work>,
}

impl Waiting {
    fn work(&self) -> impl Iterator<Item = &Work> {
        self.users.iter().chain(&self.possible_users)
    }
}

impl LaneState {
    /// Keeps `block` out of use until the work of all its users is over.
    pub(in crate::lanes) fn make_free_after(
        &mut self,
        block: Held,
        users: &[Work],
        possible: &[Work],
    ) {
        if users.is_empty() && possible.is_empty() {
            return self.heap.release(block, 0);
        }
        self.waiting.push(Waiting {
            block,
            users: users.to_vec(),
            possible_users: possible.to_vec(),
        });
    }

    pub(crate) fn waiting_blocks(&self) -> impl Iterator<Item = Block> {
        (self.waiting.iter()).map(|waiting| self.heap.block(&waiting.block))
    }

    /// All the work that they wait for, that of the lane's own stream included.
    pub(crate) fn awaited(&self) -> Vec<Work> {
        Work::merge(self.waiting.iter().flat_map(Waiting::work))
    }

    /// The part of their users' work that the lane's stream follows.
    pub(in crate::lanes) fn awaited_and_followed(&self) -> Vec<Work> {
        let users = self.waiting.iter().flat_map(|waiting| &waiting.users);
        let is_followed = |work: &&Work| work.epoch() <= self.stream.followed_on(work.stream());
        Work::merge(users.filter(is_followed))
    }

    /// What the oldest waiting block of `bytes` waits for; else what the oldest few together do.
    pub(in crate::lanes) fn awaited_for(&self, bytes: u64) -> Vec<Work> {
        let size = |waiting: &Waiting| self.heap.block(&waiting.block).size;
        let is_behind = |work: &Work| work.is_finished() || work.is_on(&self.stream);
        let can_be_awaited = |waiting: &&Waiting| {
            (waiting.users.iter()).all(|work| is_behind(work) || work.stream().is_real())
                && waiting.possible_users.iter().all(is_behind)
        };
        let candidates = || self.waiting.iter().filter(can_be_awaited);
        let whole = candidates().find(|waiting| size(waiting) >= bytes);
        let mut found = 0;
        let enough = whole.into_iter().chain(candidates()).take_while(|waiting| {
            let is_needed = found < bytes;
            found += size(waiting);
            is_needed
        });
        Work::merge(enough.flat_map(|waiting| &waiting.users))
    }

    /// Frees those that wait for nothing, unless for the lane's own stream which has freed them.
    pub(in crate::lanes) fn reclaim_finished(&mut self) {
        for waiting in self.take_ready(&[]) {
            self.end_wait(waiting);
        }
    }

    /// Frees those whose work is the lane's own, or is among `ordered`, which the lane's stream has
    /// been made to wait for. Says whether there were any.
    ///
    /// From then on other streams can have them only behind all the work of this one, which may be
    /// stuck. So of a block that is much larger than the `bytes` wanted, the rest goes on waiting.
    pub(in crate::lanes) fn reclaim_ordered(&mut self, mut ordered: Vec<Work>, bytes: u64) -> bool {
        ordered.push(Work::new(&self.stream, u64::MAX));
        let ready = self.take_ready(&ordered);
        let (has_any, part) = (!ready.is_empty(), bytes.max(MAX_SURPLUS));
        let size = |waiting: &Waiting| self.heap.block(&waiting.block).size;
        let is_too_large = |waiting: &Waiting| size(waiting) > part + MAX_SURPLUS;
        let (mut too_large, others): (Vec<_>, Vec<_>) = ready.into_iter().partition(is_too_large);
        if others.iter().all(|waiting| size(waiting) < bytes) && !too_large.is_empty() {
            let mut oldest = too_large.remove(0);
            let end = self.heap.block(&oldest.block).address + part;
            let block;
            (block, oldest.block) = self.heap.split(oldest.block, end);
            self.end_wait(Waiting {
                block,
                users: oldest.users.clone(),
                possible_users: oldest.possible_users.clone(),
            });
            too_large.insert(0, oldest);
        }
        others.into_iter().for_each(|one| self.end_wait(one));
        self.waiting.splice(..0, too_large);
        has_any
    }

    fn take_ready(&mut self, ordered: &[Work]) -> Vec<Waiting> {
        let is_over = |work: &Work| work.is_finished() || ordered.iter().any(|o| o.covers(work));
        let is_ready = |one: &mut Waiting| {
            let mut others = one.users.iter().filter(|work| !work.is_on(&self.stream));
            others.all(is_over) && one.possible_users.iter().all(is_over)
        };
        self.waiting.extract_if(.., is_ready).collect()
    }

    /// The lane's stream must be behind all that the block waits for.
    fn end_wait(&mut self, waiting: Waiting) {
        let epoch = |work: &Work| match work.is_finished() || work.is_on(&self.stream) {
            true => self.epoch_of(work),
            false => self.stream.epoch(),
        };
        let latest = |all: &[Work]| all.iter().map(epoch).max().unwrap_or(0);
        let (sure, possible) = (latest(&waiting.users), latest(&waiting.possible_users));
        if possible > sure {
            self.possible_use = self.possible_use.max(possible);
        }
        let epoch = sure.max(possible);
        self.latest_free = self.latest_free.max(epoch);
        self.heap.release_cautiously(waiting.block, epoch, sure);
    }

    /// Also of the blocks that the lane's stream has taken back, and may never have used.
    pub(in crate::lanes) fn possible_users(&self) -> Vec<Work> {
        let own = Some(Work::new(&self.stream, self.possible_use)).filter(|own| !own.is_finished());
        let others = self.waiting.iter().flat_map(|one| &one.possible_users);
        Work::merge(others.chain(&own))
    }

    /// Has the blocks wait only for the streams that freed them, as the driver's would, and no
    /// longer for the possible users among `stuck`.
    pub(crate) fn give_up_on(&mut self, stuck: &[Work]) {
        for waiting in &mut self.waiting {
            (waiting.possible_users).retain(|work| !stuck.iter().any(|one| one.covers(work)));
        }
        if let Some(own) = stuck.iter().find(|work| work.is_on(&self.stream)) {
            self.heap.give_up_on(own.epoch());
            if self.possible_use <= own.epoch() {
                self.possible_use = 0;
            }
        }
        self.reclaim_finished();
    }

    /// Takes out of the lane the pages that wait for one other stream, and for nothing else.
    /// `pages_within` gives the span of the whole pages in a block.
    pub(in crate::lanes) fn take_waiting_pages(
        &mut self,
        pages_within: impl Fn(Range<u64>) -> Option<Range<u64>>,
    ) -> Vec<(Range<u64>, Work)> {
        let mut taken = Vec::new();
        for waiting in std::mem::take(&mut self.waiting) {
            let block = self.heap.block(&waiting.block).range();
            let (pages, user) = match (pages_within(block.clone()), &waiting.users[..]) {
                (Some(pages), [user])
                    if user.stream().is_real()
                        && !user.is_on(&self.stream)
                        && waiting.possible_users.iter().all(Work::is_finished) =>
                {
                    (pages, user.clone())
                }
                _ => {
                    self.waiting.push(waiting);
                    continue;
                }
            };
            let mut middle = waiting.block;
            if block.start < pages.start {
                let (lower, rest) = self.heap.split(middle, pages.start);
                self.make_free_after(lower, slice::from_ref(&user), &[]);
                middle = rest;
            }
            if pages.end < block.end {
                let (rest, upper) = self.heap.split(middle, pages.end);
                self.make_free_after(upper, slice::from_ref(&user), &[]);
                middle = rest;
            }
            self.heap.release(middle, 0);
            self.withdraw(slice::from_ref(&pages));
            taken.push((pages, user));
        }
        taken
    }
}
