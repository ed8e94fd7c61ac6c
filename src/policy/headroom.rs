//! When to give idle pages back, so that the card's headroom is free again.
//!
//! Live blocks may fill the whole card. When enough of them have been freed, some idle pages go
//! back. A loop that needs the whole card would take them again each time round, so each time that
//! happens, far more must be cached before the next attempt.

use std::time::Instant;

use super::tuning::{FIRST_REFILL, QUERY_INTERVAL, REFILL_BACK_OFF, REFILL_RETRY};

#[derive(Default)]
pub(crate) struct Refill {
    headroom: u64,
    /// The reserved bytes that leave the headroom free.
    target: u64,
    /// How much must be cached before any is given back.
    min_cached: u64,
    /// The most that was reserved on a crowded card.
    fullest: u64,
    /// What the rest of the process, and other processes, had of the card.
    others: u64,
    has_given_back: bool,
    /// A brief wait has released nothing, so another would only cost time.
    has_waited: bool,
}

impl Refill {
    pub(crate) fn new(headroom: u64) -> Self {
        Self {
            headroom,
            ..Self::default()
        }
    }

    /// Takes in what the driver has said, and says whether it is crowded: short of its headroom.
    pub(crate) fn note_query(&mut self, free: u64, reserved: u64, others: u64) -> bool {
        let shortfall = self.headroom.saturating_sub(free);
        self.target = reserved.saturating_sub(shortfall);
        if std::mem::replace(&mut self.others, others) < others && shortfall > 0 {
            // Somebody is using the headroom, and may want more at any moment.
            self.start_over(0);
        }
        shortfall > 0
    }

    /// Like [`Self::note_query`], just after tallow itself has grown.
    pub(crate) fn note_growth(&mut self, free: u64, reserved: u64, others: u64) -> bool {
        self.others = others;
        let (is_crowded, first) = (
            self.note_query(free, reserved, others),
            self.headroom / FIRST_REFILL,
        );
        if is_crowded && reserved > self.fullest {
            self.fullest = reserved;
            self.start_over(first);
        } else if is_crowded && std::mem::take(&mut self.has_given_back) {
            self.start_over(self.min_cached.saturating_mul(REFILL_BACK_OFF).max(first));
        }
        is_crowded
    }

    pub(crate) fn target(&self) -> u64 {
        self.target
    }

    pub(crate) fn is_due(&self, reserved: u64, cached: u64) -> bool {
        reserved > self.target && cached >= self.min_cached
    }

    pub(crate) fn may_wait(&self) -> bool {
        !self.has_waited
    }

    pub(crate) fn note_attempt(&mut self, released: u64, has_waited: bool) {
        self.has_given_back |= released > 0;
        self.has_waited |= released == 0 && has_waited;
    }

    /// After how many more freed bytes to try again.
    pub(crate) fn retry_after(&self, cached: u64) -> u64 {
        (self.min_cached.saturating_sub(cached)).max(self.headroom / REFILL_RETRY)
    }

    fn start_over(&mut self, min_cached: u64) {
        self.min_cached = min_cached;
        self.has_waited = false;
    }
}

/// Limits how often the driver is asked for its free memory.
#[derive(Default)]
pub(crate) struct QueryRate {
    /// When the queries so far would be over, had each taken [`QUERY_INTERVAL`].
    end: Option<Instant>,
}

impl QueryRate {
    /// Allows up to `burst` in quick succession.
    pub(crate) fn allow(&mut self, now: Instant, burst: u32) -> bool {
        let end = self.end.map_or(now, |end| end.max(now)) + QUERY_INTERVAL;
        let is_allowed = end <= now + QUERY_INTERVAL * burst;
        if is_allowed {
            self.end = Some(end);
        }
        is_allowed
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn refills_back_off_in_a_loop_until_somebody_else_takes_memory() {
        let mut refill = Refill::new(100);
        assert!(refill.note_growth(0, 1000, 0));
        assert!(!refill.is_due(1000, 49) && refill.is_due(1000, 50));
        assert_eq!(refill.target(), 900);

        refill.note_attempt(100, false);
        refill.note_growth(0, 1000, 0);
        assert!(!refill.is_due(1000, 399) && refill.is_due(1000, 400));

        refill.note_query(0, 990, 10);
        assert!(refill.is_due(990, 0));
    }
}
