//! A card that other processes use too: asking them for room, and making room for them.

use std::sync::OnceLock;
use std::time::Instant;

use super::Card;
use crate::books::Pool;
use crate::order::Wait;
use crate::policy::tuning::{HEADROOM_PLEA_INTERVAL, MAX_PLEAS, PLEA_TIME};
use crate::sync::{Mutex, Rank};

pub(crate) trait Neighbours: Send + Sync {
    /// Has them release up to `wanted` bytes, unless they could not spare even the `needed` ones.
    /// Returns how many went, or `None` if nobody was asked. It runs under no lock.
    fn ask(&self, needed: u64, wanted: u64, deadline: Instant) -> Option<u64>;
}

pub(super) struct Sharing {
    neighbours: OnceLock<Box<dyn Neighbours>>,
    /// When they last had nothing to give for the headroom.
    in_vain: Mutex<Option<Instant>>,
}

impl Sharing {
    pub(super) fn new() -> Self {
        Self {
            neighbours: OnceLock::new(),
            in_vain: Mutex::new(Rank::Leaf, None),
        }
    }
}

impl Card {
    /// Only the first call counts.
    pub(crate) fn share_with(&self, neighbours: impl Neighbours + 'static) {
        (self.sharing.neighbours).get_or_init(|| Box::new(neighbours));
    }

    /// None during a probe, which must not count on memory that they will want back.
    fn neighbours(&self) -> Option<&dyn Neighbours> {
        let neighbours = self.sharing.neighbours.get()?;
        (!self.last_resort.is_probing()).then_some(&**neighbours)
    }

    /// Repeats `attempt`, which has just given `None` for want of `bytes`, while neighbours make
    /// room. Another thread or process may take that room first.
    pub(super) fn retry_beside_neighbours<T>(
        &self,
        pool: &Pool,
        bytes: u64,
        mut attempt: impl FnMut() -> Option<T>,
    ) -> Option<T> {
        let neighbours = self.neighbours()?;
        let (supply, properties) = (&self.supply, self.properties());
        let on_an_empty_card = (supply.available(properties.capacity)).min(supply.left_in(pool));
        if bytes > on_an_empty_card.min(properties.capacity) {
            return None;
        }
        let size = bytes.next_multiple_of(properties.granule);
        let deadline = Instant::now() + PLEA_TIME;
        let ask = |_: &usize| {
            let free = supply.free_bytes().unwrap_or(0);
            let needed = bytes.saturating_sub(supply.available(free));
            let wanted = (size + self.headroom.bytes()).saturating_sub(free);
            let released = neighbours.ask(needed, wanted, deadline);
            // They may have given to another thread just before.
            let has_room = || supply.free_bytes().is_ok_and(|free| size <= free);
            released.is_some_and(|released| released > 0 || has_room())
        };
        (0..MAX_PLEAS).take_while(ask).find_map(|_| attempt())
    }

    /// To be called after a miss. Libraries that allocate behind tallow's back cannot ask for
    /// themselves, so a headroom that has been eaten into is refilled from the neighbours' caches.
    pub(super) fn refill_headroom_from_neighbours(&self) {
        let lacking = (self.headroom.bytes()).saturating_sub(self.headroom.last_free());
        let Some(neighbours) = self.neighbours().filter(|_| lacking > 0) else {
            return;
        };
        let in_vain = *self.sharing.in_vain.lock();
        if in_vain.is_some_and(|time| time.elapsed() < HEADROOM_PLEA_INTERVAL) {
            return;
        }
        match neighbours.ask(1, lacking, Instant::now() + PLEA_TIME) {
            None | Some(0) => *self.sharing.in_vain.lock() = Some(Instant::now()),
            Some(_) => self.headroom.query(&self.supply),
        }
    }

    /// What it could release for a neighbour. The program has asked the driver's pool to keep `kept`
    /// bytes, which nobody could have taken from it there.
    pub(crate) fn spare(&self, kept: u64) -> u64 {
        let parts = self.lanes().breakdown(None);
        (parts.idle + parts.waiting).min(parts.reserved.saturating_sub(kept))
    }

    /// Releases `bytes` of idle pages for a neighbour, or as many as it can, and returns how many.
    /// It puts no fence in the way of the program's streams.
    pub(crate) fn make_room(&self, bytes: u64, kept: u64) -> u64 {
        let mut released = 0;
        // The brief wait gives up if a thread is in a miss.
        for wait in [Wait::LockOnly, Wait::Briefly, Wait::LockOnly] {
            if released < bytes {
                let keep = self.lanes().reserved(None).saturating_sub(bytes - released);
                let outcome = match kept {
                    0 => self.supply.trim(None, keep, wait),
                    _ => self.supply.trim_leaving(None, keep.max(kept), wait),
                };
                released += outcome.unwrap_or(0);
            }
        }
        released
    }
}
