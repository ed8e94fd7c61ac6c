//! What is written when the process ends. The driver may be gone by then, and is never called.

use std::io::Write;
use std::panic::catch_unwind;
use std::sync::Once;

use super::owners::{self, Table};
use super::{host, recording};
use crate::config::Reports;
use crate::hook::runtime;
use crate::shim;
use crate::{Bytes, Location};

pub(super) fn arrange(reports: &Reports) {
    extern "C" fn flush_recording() {
        let _ = catch_unwind(recording::flush);
    }
    extern "C" fn list_live_blocks() {
        let _ = catch_unwind(print_live_blocks);
    }
    static FLUSH: Once = Once::new();
    static LIST: Once = Once::new();
    if reports.trace.is_some() {
        FLUSH.call_once(|| shim::on_exit(flush_recording));
    }
    if reports.live_at_exit {
        LIST.call_once(|| shim::on_exit(list_live_blocks));
    }
}

/// It was asked for, so it goes to standard error whether or not there is a logger.
fn print_live_blocks() {
    let gpus = runtime::watching()
        .into_iter()
        .flat_map(|runtime| runtime.opened_gpus());
    let gpus = gpus.map(|gpu| (Location::Cuda(gpu.card.ordinal()), &gpu.card));
    for (device, card) in gpus.chain(host::watched().map(|card| (Location::Host, card))) {
        let owners = owners::on(card);
        let bytes = Bytes(owners.iter().map(|owner| owner.bytes).sum());
        let text = match owners[..] {
            [] => format!("tallow: nothing is live on {device} at exit"),
            _ => format!(
                "tallow: {bytes} is still live on {device} at exit:{}",
                Table(&owners)
            ),
        };
        let _ = writeln!(std::io::stderr(), "{text}");
    }
}
