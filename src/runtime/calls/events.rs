//! The calls on the program's events. They do more than hand on only if events are recycled.

use cudarc::driver::sys::CUevent_flags;

use crate::backend::Outcome;
use crate::runtime::{Runtime, serving};

const RECYCLABLE: u32 = CUevent_flags::CU_EVENT_DISABLE_TIMING as u32;

fn recycling() -> Option<&'static Runtime> {
    serving().filter(|gpus| gpus.config().recycle_events)?;
    Runtime::if_open()
}

/// Makes `call`, which creates an event with these flags, unless there is a spare one.
pub(crate) fn create(flags: u32, call: impl FnOnce() -> Outcome<usize>) -> Outcome<usize> {
    let Some(runtime) = recycling().filter(|_| flags == RECYCLABLE) else {
        return call();
    };
    let context = runtime.driver.current_context_id().ok();
    if let Some(spare) = context.and_then(|context| runtime.events.take_spare(context)) {
        return Ok(spare);
    }
    let event = call()?;
    // Only a context that is known is followed to its end.
    if let Ok(Some(context)) = runtime.current_context() {
        runtime.events.note_created(event, context.id());
    }
    Ok(event)
}

/// Makes `call`, which destroys `event`, unless that can serve again.
pub(crate) fn destroy(event: usize, call: impl FnOnce() -> Outcome) -> Outcome {
    match recycling().is_some_and(|runtime| runtime.events.keep(event)) {
        true => Ok(()),
        false => call(),
    }
}

/// Makes `call`, which records `event`.
pub(crate) fn record(event: usize, call: impl FnOnce() -> Outcome) -> Outcome {
    recycling().inspect(|runtime| runtime.events.note_recorded(event));
    call()
}
