//! Recycles events that were never recorded.
//!
//! cudarc makes two events for each tensor and, unless the program has several streams, destroys
//! them unused: four of a tensor's six costly driver calls. An event that was never recorded cannot
//! be told from a new one, so handing it out again changes no ordering. A recorded one would make
//! its next owner wait for old work, so it goes to the driver.

#![allow(unsafe_code)]

use std::collections::{BTreeMap, HashMap};
use std::hash::{BuildHasherDefault, DefaultHasher};

use cudarc::driver::sys::CUevent_flags;

use super::{contexts, runtime};
use crate::backend::cuda::{Context, Driver};
use crate::backend::{Outcome, Status};
use crate::sync::Mutex;

const RECYCLABLE: u32 = CUevent_flags::CU_EVENT_DISABLE_TIMING as u32;
/// For each context. A training step drops tens of thousands at once.
const MAX_SPARES: usize = 1 << 16;

static EVENTS: Mutex<Events> = Mutex::new(Events {
    unrecorded: HashMap::with_hasher(BuildHasherDefault::new()),
    spares: BTreeMap::new(),
});

struct Events {
    /// The context of each event that the program holds and has not recorded.
    unrecorded: HashMap<usize, usize, BuildHasherDefault<DefaultHasher>>,
    /// By context.
    spares: BTreeMap<usize, Vec<usize>>,
}

fn is_on() -> bool {
    runtime::active().is_some_and(|runtime| runtime.config.recycle_events)
}

/// # Safety
///
/// As for `cuEventCreate`.
pub(super) unsafe fn create(event: *mut usize, flags: u32) -> Outcome {
    let driver = runtime::driver()?;
    // SAFETY: the caller's own call.
    let call = || unsafe { driver.cuEventCreate(event, flags) };
    if flags != RECYCLABLE || event.is_null() || !is_on() {
        return call();
    }
    let context = driver.current_context()?;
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
    if let Ok(Some(_)) = contexts::find(driver, context) {
        // SAFETY: the call has written the handle.
        EVENTS.lock().unrecorded.insert(unsafe { *event }, context);
    }
    Ok(())
}

/// # Safety
///
/// As for `cuEventDestroy`.
pub(super) unsafe fn destroy(event: usize) -> Outcome {
    let driver = runtime::driver()?;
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
    // SAFETY: the caller's own call.
    unsafe { driver.cuEventDestroy_v2(event) }
}

/// To be called before `event` is recorded.
pub(super) fn spend(event: usize) -> Result<&'static Driver, Status> {
    let driver = runtime::driver()?;
    if is_on() {
        EVENTS.lock().unrecorded.remove(&event);
    }
    Ok(driver)
}

/// To be called before `context` may end.
pub(super) fn destroy_spares(context: &Context) {
    let spares = EVENTS.lock().spares.remove(&context.handle());
    // SAFETY: the events were made in this context, and the program has let go of them.
    unsafe { context.destroy_events(spares.unwrap_or_default()) };
}

/// To be called after `context` has ended.
pub(super) fn forget(context: &Context) {
    let mut events = EVENTS.lock();
    events.spares.remove(&context.handle());
    events
        .unrecorded
        .retain(|_, owner| *owner != context.handle());
}
