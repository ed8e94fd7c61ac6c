//! The work of one stream up to an epoch.

use std::sync::Arc;
use std::time::Duration;

use super::timeline::Timeline;
use crate::backend::{Outcome, Status};
use crate::sync::assert_no_lock_is_held;

#[derive(Clone)]
pub(crate) struct Work {
    stream: Arc<Timeline>,
    epoch: u64,
}

impl Work {
    pub(crate) fn new(stream: &Arc<Timeline>, epoch: u64) -> Self {
        let stream = Arc::clone(stream);
        Self { stream, epoch }
    }

    /// All that is queued on `stream`, and whatever joins it before the next fence.
    pub(crate) fn queued_on(stream: &Arc<Timeline>) -> Self {
        Self::new(stream, stream.epoch())
    }

    /// All that is queued on `stream`, and no more: its epoch ends here, with no fence.
    pub(crate) fn end_epoch(stream: &Arc<Timeline>) -> Self {
        Self::new(stream, stream.next_epoch())
    }

    /// As much of the unfinished work of `stream` as a fence covers.
    pub(crate) fn fenced_on(stream: &Arc<Timeline>) -> Option<Self> {
        Some(Self::new(stream, stream.firmly_fenced()?))
    }

    /// As much of the work of `stream` as can be waited for without holding up any other.
    fn observable_on(stream: &Arc<Timeline>) -> Self {
        match stream.can_be_fenced() && !stream.is_closed() {
            true => Self::queued_on(stream),
            false => Self::new(stream, stream.fenced()),
        }
    }

    /// The latest of `all` on each stream, which covers the rest.
    pub(crate) fn merge<'a>(all: impl IntoIterator<Item = &'a Self>) -> Vec<Self> {
        let mut merged: Vec<Self> = Vec::new();
        for work in all {
            match merged.iter_mut().find(|known| known.is_on(&work.stream)) {
                Some(known) => known.epoch = known.epoch.max(work.epoch),
                None => merged.push(work.clone()),
            }
        }
        merged
    }

    /// Of the streams of `all` that this thread drives, the work up to the oldest pending fence.
    pub(crate) fn next_to_finish(all: &[Self]) -> Option<Self> {
        let pending = all.iter().filter(|work| !work.is_finished());
        let next = pending.filter_map(|work| Some((work.stream.next_to_finish()?, work)));
        let ((_, epoch), work) = next.min_by_key(|&(next, _)| next)?;
        Some(Self::new(&work.stream, epoch))
    }

    pub(crate) fn stream(&self) -> &Arc<Timeline> {
        &self.stream
    }

    pub(crate) fn epoch(&self) -> u64 {
        self.epoch
    }

    pub(crate) fn is_on(&self, stream: &Arc<Timeline>) -> bool {
        Arc::ptr_eq(&self.stream, stream)
    }

    /// Whether `other` is a part of it.
    pub(crate) fn covers(&self, other: &Self) -> bool {
        self.is_on(&other.stream) && self.epoch >= other.epoch
    }

    /// Goes by what is known, without asking the driver.
    pub(crate) fn is_finished(&self) -> bool {
        self.epoch <= self.stream.finished()
    }

    /// Asks the driver whether it has finished. If no fence covers it, that records a late one.
    pub(crate) fn poll(&self) -> bool {
        self.epoch <= self.stream.poll(self.epoch)
    }

    /// To be called once the host has waited for it by other means.
    pub(crate) fn note_finished(&self) {
        self.stream.note_finished(self.epoch);
    }

    /// To be called once the program has made `follower` wait for it. It must be fenced.
    pub(crate) fn note_follower(&self, follower: &Timeline) {
        follower.follow(&self.stream, self.epoch);
    }

    /// Whether polling can tell when it has finished.
    pub(crate) fn is_fenced(&self) -> bool {
        self.epoch <= self.stream.fenced()
    }

    /// Orders the later work of `waiter`, which is the caller's stream, behind it. If no fence
    /// covers it, that records a late one, so callers that want memory see to a prompt one first.
    pub(crate) fn wait_on_device(&self, waiter: &Arc<Timeline>) -> Outcome {
        if self.is_on(waiter) {
            return Ok(());
        }
        let pending = self.stream.pending_fence(self.epoch)?;
        pending.map_or(Ok(()), |(fence, _)| waiter.wait_for(&*fence))
    }

    /// Blocks until it has finished.
    pub(crate) fn wait_on_host(&self) -> Outcome {
        assert_no_lock_is_held();
        if let Some((fence, epoch)) = self.stream.pending_fence(self.epoch)? {
            fence.wait()?;
            self.stream.note_finished(epoch);
        }
        Ok(())
    }

    /// Keeps it from being [next](Self::next_to_finish) again.
    pub(crate) fn note_stuck(&self) {
        self.stream.note_stuck(self.epoch);
    }

    /// Like [`Self::wait_on_host`], but gives [`Status::NOT_READY`] once the stream has passed no
    /// fence for `limit`.
    pub(crate) fn wait_while_progressing(&self, limit: Duration) -> Outcome {
        assert_no_lock_is_held();
        if !self.is_finished() && !self.is_fenced() {
            // If one of them is stuck, the fence would not pass, and would hold up all the others.
            for stream in self.stream.tied_by_a_fence() {
                let work = Self::observable_on(&stream);
                if !work.poll() && work.is_fenced() {
                    work.wait_while_progressing(limit)?;
                }
            }
        }
        while let Some((fence, epoch)) = self.stream.pending_fence(self.epoch)? {
            let before = self.stream.poll(self.epoch);
            match fence.wait_within(limit) {
                Ok(()) => self.stream.note_finished(epoch),
                Err(Status::NOT_READY) if self.stream.poll(self.epoch) > before => {}
                Err(status) => return Err(status),
            }
        }
        Ok(())
    }
}
