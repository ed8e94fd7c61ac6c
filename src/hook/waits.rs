//! The program's own waits for the device. They show which memory is safe for every stream, and
//! are the cheapest moments to give pages back.

#![allow(unsafe_code)]

use std::sync::Arc;

use super::{contexts, driver_pools, observe, runtime, streams};
use crate::backend::Outcome;
use crate::backend::cuda::{Driver, PER_THREAD_STREAM};
use crate::pool::{Card, Event, Ticket, Timeline};

/// Makes `wait`, which waits for `stream`.
///
/// # Safety
///
/// `stream` must be valid.
pub(super) unsafe fn on_stream(stream: usize, wait: impl FnOnce() -> Outcome) -> Outcome {
    let driver = runtime::driver()?;
    let Some((card, timeline)) = served(driver, stream) else {
        // SAFETY: the caller vouches for the stream.
        return on_event(wait).inspect(|()| unsafe { observe::waited(stream) });
    };
    let work = timeline.end_epoch();
    wait()?;
    work.note_finished();
    finish(card, &timeline);
    driver_pools::after_wait(driver, card);
    Ok(())
}

/// Makes `copy`, which reads back on `stream`. candle never waits otherwise: a copy into pageable
/// memory returns when it is done, although one into pinned memory does not.
///
/// # Safety
///
/// `stream` must be valid.
pub(super) unsafe fn read_back(stream: usize, copy: impl FnOnce() -> Outcome) -> Outcome {
    let Some((card, timeline)) = served(runtime::driver()?, stream) else {
        // SAFETY: the caller vouches for the stream.
        return copy().inspect(|()| unsafe { observe::waited(stream) });
    };
    card.before_possible_wait(&timeline);
    copy().map(|()| finish(card, &timeline))
}

/// Makes `wait`, which waits for the context with this handle, or the current one for 0.
pub(super) fn on_context(handle: usize, wait: impl FnOnce() -> Outcome) -> Outcome {
    let driver = runtime::driver()?;
    let served = runtime::active().and_then(|runtime| {
        let context = match handle {
            0 => contexts::current(driver).ok()?,
            _ => contexts::known(handle),
        }?;
        Some((&runtime.opened_gpu(context.device())?.card, context))
    });
    let Some((card, context)) = served else {
        // SAFETY: a default stream is always valid.
        return wait().inspect(|()| unsafe { observe::waited(PER_THREAD_STREAM) });
    };
    let own = streams::find_in(&context, PER_THREAD_STREAM);
    let work = card.end_epochs_in(context.id());
    wait()?;
    work.iter().for_each(Ticket::note_finished);
    if let Some(own) = own {
        finish(card, &own.timeline);
    }
    driver_pools::after_wait(driver, card);
    Ok(())
}

/// Makes `wait`, which waits for some work of the current device.
pub(super) fn on_event(wait: impl FnOnce() -> Outcome) -> Outcome {
    wait()?;
    if let Some(runtime) = runtime::active()
        && let Ok(device) = runtime.driver.current_device()
        && let Some(gpu) = runtime.opened_gpu(device)
    {
        gpu.card.after_wait();
        driver_pools::after_wait(runtime.driver, &gpu.card);
    }
    Ok(())
}

fn served(driver: &'static Driver, stream: usize) -> Option<(&'static Card, Arc<Timeline>)> {
    let runtime = runtime::active()?;
    let stream = streams::find(driver, stream).ok()??;
    Some((
        &runtime.opened_gpu(stream.context.device())?.card,
        stream.timeline,
    ))
}

fn finish(card: &Card, stream: &Timeline) {
    let stream = stream.id();
    card.tell(card.default_pool(), || Event::Synchronized { stream });
    card.after_wait();
}
