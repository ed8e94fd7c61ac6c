//! Records what the cards do, as a trace for `tallow replay`, `report` and `export`.
//!
//! A streamed trace goes to its file as it happens. A ring keeps only the latest events, and is
//! written when memory runs out.

mod destination;
mod format;
pub(crate) mod late;
mod recorder;
mod ring;
mod ring_file;

use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use crate::Error;
use crate::config::Reports;
use crate::lanes::Observer;
use destination::Destination;
pub use destination::RUN_VARIABLE;
use recorder::Recorder;
pub(crate) use recorder::RecordingState;
use ring_file::RingFile;

/// Where `tallow sim` wants a trace, to name the owners. It is not a setting in `TALLOW_CONF`, which
/// would override the program's own.
const DRY_RUN_VARIABLE: &str = "TALLOW_SIM_TRACE";

static RECORDER: OnceLock<Arc<Recorder>> = OnceLock::new();

/// Brings the trace file up to date now: flushes a streamed trace, or writes out the ring.
/// Does nothing if no trace is being recorded.
///
/// # Errors
///
/// If the file cannot be written.
pub fn write_trace() -> Result<(), Error> {
    own_recorder().map_or(Ok(()), |recorder| recorder.write())
}

/// Where `tallow sim` wants the trace, unless the program records one for itself.
pub(super) fn for_dry_run(reports: &Reports) -> Option<PathBuf> {
    let pattern = std::env::var_os(DRY_RUN_VARIABLE).filter(|_| reports.trace.is_none());
    pattern.map(Into::into)
}

pub(super) fn start(reports: &Reports) -> Result<Option<Arc<dyn Observer>>, Error> {
    let Some(pattern) = reports.trace.clone().or_else(|| for_dry_run(reports)) else {
        return Ok(None);
    };
    // The CPU and the GPUs share one.
    if let Some(recorder) = RECORDER.get() {
        return Ok(Some(recorder.clone()));
    }
    let recorder = Recorder::new(Destination::new(&pattern), reports.trace_ring, u64::MAX)?;
    recorder.start_clock();
    Ok(Some(RECORDER.get_or_init(|| Arc::new(recorder)).clone()))
}

/// Finds out whether the trace could be written, and leaves no mark.
pub(super) fn check(reports: &Reports) -> Result<(), Error> {
    let Some(destination) = reports.trace.as_deref().map(Destination::new) else {
        return Ok(());
    };
    let outcome = match reports.trace_ring {
        Some(_) => RingFile::check(&destination),
        None => destination.check(),
    };
    outcome.map_err(|error| destination.error(&error))
}

/// Flushes a streamed trace at exit.
pub(super) fn finish() {
    own_recorder().inspect(|recorder| recorder.finish());
}

/// `None` in a forked child that has recorded nothing itself. What is buffered there is its
/// parent's, and the lock may belong to a thread that is gone.
fn own_recorder() -> Option<&'static Arc<Recorder>> {
    RECORDER
        .get()
        .filter(|recorder| recorder.is_of_this_process())
}
