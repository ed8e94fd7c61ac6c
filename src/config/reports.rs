//! The settings that say what tallow writes down.

use std::num::NonZeroUsize;
use std::path::PathBuf;

use super::{Config, ConfigError};

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Reports {
    pub(crate) trace: Option<PathBuf>,
    pub(crate) trace_ring: Option<NonZeroUsize>,
    pub(crate) backtraces: bool,
    pub(crate) live_at_exit: bool,
}

impl Config {
    /// With `true` the driver allocates as it would without tallow, which only keeps figures,
    /// traces and out-of-memory reports. Limits and pools then have no effect.
    pub fn observe_only(mut self, observe_only: bool) -> Self {
        self.observe_only = observe_only;
        self
    }

    /// Records every allocation and free in this file, for `tallow report`, `replay` and `export`.
    /// `{pid}` in its name becomes the process id.
    pub fn trace(mut self, path: impl Into<PathBuf>) -> Self {
        self.reports.trace = Some(path.into());
        self
    }

    /// Keeps only the latest `events` of the [trace](Self::trace), in memory, and writes the file
    /// when an allocation fails. With 0, the default, all are written as they happen.
    pub fn trace_ring(mut self, events: usize) -> Self {
        self.reports.trace_ring = NonZeroUsize::new(events);
        self
    }

    /// Whether to keep the call stack of every block, for reports and traces. It is slow,
    /// and for GPUs only.
    pub fn backtraces(mut self, backtraces: bool) -> Self {
        self.reports.backtraces = backtraces;
        self
    }

    /// Whether to list on standard error what is still live when the process exits.
    pub fn live_at_exit(mut self, list: bool) -> Self {
        self.reports.live_at_exit = list;
        self
    }
}

impl Reports {
    pub(crate) fn check(&self) -> Result<(), ConfigError> {
        if self.trace_ring.is_some() && self.trace.is_none() {
            return Err(ConfigError(
                "trace_ring needs a file to write to: add trace:FILE".into(),
            ));
        }
        Ok(())
    }
}

pub(super) fn path(text: &str) -> Result<&str, String> {
    Some(text)
        .filter(|text| !text.is_empty())
        .ok_or_else(|| "it needs the name of a file".into())
}

pub(super) fn count(text: &str) -> Result<usize, String> {
    text.parse()
        .map_err(|_| format!("{text:?} is not a whole number"))
}
