//! Where the memory went: owners, snapshots, out-of-memory reports and recordings.
//!
//! All of it watches the cards from outside, as [`Observer`]s. Unless a recording is switched on,
//! nothing here runs on a hit.

mod census;
mod exit;
pub(crate) mod host;
mod labels;
mod measure;
#[cfg(feature = "metrics")]
pub(crate) mod metrics;
mod out_of_memory;
mod owners;
pub(crate) mod pools;
pub(crate) mod pytorch;
mod recording;
pub(crate) mod refusals;
mod snapshot;

use std::sync::Arc;

use crate::lanes::Observer;
use crate::{Backtraces, Config, Error, stacks};

pub(crate) use labels::Label;
pub use labels::{printable, with_label};
pub(crate) use measure::Meter;
pub use measure::Usage;
pub use out_of_memory::{Cause, Neighbour, OutOfMemory};
pub use owners::{Owner, Site, Table as OwnerTable};
pub use recording::{RUN_VARIABLE, write_trace};
pub(crate) use recording::{RecordingState, late as late_recording};
pub use snapshot::{Diff, Snapshot, diff_of_owners};

/// Exact for all blocks that matter to a peak, and the same in every run.
const DRY_RUN_STACKS: Backtraces = Backtraces::Every(64 << 10);

/// Finds out whether [`start`] would succeed, and leaves no mark.
pub(crate) fn check(config: &Config) -> Result<(), Error> {
    config.reports.check()?;
    recording::check(&config.reports)
}

/// Starts what `config` asks for, and returns the observers for every card.
pub(crate) fn start(config: &Config) -> Result<Vec<Arc<dyn Observer>>, Error> {
    let reports = &config.reports;
    reports.check()?;
    let mut observers: Vec<Arc<dyn Observer>> = vec![Arc::new(refusals::Keeper)];
    let by_default = recording::for_dry_run(reports).map_or(Backtraces::Off, |_| DRY_RUN_STACKS);
    stacks::set_backtraces(reports.backtraces.unwrap_or(by_default));
    observers.extend(recording::start(reports)?);
    exit::arrange(reports);
    Ok(observers)
}
