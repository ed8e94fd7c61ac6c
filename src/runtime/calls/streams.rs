//! The calls that create and destroy streams.

#![allow(unsafe_code)]

use crate::backend::Outcome;
use crate::backend::cuda::NamedStream;
use crate::runtime::streams::Created;
use crate::runtime::{Runtime, serving};

/// # Safety
///
/// `stream` must just have been created in the current context.
pub(crate) unsafe fn note_created(stream: NamedStream) -> Outcome {
    let runtime = Runtime::get()?;
    let context = runtime.current_context().ok().flatten();
    let created = Created::of(&runtime.driver, stream);
    // SAFETY: the caller vouches for the stream, and `destroy` removes it in time.
    unsafe {
        runtime
            .streams
            .add(stream.handle(), context.zip(created.ok()))
    };
    Ok(())
}

/// Makes `call`, which destroys `stream`.
pub(crate) fn destroy(stream: NamedStream, call: impl FnOnce() -> Outcome) -> Outcome {
    let (runtime, handle) = (Runtime::get()?, stream.handle());
    if !stream.is_default() {
        // This forgets an earlier stream with its handle.
        let _ = runtime.stream(stream);
    }
    match runtime.streams.remove(handle) {
        Some(known) if serving().is_some() => known.timeline.close(),
        Some(known) => known.timeline.abandon(),
        None => {}
    }
    runtime.captures.forget_ended(Some(handle));
    call()
}
