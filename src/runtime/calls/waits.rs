//! The program's own waits for the device. They show which memory is safe for every stream, and
//! are the cheapest moments to give pages back.

use std::sync::Arc;

use super::{by_driver, pools};
use crate::backend::Outcome;
use crate::backend::cuda::{NamedStream, PER_THREAD_STREAM};
use crate::card::Card;
use crate::lanes::Event;
use crate::order::{Timeline, Work};
use crate::runtime::{Runtime, observing, serving};

/// Makes `wait`, which waits for `stream`.
pub(crate) fn on_stream(stream: NamedStream, wait: impl FnOnce() -> Outcome) -> Outcome {
    let runtime = Runtime::get()?;
    let Some((card, timeline)) = served(runtime, stream) else {
        return on_event(wait).inspect(|()| _ = observe(runtime, stream));
    };
    let work = Work::end_epoch(&timeline);
    wait()?;
    work.note_finished();
    tell(card, timeline.id());
    after_synchronizing(runtime, card);
    Ok(())
}

/// Makes `copy`, which reads `address` back on `stream`. candle never waits otherwise: a copy into
/// pageable memory returns when it is done, although one into pinned memory does not.
pub(crate) fn read_back(
    address: u64,
    stream: NamedStream,
    copy: impl FnOnce() -> Outcome,
) -> Outcome {
    let runtime = Runtime::get()?;
    runtime.turns.admit_copy(&runtime.driver, address, stream)?;
    let Some((card, timeline)) = served(runtime, stream) else {
        return copy().inspect(|()| _ = observe(runtime, stream));
    };
    card.before_possible_wait(&timeline);
    copy()?;
    tell(card, timeline.id());
    card.after_wait();
    Ok(())
}

/// Makes `wait`, which waits for the context with this handle, or the current one for 0.
pub(crate) fn on_context(handle: usize, wait: impl FnOnce() -> Outcome) -> Outcome {
    let runtime = Runtime::get()?;
    let served = serving().and_then(|gpus| {
        let context = match handle {
            0 => runtime.current_context().ok()?,
            _ => runtime.contexts.get(handle),
        }?;
        Some((gpus.opened(context.device())?.card(), context))
    });
    let Some((card, context)) = served else {
        return wait().inspect(|()| _ = observe(runtime, NamedStream::PER_THREAD));
    };
    let own = runtime.streams.find_in(&context, PER_THREAD_STREAM);
    let work = card.work_in(context.id());
    wait()?;
    work.iter().for_each(Work::note_finished);
    own.inspect(|own| tell(card, own.timeline.id()));
    after_synchronizing(runtime, card);
    Ok(())
}

/// Makes `wait`, which waits for some work of the current device.
pub(crate) fn on_event(wait: impl FnOnce() -> Outcome) -> Outcome {
    wait()?;
    if let Some(card) = serving().and_then(|gpus| gpus.current_card()) {
        after_synchronizing(Runtime::get()?, card);
    }
    Ok(())
}

fn served(
    runtime: &'static Runtime,
    stream: NamedStream,
) -> Option<(&'static Card, Arc<Timeline>)> {
    let gpus = serving()?;
    let known = runtime.stream(stream).ok()??;
    Some((gpus.opened(known.context.device())?.card(), known.timeline))
}

fn after_synchronizing(runtime: &Runtime, card: &Card) {
    card.after_wait();
    pools::apply_release_threshold(runtime, card);
}

fn observe(runtime: &'static Runtime, stream: NamedStream) -> Option<()> {
    let gpus = observing()?;
    let gpu = gpus.open(runtime.device_of(Some(stream)).ok()?).ok()?;
    tell(gpu.card(), by_driver::observed_id(Some(stream)));
    Some(())
}

fn tell(card: &Card, stream: u64) {
    (card.lanes()).notify(card.default_pool(), || Event::Synchronized { stream });
}
