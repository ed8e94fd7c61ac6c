//! The calls that create and destroy streams.

#![allow(unsafe_code)]

use crate::backend::Outcome;
use crate::runtime::{Runtime, serving};

/// # Safety
///
/// `handle` must be that of a stream which has just been created in the current context.
pub(crate) unsafe fn note_created(handle: usize) -> Outcome {
    let runtime = Runtime::get()?;
    let context = runtime.current_context().ok().flatten();
    // SAFETY: the caller vouches for the handle, and `destroy` removes it in time.
    unsafe { runtime.streams.add(handle, context.as_ref()) };
    Ok(())
}

/// Makes `call`, which destroys the stream with this handle.
pub(crate) fn destroy(handle: usize, call: impl FnOnce() -> Outcome) -> Outcome {
    let runtime = Runtime::get()?;
    match runtime.streams.remove(handle) {
        Some(known) if serving().is_some() => known.timeline.close(),
        Some(known) => known.timeline.abandon(),
        None => {}
    }
    runtime.captures.forget_ended(Some(handle));
    call()
}
