//! The calls that begin and end contexts.

use super::by_driver;
use crate::backend::Outcome;
use crate::backend::cuda::Context;
use crate::backend::cuda::gate::{Ending, Gate};
use crate::order::Wait;
use crate::runtime::{Runtime, guard_against_fork, installed, serving};

/// Makes `call`, which retains the primary context of `device`.
pub(crate) fn retain(device: i32, call: impl Fn() -> Outcome) -> Outcome {
    let runtime = Runtime::get()?;
    by_driver::with_room(call)?;
    guard_against_fork();
    runtime.contexts.add_hold(device);
    notice_ends();
    Ok(())
}

/// Looks for primary contexts that have ended out of sight.
pub(crate) fn notice_ends() {
    Runtime::if_open().inspect(|runtime| runtime.notice_ends(Context::is_primary));
}

/// Makes `call`, which releases the primary context of `device`.
pub(crate) fn release(device: i32, call: impl FnOnce() -> Outcome) -> Outcome {
    let runtime = Runtime::get()?;
    let left = runtime.contexts.remove_hold(device);
    // Libraries hold it behind tallow's back, so it may live on even then.
    let ending = if left.unwrap_or(0) == 0 {
        empty_pinned_cache(device);
        release_finished_pages(runtime, device);
        Ending::Likely
    } else {
        Ending::Unlikely
    };
    let outcome = end_primary(runtime, device, ending, call);
    if outcome.is_err() && left.is_some() {
        runtime.contexts.add_hold(device);
    }
    outcome
}

/// Makes `call`, which resets the primary context of `device`.
pub(crate) fn reset(device: i32, call: impl FnOnce() -> Outcome) -> Outcome {
    let runtime = Runtime::get()?;
    empty_pinned_cache(device);
    release_finished_pages(runtime, device);
    end_primary(runtime, device, Ending::Likely, call)
}

/// Makes `call`, which destroys the context with this handle.
pub(crate) fn destroy(handle: usize, call: impl FnOnce() -> Outcome) -> Outcome {
    destroy_if(handle, call, || true)
}

/// Makes `call`, which destroys the current context if nobody else is attached to it.
pub(crate) fn detach(handle: usize, call: impl FnOnce() -> Outcome) -> Outcome {
    let driver = &Runtime::get()?.driver;
    destroy_if(handle, call, || driver.current_context() != Ok(handle))
}

fn destroy_if(
    handle: usize,
    call: impl FnOnce() -> Outcome,
    has_ended: impl FnOnce() -> bool,
) -> Outcome {
    let runtime = Runtime::get()?;
    let Some(context) = runtime.contexts.get(handle) else {
        return call();
    };
    release_finished_pages(runtime, context.device());
    let outcome = context.gate().while_closed(Ending::Likely, || {
        call()?;
        // Its handle now leads nowhere, so the driver cannot be asked.
        if has_ended() {
            context.note_end();
        }
        Ok(())
    });
    runtime.notice_ends(|other| other.device() == context.device());
    outcome
}

/// Its pages would keep the primary context alive, or die with it.
fn empty_pinned_cache(device: i32) {
    if let Some(pinned) = installed().and_then(|gpus| gpus.opened(device)?.pinned())
        && let Err(status) = pinned.card().empty(None, 0)
    {
        log::debug!("GPU {device} keeps its pinned cache past its context: {status}");
    }
}

/// Unmapping takes a context, so what is left until after the last one has to start another.
fn release_finished_pages(runtime: &Runtime, device: i32) {
    if let Some(gpu) = serving().and_then(|gpus| gpus.opened(device))
        && !runtime.contexts.on_device(device).is_empty()
    {
        gpu.card().clear(Wait::Briefly);
    }
}

/// Makes `call`, which may end the primary context of `device`.
fn end_primary(
    runtime: &Runtime,
    device: i32,
    ending: Ending,
    call: impl FnOnce() -> Outcome,
) -> Outcome {
    let outcome = match Gate::of_primary(device) {
        Ok(gate) => gate.while_closed(ending, call),
        Err(_) => call(),
    };
    runtime.notice_ends(|context| context.device() == device);
    outcome
}
