//! Counts calls, prices them, and fails those that a test has chosen.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crate::Result;
use crate::protocol::{Code, MIB, base_name};

/// An exported function.
pub struct Site {
    pub name: &'static str,
    /// Whether stream 0 means the per-thread stream here.
    pub per_thread: bool,
    /// Atomic only so that it can be a static: the driver's lock guards it.
    count: AtomicU64,
}

impl Site {
    pub const fn new(name: &'static str) -> Self {
        Self {
            name,
            per_thread: matches!(name.as_bytes(), [.., b'_', b'p', b't', _, _]),
            count: AtomicU64::new(0),
        }
    }
}

/// Stands for the test or allocator when it talks to the simulator itself.
pub static CONTROL: Site = Site::new("simulator");

/// A function that can be answered from a thread's memo. Its value is its place in [`QUICK`].
#[derive(Clone, Copy)]
pub enum Quick {
    Current,
    ContextId,
    IsCapturing,
    IsCapturingPerThread,
    StreamId,
    StreamIdPerThread,
    ExchangeMode,
}

pub static QUICK: [Site; 7] = [
    Site::new("cuCtxGetCurrent"),
    Site::new("cuCtxGetId"),
    Site::new("cuStreamIsCapturing"),
    Site::new("cuStreamIsCapturing_ptsz"),
    Site::new("cuStreamGetId"),
    Site::new("cuStreamGetId_ptsz"),
    Site::new("cuThreadExchangeStreamCaptureMode"),
];

/// A failure that a test has asked for.
pub struct Failure {
    /// The function to fail, or any.
    pub name: Option<String>,
    /// The number of matching calls up to the one that fails, or `None` to fail them all.
    pub countdown: Option<u64>,
    pub code: Code,
}

/// A step in a page's life. Its value is its column in [`COSTS`].
#[derive(Clone, Copy)]
pub enum Step {
    Create,
    Map,
    SetAccess,
    Unmap,
    Release,
}

/// Published median microseconds of each step on an H100, by the page's size.
const COSTS: [(u64, [f64; 5]); 3] = [
    (2 * MIB, [9.8, 0.43, 77.0, 36.0, 36.0]),
    (64 * MIB, [11.0, 0.45, 77.0, 36.0, 49.0]),
    (256 * MIB, [15.0, 0.47, 98.0, 37.0, 91.0]),
];

pub struct Calls {
    pub current: &'static Site,
    pub failures: Vec<Failure>,
    pub injected: u64,
    pub host_waits: u64,
    pub bytes_uploaded: u64,
    pub modelled_microseconds: f64,
    seen: Vec<&'static Site>,
}

impl Default for Calls {
    fn default() -> Self {
        Self {
            current: &CONTROL,
            failures: Vec::new(),
            injected: 0,
            host_waits: 0,
            bytes_uploaded: 0,
            modelled_microseconds: 0.0,
            seen: Vec::new(),
        }
    }
}

impl Calls {
    pub fn count(&mut self, site: &'static Site, calls: u64) {
        let before = site.count.load(Relaxed);
        if before == 0 {
            self.seen.push(site);
        }
        site.count.store(before + calls, Relaxed);
    }

    pub fn counts(&self) -> impl Iterator<Item = (&'static str, u64)> {
        self.seen.iter().map(|s| (s.name, s.count.load(Relaxed)))
    }

    /// Fails the call in progress if its turn has come.
    pub fn inject(&mut self) -> Result {
        if self.failures.is_empty() {
            return Ok(());
        }
        let name = base_name(self.current.name);
        let mut result = Ok(());
        self.failures.retain_mut(|failure| {
            if failure.name.as_deref().is_some_and(|own| own != name) {
                return true;
            }
            failure.countdown = failure.countdown.map(|calls| calls - 1);
            if matches!(failure.countdown, None | Some(0)) {
                result = Err(failure.code);
            }
            failure.countdown != Some(0)
        });
        self.injected += u64::from(result.is_err());
        result
    }

    /// Adds the time of `steps` on one page, along the line through the nearest two rows.
    pub fn price(&mut self, steps: &[Step], bytes: u64) {
        let row = usize::from(bytes > COSTS[1].0);
        let ((small, low), (large, high)) = (COSTS[row], COSTS[row + 1]);
        let share = bytes.saturating_sub(small) as f64 / (large - small) as f64;
        for &step in steps {
            let (low, high) = (low[step as usize], high[step as usize]);
            self.modelled_microseconds += low + (high - low) * share;
        }
    }
}
