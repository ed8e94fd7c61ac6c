//! Recordings and the list at exit, for the CPU.
//!
//! They begin when the program opens the CPU as a device, so that the trace of a program that
//! computes on a GPU is not filled with its host buffers. There are no backtraces: the standard
//! library allocates under the lock that capturing one takes.

use once_cell::sync::OnceCell;

use super::{exit, recording};
use crate::card::Card;
use crate::{Config, Error};

static WATCHED: OnceCell<()> = OnceCell::new();

/// Starts what `TALLOW_CONF` asks for. Only the first success does anything.
pub(crate) fn watch(card: &'static Card) -> Result<(), Error> {
    let start = || {
        let reports = Config::default().with_environment()?.reports;
        reports.check()?;
        if let Some(recorder) = recording::start(&reports)? {
            let _mapper = card.supply().mapper();
            card.lanes().add_late_observer(recorder);
        }
        exit::include_host(card);
        exit::arrange(&reports);
        Ok(())
    };
    WATCHED.get_or_try_init(start).copied()
}
