//! Keeps a context from ending in the middle of tallow's own use of it.
//!
//! This is no `RwLock`. Ending a context waits for its work, which may in turn wait for any thread,
//! so neither side may wait for the other for ever. And a thread may take one pass inside another.

use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use super::MAX_DEVICES;
use crate::backend::{Outcome, Status};

/// Far longer than either side needs, unless it waits for work that is stuck.
const LONGEST_WAIT: Duration = Duration::from_secs(2);

/// A primary context keeps its gate from one life to the next.
static OF_PRIMARIES: [Gate; MAX_DEVICES] = [const { Gate::new() }; MAX_DEVICES];

pub(crate) struct Gate {
    state: Mutex<State>,
    changed: Condvar,
}

struct State {
    /// By [`Purpose`].
    passes: [usize; 2],
    /// Threads that wait to end a context.
    queued: usize,
    /// Threads that are in a call that may end one.
    ending: usize,
}

#[derive(Clone, Copy)]
pub(super) enum Purpose {
    /// Calls that return at once.
    Calls,
    /// A wait for the device, by a thread that has retained the context.
    Wait,
}

/// Whether a call is expected to end a context.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Ending {
    /// The program has other holds on it.
    Unlikely,
    /// Then tallow's waits must be over too, or their holds would keep it alive.
    Likely,
}

/// While one of these exists, the hook does not end the gate's context.
pub(super) struct Pass<'a>(&'a Gate, Purpose);

impl Drop for Pass<'_> {
    fn drop(&mut self) {
        let mut state = self.0.lock();
        state.passes[self.1 as usize] -= 1;
        if state.queued > 0 {
            self.0.changed.notify_all();
        }
    }
}

impl Gate {
    pub(super) const fn new() -> Self {
        Self {
            state: Mutex::new(State {
                passes: [0; 2],
                queued: 0,
                ending: 0,
            }),
            changed: Condvar::new(),
        }
    }

    pub(crate) fn of_primary(device: i32) -> Outcome<&'static Self> {
        (OF_PRIMARIES.get(device as usize)).ok_or(Status::INVALID_DEVICE)
    }

    pub(super) fn pass(&self, purpose: Purpose) -> Outcome<Pass<'_>> {
        let mut state = self.wait_while(self.lock(), |state| state.ending > 0);
        if state.ending > 0 {
            return Err(Status::NOT_READY);
        }
        state.passes[purpose as usize] += 1;
        Ok(Pass(self, purpose))
    }

    /// Makes `call`, which may end the context, once tallow is not using it.
    pub(crate) fn while_closed<T>(&self, ending: Ending, call: impl FnOnce() -> T) -> T {
        let mut state = self.lock();
        state.queued += 1;
        state = self.wait_while(state, |state| {
            let [calls, waits] = state.passes;
            calls > 0 || (waits > 0 && ending == Ending::Likely)
        });
        state.queued -= 1;
        state.ending += 1;
        drop(state);
        let result = call();
        self.lock().ending -= 1;
        self.changed.notify_all();
        result
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn wait_while<'a>(
        &self,
        state: MutexGuard<'a, State>,
        is_barred: impl FnMut(&mut State) -> bool,
    ) -> MutexGuard<'a, State> {
        let waited = (self.changed).wait_timeout_while(state, LONGEST_WAIT, is_barred);
        waited.unwrap_or_else(PoisonError::into_inner).0
    }
}

#[cfg(test)]
mod tests {
    use std::thread;

    use super::*;

    #[test]
    fn an_end_waits_for_passes_without_holding_up_new_ones() {
        static GATE: Gate = Gate::new();
        let passes = || GATE.lock().passes;
        let outer = GATE.pass(Purpose::Calls).unwrap();
        let end = thread::spawn(move || GATE.while_closed(Ending::Unlikely, passes));
        while GATE.lock().queued == 0 && !end.is_finished() {
            thread::yield_now();
        }
        let inner = GATE.pass(Purpose::Calls).unwrap();
        drop((outer, inner));
        assert_eq!(end.join().unwrap(), [0, 0]);
    }

    #[test]
    fn an_end_that_is_stuck_fails_its_own_device_and_leaves_the_others_alone() {
        let [gate, other] = [2, 3].map(|device| Gate::of_primary(device).unwrap());
        gate.while_closed(Ending::Likely, || {
            assert!(other.pass(Purpose::Calls).is_ok());
            assert_eq!(gate.pass(Purpose::Calls).err(), Some(Status::NOT_READY));
        });
        assert!(gate.pass(Purpose::Calls).is_ok());
    }
}
