//! The calls that capture, instantiate, launch and destroy graphs.

use crate::backend::Outcome;
use crate::backend::cuda::NamedStream;
use crate::order::{Wait, Work};
use crate::policy::tuning::SHARE_FOR_GRAPHS;
use crate::runtime::captures::Target;
use crate::runtime::{Runtime, serving};

/// Makes `call`, which begins a capture on `stream`.
pub(crate) fn begin_capture(
    stream: NamedStream,
    target: Target,
    call: impl FnOnce() -> Outcome,
) -> Outcome {
    let (runtime, is_serving) = (Runtime::get()?, serving().is_some());
    let known = runtime.stream(stream).ok().flatten();
    if let Some(known) = known.as_ref().filter(|_| is_serving) {
        // Its free blocks could not be fenced again until the capture has ended.
        known.timeline.fence();
    }
    (runtime.captures).begin(&runtime.driver, (stream, known), target, is_serving, call)
}

/// Makes `call`, which ends the capture on `stream`.
pub(crate) fn end_capture(stream: NamedStream, call: impl FnOnce() -> Outcome) -> Outcome {
    let runtime = Runtime::get()?;
    let known = runtime.stream(stream).or_else(|_| runtime.stream(stream));
    (runtime.captures).end(&runtime.driver, (stream, known.ok().flatten()), call)
}

/// Makes `call`, which instantiates a graph. Its launches may not come through tallow, so idle
/// pages make way now if its card is short of room.
pub(crate) fn instantiate(call: impl FnOnce() -> Outcome) -> Outcome {
    let runtime = Runtime::get()?;
    if let Some(card) = serving().and_then(|gpus| gpus.current_card()) {
        let unseen = card.properties().capacity / SHARE_FOR_GRAPHS;
        let bytes = runtime.captures.take_bytes().saturating_add(unseen);
        // The graph may well fit without.
        let _ = card.make_way(bytes, Wait::Briefly);
    }
    call()
}

/// To be called after `executable` has been launched on `stream`.
pub(crate) fn note_launch(executable: usize, stream: NamedStream) {
    if let Some(runtime) = with_graph_pool()
        && let Ok(device) = runtime.device_of(Some(stream))
        && let Ok([.., stream]) = runtime.users(stream, device).as_deref()
    {
        let launch = Work::queued_on(stream);
        stream.fence();
        (runtime.graph_pool).note_launch(executable, device as usize, launch);
    }
}

/// Makes `call`, which destroys `executable`.
pub(crate) fn destroy(executable: usize, call: impl FnOnce() -> Outcome) -> Outcome {
    with_graph_pool().inspect(|runtime| runtime.graph_pool.note_destruction(executable));
    call()
}

fn with_graph_pool() -> Option<&'static Runtime> {
    serving().filter(|gpus| gpus.config().graph_pool)?;
    Runtime::if_open()
}
