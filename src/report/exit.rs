//! What is written when the process ends. The driver may be gone by then, and is never called.
//!
//! A signal handler or a logger may call `exit` while its thread holds one of tallow's locks. That
//! thread then waits for no lock at all, since whoever holds another may be waiting for its own.

use std::panic::catch_unwind;
use std::process;
use std::sync::{Once, OnceLock};

use super::owners::{self, Table};
use super::recording;
use crate::card::Card;
use crate::config::Reports;
use crate::runtime;
use crate::shim;
use crate::sync::Inside;
use crate::{Bytes, Location};

/// The host's card, and the process that watches it. A forked child does not.
static HOST: OnceLock<(&'static Card, u32)> = OnceLock::new();

pub(super) fn include_host(card: &'static Card) {
    HOST.get_or_init(|| (card, process::id()));
}

pub(super) fn arrange(reports: &Reports) {
    extern "C" fn flush_recording() {
        let _ = catch_unwind(recording::finish);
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

/// Not through the logger: there may be none, or it may be what has called `exit`.
fn print_live_blocks() {
    if Inside::enter_first().is_none() {
        return shim::print_error(
            "what is live cannot be listed: the program exited inside an allocator call",
        );
    }
    let gpus = runtime::enabled().into_iter().flat_map(|gpus| gpus.cards());
    let gpus = gpus.map(|card| (Location::Cuda(card.ordinal()), card));
    let host = HOST.get().filter(|&&(_, watcher)| watcher == process::id());
    for (device, card) in gpus.chain(host.map(|&(card, _)| (Location::Host, card))) {
        let owners = owners::on(card);
        let bytes = Bytes(owners.iter().map(|owner| owner.bytes).sum());
        let text = match owners[..] {
            [] => format!("nothing is live on {device} at exit"),
            _ => format!(
                "{bytes} is still live on {device} at exit:{}",
                Table(&owners)
            ),
        };
        shim::print_error(&text);
    }
}
