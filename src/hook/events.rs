//! Recycles events that were never recorded.
//!
//! cudarc makes two events for each tensor and, unless the program has several streams, destroys
//! them unused: four of a tensor's six costly driver calls. An event that was never recorded cannot
//! be told from a new one, so handing it out again changes no ordering. A recorded one would make
//! its next owner wait for old work, so it goes to the driver. Since an event can be recorded
//! behind tallow's back, this is done only where the settings ask for it.

#![allow(unsafe_code)]

use std::collections::{BTreeMap, HashMap};
use std::hash::{BuildHasherDefault, DefaultHasher};

use cudarc::driver::sys::CUevent_flags;

use super::{contexts, runtime};
use crate::backend::Outcome;
use crate::backend::cuda::Context;
use crate::sync::Mutex;

const RECYCLABLE: u32 = CUevent_flags::CU_EVENT_DISABLE_TIMING as u32;
/// For each context. A training step drops tens of thousands at once.
const MAX_SPARES: usize = 1 << 16;

static EVENTS: Mutex<Events> = Mutex::new(Events {
    unrecorded: HashMap::with_hasher(BuildHasherDefault::new()),
    spares: BTreeMap::new(),
});

struct Events {
    /// The id of the context of each event that the program holds and has not recorded.
    unrecorded: HashMap<usize, u64, BuildHasherDefault<DefaultHasher>>,
    /// By the id of their context.
    spares: BTreeMap<u64, Vec<usize>>,
}

fn is_on() -> bool {
    runtime::active().is_some_and(|runtime| runtime.config.recycle_events)
}

/// # Safety
///
/// `call` must be `cuEventCreate` with these arguments.
pub(super) unsafe fn create(
    event: *mut usize,
    flags: u32,
    call: impl FnOnce() -> Outcome,
) -> Outcome {
    let driver = runtime::driver()?;
    if flags != RECYCLABLE || event.is_null() || !is_on() {
        return call();
    }
    let Ok(context) = driver.current_context_id() else {
        return call();
    };
    let mut events = EVENTS.lock();
    if let Some(spare) = events.spares.get_mut(&context).and_then(Vec::pop) {
        events.unrecorded.insert(spare, context);
        // SAFETY: the caller gave room for a handle.
        unsafe { event.write(spare) };
        return Ok(());
    }
    drop(events);
    call()?;
    // Only a context that is known is followed to its end.
    if let Ok(Some(_)) = contexts::current(driver) {
        // SAFETY: the call has written the handle.
        EVENTS.lock().unrecorded.insert(unsafe { *event }, context);
    }
    Ok(())
}

/// Makes `call`, which destroys `event`, unless that can serve again.
pub(super) fn destroy(event: usize, call: impl FnOnce() -> Outcome) -> Outcome {
    if is_on() {
        let mut events = EVENTS.lock();
        if let Some(context) = events.unrecorded.remove(&event) {
            let spares = events.spares.entry(context).or_default();
            if spares.len() < MAX_SPARES {
                spares.push(event);
                return Ok(());
            }
        }
    }
    call()
}

/// Makes `call`, which records `event`.
pub(super) fn record(event: usize, call: impl FnOnce() -> Outcome) -> Outcome {
    if is_on() {
        EVENTS.lock().unrecorded.remove(&event);
    }
    call()
}

/// To be called after `context` has ended.
pub(super) fn forget(context: &Context) {
    let mut events = EVENTS.lock();
    events.spares.remove(&context.id());
    events.unrecorded.retain(|_, owner| *owner != context.id());
}
