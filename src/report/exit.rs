//! What is written when the process ends. The driver may be gone by then, and is never called.

use std::io::Write;
use std::panic::catch_unwind;

use super::owners::{self, Table};
use super::{recording, system};
use crate::Bytes;
use crate::config::Reports;
use crate::hook::runtime;

pub(super) fn arrange(reports: &Reports) {
    extern "C" fn flush_recording() {
        let _ = catch_unwind(recording::flush);
    }
    extern "C" fn list_live_blocks() {
        let _ = catch_unwind(print_live_blocks);
    }
    if reports.trace.is_some() {
        system::at_exit(flush_recording);
    }
    if reports.live_at_exit {
        system::at_exit(list_live_blocks);
    }
}

/// It was asked for, so it goes to standard error whether or not there is a logger.
fn print_live_blocks() {
    for gpu in runtime::watching()
        .into_iter()
        .flat_map(|runtime| runtime.opened_gpus())
    {
        let (ordinal, owners) = (gpu.card.ordinal(), owners::on(&gpu.card));
        let bytes = Bytes(owners.iter().map(|owner| owner.bytes).sum());
        let text = match owners[..] {
            [] => format!("tallow: nothing is live on GPU {ordinal} at exit"),
            _ => format!(
                "tallow: {bytes} is still live on GPU {ordinal} at exit:{}",
                Table(&owners)
            ),
        };
        let _ = writeln!(std::io::stderr(), "{text}");
    }
}
