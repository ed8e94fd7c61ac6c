//! The calls on the program's events.

use cudarc::driver::sys::CUevent_flags;

use crate::backend::Outcome;
use crate::backend::cuda::NamedStream;
use crate::order::Work;
use crate::runtime::{Runtime, serving};

const RECYCLABLE: u32 = CUevent_flags::CU_EVENT_DISABLE_TIMING as u32;

fn served() -> Option<&'static Runtime> {
    serving().and(Runtime::if_open())
}

#[inline]
fn recycling() -> Option<&'static Runtime> {
    serving().filter(|gpus| gpus.config().recycle_events)?;
    Runtime::if_open()
}

/// Makes `call`, which creates an event with these flags, unless there is a spare one.
#[inline]
pub(crate) fn create(flags: u32, call: impl FnOnce() -> Outcome<usize>) -> Outcome<usize> {
    let event = spare_or_new(flags, call)?;
    Runtime::if_open().inspect(|runtime| runtime.turns.note_created(event));
    Ok(event)
}

#[inline]
fn spare_or_new(flags: u32, call: impl FnOnce() -> Outcome<usize>) -> Outcome<usize> {
    let Some(runtime) = recycling() else {
        return call();
    };
    let context = (flags == RECYCLABLE).then(|| runtime.driver.current_context_id().ok());
    match (context.flatten()).and_then(|context| runtime.events.take_spare(context)) {
        Some(spare) => Ok(spare),
        None => create_anew(runtime, flags, call),
    }
}

#[inline(never)]
fn create_anew(
    runtime: &'static Runtime,
    flags: u32,
    call: impl FnOnce() -> Outcome<usize>,
) -> Outcome<usize> {
    let event = call()?;
    // The handle may have been that of an event which ended unseen.
    runtime.events.note_used(event);
    // Only a context that is known is followed to its end.
    if let (RECYCLABLE, Ok(Some(context))) = (flags, runtime.current_context()) {
        runtime.events.note_created(event, context.id());
    }
    Ok(event)
}

/// Makes `call`, which destroys `event`, unless that can serve again.
#[inline]
pub(crate) fn destroy(event: usize, call: impl FnOnce() -> Outcome) -> Outcome {
    match Runtime::if_open().inspect(|runtime| runtime.turns.note_destroyed(event)) {
        Some(runtime) if runtime.events.keep(event) => Ok(()),
        Some(runtime) => {
            runtime.events.note_used(event);
            runtime.event_order.set(event, None);
            call()
        }
        None => call(),
    }
}

/// Makes `call`, which records `event` on `stream`, or on a whole context.
pub(crate) fn record(
    event: usize,
    stream: Option<NamedStream>,
    call: impl FnOnce() -> Outcome,
) -> Outcome {
    let Some(runtime) = served() else {
        return call();
    };
    runtime.turns.admit_record(&runtime.driver, event, stream)?;
    runtime.events.note_used(event);
    // Before the call, since another thread may fence the stream after it.
    let behind = stream.and_then(|stream| {
        let work = Work::fenced_on(&runtime.stream(stream).ok()??.timeline)?;
        // A captured record orders only the nodes of a graph.
        (!stream.is_capturing(&runtime.driver)).then_some(work)
    });
    call().inspect(|()| runtime.event_order.set(event, behind))
}

/// Makes `call`, which has `stream` wait for `event`. With `flags`, that is a node of a graph.
pub(crate) fn wait(
    stream: NamedStream,
    event: usize,
    flags: u32,
    call: impl FnOnce() -> Outcome,
) -> Outcome {
    let runtime = served().filter(|_| flags == 0);
    let behind = runtime.and_then(|runtime| runtime.event_order.get(event));
    call()?;
    if let Some((runtime, work)) = runtime.zip(behind)
        && let Ok(Some(follower)) = runtime.stream(stream)
    {
        work.note_follower(&follower.timeline);
    }
    Ok(())
}
