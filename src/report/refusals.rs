//! Keeps the latest out-of-memory reports, since no framework's error can carry one.

use std::collections::VecDeque;
use std::thread::{self, ThreadId};
use std::time::{Duration, Instant};

use super::OutOfMemory;
use crate::books::Pool;
use crate::lanes::{Event, Observer};
use crate::sync::{Mutex, Rank};
use crate::{runtime, shim};

/// Enough for every thread of a busy server to come back for its own.
const KEPT_REPORTS: usize = 64;
/// A full server refuses request after request, and one report says it all.
const LOG_INTERVAL: Duration = Duration::from_secs(10);

static LATEST: Mutex<Latest> = Mutex::new(
    Rank::Leaf,
    Latest {
        reports: VecDeque::new(),
        failed: None,
        logged: None,
    },
);

struct Latest {
    /// Newest first, and one for each thread and device.
    reports: VecDeque<(ThreadId, OutOfMemory)>,
    /// When the newest was made.
    failed: Option<Instant>,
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

/// The newest report of all, and its age.
pub(crate) fn newest() -> Option<(OutOfMemory, Duration)> {
    let latest = LATEST.lock();
    Some((latest.reports.front()?.1.clone(), latest.failed?.elapsed()))
}

pub(super) struct Keeper;

impl Observer for Keeper {
    fn observe(&self, device: usize, pool: &Pool, event: &Event) {
        let Event::OutOfMemory(shortage) = event else {
            return;
        };
        let opened = runtime::enabled().and_then(|gpus| Some((gpus, gpus.opened(device as i32)?)));
        let Some((gpus, gpu)) = opened else {
            return;
        };
        let report = OutOfMemory::examine(gpus, gpu.card(), pool, shortage);
        let this_thread = thread::current().id();
        let (is_first, is_due) = {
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
            (latest.failed.replace(Instant::now()).is_none(), is_due)
        };
        // Without a logger, the program would end on the driver's bare code.
        if is_first && log::max_level() == log::LevelFilter::Off {
            shim::print_error(&report.to_string());
        }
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
