//! The state of a device's memory at one moment, and the difference between two.

use std::fmt;

use super::owners::{self, Owner, Table};
use crate::card::Card;
use crate::{Breakdown, Bytes, Stats};

/// A device's figures and owners at one moment. It prints as a summary table.
///
/// ```no_run
/// # fn serve_a_request() {}
/// let device = tallow::device(0)?;
/// let before = device.snapshot();
/// serve_a_request();
/// println!("{}", device.snapshot().since(&before));
/// # Ok::<(), tallow::Error>(())
/// ```
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct Snapshot {
    /// Levels, peaks and reuse.
    pub stats: Stats,
    /// What the reserved bytes are doing.
    pub breakdown: Breakdown,
    /// Who holds the live blocks, largest first.
    pub owners: Vec<Owner>,
}

/// How the owners changed between two snapshots. Each one's figures are differences.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct Diff {
    /// Those that hold more, by the most first. A leak is among them every time.
    pub grown: Vec<Owner>,
    /// Those that hold less, by the most first.
    pub shrunk: Vec<Owner>,
}

impl Snapshot {
    pub(crate) fn of(card: &Card) -> Self {
        Self {
            stats: card.stats(None),
            breakdown: card.lanes().breakdown(None),
            owners: owners::on(card),
        }
    }

    /// What has changed since `earlier`.
    pub fn since(&self, earlier: &Self) -> Diff {
        diff_of_owners(&earlier.owners, &self.owners)
    }
}

/// [`Snapshot::since`], for owners that another process has told of.
pub fn diff_of_owners(earlier: &[Owner], later: &[Owner]) -> Diff {
    Diff {
        grown: owners::excess(later, earlier),
        shrunk: owners::excess(earlier, later),
    }
}

/// One line of a table of sizes, begun with a line break.
pub(super) fn write_row(f: &mut fmt::Formatter<'_>, bytes: u64, meaning: &str) -> fmt::Result {
    write!(f, "\n  {:>11}  {meaning}", Bytes(bytes))
}

impl fmt::Display for Breakdown {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Of {} reserved:", Bytes(self.reserved))?;
        write_row(f, self.live, "live")?;
        write_row(f, self.rounding, "rounding")?;
        write_row(f, self.stranded, "cached, stranded on partly used pages")?;
        write_row(f, self.waiting, "cached, waiting for a stream")?;
        write_row(f, self.idle, "cached, idle")
    }
}

impl fmt::Display for Snapshot {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.stats)?;
        if self.breakdown.reserved > 0 {
            write!(f, "\n{}", self.breakdown)?;
        }
        if !self.owners.is_empty() {
            write!(f, "\nLargest owners:{}", Table(&self.owners))?;
        }
        Ok(())
    }
}

impl fmt::Display for Diff {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (grown, shrunk) = (Table(&self.grown), Table(&self.shrunk));
        match (self.grown.is_empty(), self.shrunk.is_empty()) {
            (true, true) => write!(f, "Every owner holds as much as before."),
            (false, true) => write!(f, "Grown by:{grown}"),
            (true, false) => write!(f, "Shrunk by:{shrunk}"),
            (false, false) => write!(f, "Grown by:{grown}\nShrunk by:{shrunk}"),
        }
    }
}
