//! A recording that is begun and ended from outside, beside any that the settings ask for.

use std::fs::File;
use std::io::Read;
use std::num::NonZeroUsize;
use std::panic::catch_unwind;
use std::path::Path;
use std::sync::{Arc, Once};

use super::destination::Destination;
use super::format::MAGIC;
use super::own_recorder;
use super::recorder::{Recorder, RecordingState};
use crate::report::owners;
use crate::runtime::{self, Gpus, Runtime};
use crate::sync::{Mutex, Rank};
use crate::{Bytes, shim, stacks};

static CURRENT: Mutex<Option<Arc<Recorder>>> = Mutex::new(Rank::Leaf, None);
/// Keeps a start and a stop apart. No thread of the program's takes it.
static TURN: std::sync::Mutex<()> = std::sync::Mutex::new(());

/// Records the cards that are in use, beginning with the pages and blocks that they have already.
pub(crate) fn start(
    runtime: &Runtime,
    gpus: &Gpus,
    path: &str,
    max_bytes: u64,
    ring: Option<NonZeroUsize>,
) -> Result<RecordingState, String> {
    let _turn = TURN.lock();
    let running = current().map(|recorder| recorder.state());
    if let Some(running) = running.filter(|state| state.ended.is_none()) {
        return Err(format!("it records to {:?} already", running.path));
    }
    let destination = Destination::on_request(path.as_ref());
    let path = destination.path();
    // A pipe could hold up every allocation.
    if path.metadata().is_ok_and(|file| !file.is_file()) {
        return Err(format!("{path:?} is not an ordinary file"));
    }
    if is_something_else(&path) {
        return Err(format!("{path:?} exists, and is not a trace of tallow's"));
    }
    let recorder = Recorder::new(destination, ring, max_bytes);
    let recorder = Arc::new(recorder.map_err(|error| error.to_string())?);
    // Looking the first names up takes long, and would otherwise happen under the lanes' locks.
    stacks::load_names();
    for card in gpus.cards() {
        drop(owners::on(card));
        let is_observing = gpus.config().observe_only;
        (runtime.driver_blocks()).add_late_observer(card, recorder.clone(), is_observing);
    }
    recorder.start_clock();
    let outcome = recorder.write().map_err(|error| error.to_string());
    let outcome = outcome.and_then(|()| match recorder.state() {
        state if state.ended.is_none() => Ok(state),
        _ => Err(format!(
            "what is live already takes more than {} to record",
            Bytes(max_bytes)
        )),
    });
    let unused = match outcome {
        Ok(_) => CURRENT.lock().replace(recorder),
        Err(_) => Some(recorder),
    };
    unused.inspect(|recorder| recorder.detach());
    static AT_EXIT: Once = Once::new();
    AT_EXIT.call_once(|| shim::on_exit(finish));
    outcome
}

/// A slip of the hand must not cost a file, and the caller may not even see this file system.
fn is_something_else(path: &Path) -> bool {
    let mut start = Vec::new();
    let read = |file: File| file.take(MAGIC.len() as u64).read_to_end(&mut start);
    File::open(path).and_then(read).is_ok_and(|bytes| bytes > 0) && start != MAGIC.as_bytes()
}

pub(crate) fn stop() -> Result<RecordingState, String> {
    let _turn = TURN.lock();
    let recorder = CURRENT.lock().take();
    let recorder = recorder.ok_or("no recording was started from outside")?;
    recorder.detach();
    recorder.write().map_err(|error| error.to_string())?;
    Ok(recorder.state())
}

/// Flushes every streamed trace, and writes every ring.
pub(crate) fn write_all() -> Result<Vec<RecordingState>, String> {
    let write = |recorder: Arc<Recorder>| recorder.write().map(|()| recorder.state());
    let written: Result<Vec<_>, _> = recorders().map(write).collect();
    match written.map_err(|error| error.to_string())? {
        none if none.is_empty() => Err("it records nothing".into()),
        written => Ok(written),
    }
}

pub(crate) fn all() -> Vec<RecordingState> {
    recorders().map(|recorder| recorder.state()).collect()
}

fn recorders() -> impl Iterator<Item = Arc<Recorder>> {
    own_recorder().cloned().into_iter().chain(current())
}

fn current() -> Option<Arc<Recorder>> {
    CURRENT.lock().clone()
}

extern "C" fn finish() {
    let _ = catch_unwind(|| {
        // What is buffered in a forked child is its parent's.
        let recorder = (!runtime::is_forked()).then(|| CURRENT.try_lock()?.clone());
        (recorder.flatten()).inspect(|recorder| recorder.finish());
    });
}
