//! Figures, peaks and limits. Nothing here knows an address.
//!
//! Each lane keeps [`Counters`] under its own lock. The [`Ledger`] adds them up into the
//! [`Figures`] of the card and of each [`Pool`].

mod counters;
mod figures;
mod ledger;
mod limit;
mod names;
mod pool;
mod stats;

pub(crate) use counters::{Counters, Levels};
pub(crate) use figures::{Entry, Figures};
pub(crate) use ledger::{Counted, Ledger};
pub(crate) use limit::Limit;
pub(crate) use pool::Pool;
pub use stats::{Breakdown, Gauge, MemoryInfo, Reuse, Shortage, Stats};
