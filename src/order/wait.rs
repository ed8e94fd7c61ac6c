//! How long the host waits for work that keeps idle pages from being released.

use std::time::{Duration, Instant};

use super::work::Work;
use crate::backend::{Outcome, Status};
use crate::policy::tuning::{BRIEF_WAIT, POLL_INTERVAL, STALL};
use crate::sync::assert_no_lock_is_held;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Wait {
    /// Neither for work, nor for another thread that is in a miss.
    Never,
    /// For work, but only for a moment.
    Briefly,
    /// For another thread that is in a miss, but not for work.
    LockOnly,
    /// For both, as long as the work makes progress.
    WhileProgressing,
    /// For both, without a bound. Only where the program has asked tallow itself for that.
    UntilDone,
}

impl Wait {
    /// What a call that has run out of memory tries, in turn.
    pub(crate) const BEFORE_FAILING: [Self; 2] = [Self::LockOnly, Self::WhileProgressing];

    pub(crate) fn may_block(self) -> bool {
        !matches!(self, Self::Never | Self::Briefly)
    }

    pub(crate) fn is_long(self) -> bool {
        matches!(self, Self::WhileProgressing | Self::UntilDone)
    }
}

/// Waits for the work of several streams, which share one allowance of time.
pub(crate) struct Waiter {
    wait: Wait,
    start: Instant,
    stall: Duration,
}

impl Waiter {
    pub(crate) fn new(wait: Wait) -> Self {
        Self {
            wait,
            start: Instant::now(),
            stall: STALL,
        }
    }

    /// Like [`Self::wait_for`], but work that a capture keeps from being fenced gets its time too.
    pub(crate) fn wait_through_captures(&mut self, work: &Work) -> Outcome {
        let deadline = Instant::now() + self.stall;
        loop {
            self.wait_for(work)?;
            if work.is_finished() || !work.stream().is_real() {
                return Ok(());
            } else if Instant::now() >= deadline {
                self.stall = BRIEF_WAIT;
                return Ok(());
            }
            std::thread::sleep(POLL_INTERVAL);
        }
    }

    /// Fails only if the driver does. The work may not have finished even so.
    pub(crate) fn wait_for(&mut self, work: &Work) -> Outcome {
        let waited = match self.wait {
            Wait::UntilDone => work.wait_on_host(),
            Wait::WhileProgressing => {
                let start = Instant::now();
                work.wait_while_progressing(self.stall).inspect_err(|_| {
                    self.stall = self.stall.saturating_sub(start.elapsed()).max(BRIEF_WAIT);
                })
            }
            Wait::Never | Wait::Briefly | Wait::LockOnly => {
                let may_poll = self.wait == Wait::Briefly && work.stream().is_real();
                while !work.poll()
                    && may_poll
                    && work.is_fenced()
                    && self.start.elapsed() < BRIEF_WAIT
                {
                    assert_no_lock_is_held();
                    std::thread::sleep(POLL_INTERVAL);
                }
                Ok(())
            }
        };
        match waited {
            // A graph, a capture, or work that is stuck: only the program can end those.
            Err(Status::NOT_READY) => Ok(()),
            result => result,
        }
    }
}
