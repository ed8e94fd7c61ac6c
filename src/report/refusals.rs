//! Keeps the latest out-of-memory reports, since no framework's error can carry one.

use std::collections::VecDeque;
use std::thread::{self, ThreadId};
use std::time::{Duration, Instant};

use super::OutOfMemory;
use crate::books::Pool;
use crate::lanes::{Event, Observer};
use crate::runtime;
use crate::sync::{Mutex, Rank};

/// Enough for every thread of a busy server to come back for its own.
const KEPT_REPORTS: usize = 64;
/// A full server refuses request after request, and one report says it all.
const LOG_INTERVAL: Duration = Duration::from_secs(10);

static LATEST: Mutex<Latest> = Mutex::new(
    Rank::Leaf,
    Latest {
        reports: VecDeque::new(),
        logged: None,
    },
);

struct Latest {
    /// Newest first, and one for each thread and device.
    reports: VecDeque<(ThreadId, OutOfMemory)>,
    logged: Option<Instant>,
}

/// The newest report for `device`. One that this thread caused comes before any other.
pub(crate) fn latest(device: usize) -> Option<OutOfMemory> {
    let latest = LATEST.lock();
    let mut reports = latest
        .reports
        .iter()
        .filter(|(_, report)| report.device == device);
    let own = reports
        .clone()
        .find(|(thread, _)| *thread == thread::current().id());
    own.or_else(|| reports.next())
        .map(|(_, report)| report.clone())
}

pub(super) struct Keeper;

impl Observer for Keeper {
    fn observe(&self, device: usize, pool: &Pool, event: &Event) {
        let Event::OutOfMemory(shortage) = event else {
            return;
        };
        let Some(gpu) = runtime::enabled().and_then(|gpus| gpus.opened(device as i32)) else {
            return;
        };
        let report = OutOfMemory::examine(gpu.card(), pool, shortage);
        let this_thread = thread::current().id();
        let is_due = {
            let mut latest = LATEST.lock();
            latest
                .reports
                .retain(|(thread, old)| (*thread, old.device) != (this_thread, report.device));
            latest.reports.push_front((this_thread, report.clone()));
            latest.reports.truncate(KEPT_REPORTS);
            latest
                .logged
                .take_if(|logged| logged.elapsed() >= LOG_INTERVAL);
            let is_due = latest.logged.is_none();
            latest.logged.get_or_insert_with(Instant::now);
            is_due
        };
        log::log!(
            if is_due {
                log::Level::Error
            } else {
                log::Level::Debug
            },
            "{report}"
        );
    }

    fn needs_every_event(&self) -> bool {
        false
    }
}
