//! Recordings and the list at exit, for the CPU.
//!
//! They begin when the program opens the CPU as a device, so that the trace of a program that
//! computes on a GPU is not filled with its host buffers. There are no backtraces: the standard
//! library allocates under the lock that capturing one takes.

use std::process;

use once_cell::sync::OnceCell;

use super::{exit, recording};
use crate::pool::Card;
use crate::{Config, Error};

/// With the id of the process that began to watch it.
static WATCHED: OnceCell<(&'static Card, u32)> = OnceCell::new();

/// Starts what `TALLOW_CONF` asks for. Only the first success does anything.
pub(crate) fn watch(card: &'static Card) -> Result<(), Error> {
    let start = || {
        let reports = Config::default().with_environment()?.reports;
        reports.check()?;
        if let Some(recorder) = recording::start(&reports)? {
            card.add_late_observer(recorder);
        }
        exit::arrange(&reports);
        Ok((card, process::id()))
    };
    WATCHED.get_or_try_init(start).map(drop)
}

/// The host's card, unless it is not watched or this is a forked child.
pub(super) fn watched() -> Option<&'static Card> {
    let &(card, watcher) = WATCHED.get()?;
    (watcher == process::id()).then_some(card)
}
