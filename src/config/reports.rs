//! The settings that say what tallow writes down.

use std::fmt;
use std::num::NonZeroUsize;
use std::path::PathBuf;

use super::{Config, ConfigError, switch};
use crate::parse_size;

/// Which blocks keep the call stack that allocated them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Backtraces {
    /// None.
    Off,
    /// As many as take under a hundredth of the program's time, each with a chance that goes by its
    /// size. Reports estimate the rest from those.
    Sampled,
    /// On average one in so many bytes, and so every block of at least that size.
    Every(u64),
    /// All, which is slow.
    All,
}

impl From<bool> for Backtraces {
    fn from(all: bool) -> Self {
        if all { Self::All } else { Self::Off }
    }
}

/// As in `TALLOW_CONF`.
impl fmt::Display for Backtraces {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Off => f.write_str("false"),
            Self::Sampled => f.write_str("sampled"),
            Self::Every(bytes) => bytes.fmt(f),
            Self::All => f.write_str("true"),
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Reports {
    pub(crate) trace: Option<PathBuf>,
    pub(crate) trace_ring: Option<NonZeroUsize>,
    /// `None` leaves it to whether this is a dry run.
    pub(crate) backtraces: Option<Backtraces>,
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

    /// Which blocks keep their call stacks, so that reports and traces name the program's own
    /// functions: with `true`, all. It is for GPUs only.
    pub fn backtraces(mut self, backtraces: impl Into<Backtraces>) -> Self {
        self.reports.backtraces = Some(backtraces.into());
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

/// Reads a value of the setting.
pub fn parse_backtraces(text: &str) -> Result<Backtraces, String> {
    if text.eq_ignore_ascii_case("sampled") {
        return Ok(Backtraces::Sampled);
    }
    let every = |_| parse_size(text).map(Backtraces::Every);
    let understood = switch(text).map(Backtraces::from).or_else(every);
    match understood {
        Ok(Backtraces::Every(0)) | Err(_) => Err(format!(
            "{text:?} is not one of true, false, sampled, or a size above 0"
        )),
        Ok(backtraces) => Ok(backtraces),
    }
}

pub(super) fn count(text: &str) -> Result<usize, String> {
    text.parse()
        .map_err(|_| format!("{text:?} is not a whole number"))
}
