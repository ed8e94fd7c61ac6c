//! The identity and settings of a pool. Its figures are in the ledger, its memory in its lanes.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

pub(crate) struct Pool {
    id: u64,
    name: Box<str>,
    is_default: bool,
    limit: AtomicU64,
    release_threshold: AtomicU64,
    /// Nothing more will be allocated from it, so its idle pages are of no use to it.
    retired: AtomicBool,
    /// The bytes of the pool that it is going to be merged with.
    merges_with: AtomicU64,
    /// The pool of host pages that takes whatever passes its limit.
    excess: OnceLock<Arc<Pool>>,
    /// Its allocations and frees when the cache was last looked over.
    operations: AtomicU64,
}

impl Pool {
    pub(crate) fn new(name: &str) -> Arc<Self> {
        Self::with(name, false)
    }

    /// The pool that serves a card where the program has chosen no other.
    pub(crate) fn new_default() -> Arc<Self> {
        Self::with("default", true)
    }

    fn with(name: &str, is_default: bool) -> Arc<Self> {
        static NEXT_ID: AtomicU64 = AtomicU64::new(1);
        Arc::new(Self {
            id: NEXT_ID.fetch_add(1, Relaxed),
            name: name.into(),
            is_default,
            limit: AtomicU64::new(u64::MAX),
            release_threshold: AtomicU64::new(u64::MAX),
            retired: AtomicBool::new(false),
            merges_with: AtomicU64::new(0),
            excess: OnceLock::new(),
            operations: AtomicU64::new(0),
        })
    }

    /// Never 0, and never repeats.
    pub(crate) fn id(&self) -> u64 {
        self.id
    }

    pub(crate) fn name(&self) -> &str {
        &self.name
    }

    pub(crate) fn lasting_name(&self) -> &'static str {
        super::names::lasting(&self.name)
    }

    pub(crate) fn is_default(&self) -> bool {
        self.is_default
    }

    /// The most bytes that it may reserve.
    pub(crate) fn limit(&self) -> u64 {
        self.limit.load(Relaxed)
    }

    pub(crate) fn set_limit(&self, bytes: u64) {
        self.limit.store(bytes, Relaxed);
    }

    /// Idle pages beyond this many reserved bytes go back when the host waits for a stream.
    pub(crate) fn release_threshold(&self) -> u64 {
        self.release_threshold.load(Relaxed)
    }

    pub(crate) fn set_release_threshold(&self, bytes: u64) {
        self.release_threshold.store(bytes, Relaxed);
    }

    /// The same, if it has one. A retired pool keeps nothing.
    pub(crate) fn threshold_in_force(&self) -> Option<u64> {
        match self.is_retired() {
            true => Some(0),
            false => Some(self.release_threshold()).filter(|&bytes| bytes != u64::MAX),
        }
    }

    pub(crate) fn merges_with(&self) -> u64 {
        self.merges_with.load(Relaxed)
    }

    pub(crate) fn set_merges_with(&self, bytes: u64) {
        self.merges_with.store(bytes, Relaxed);
    }

    pub(crate) fn excess(&self) -> Option<&Arc<Pool>> {
        self.excess.get()
    }

    /// Only the first call counts.
    pub(crate) fn send_excess_to(&self, on_host: &Arc<Pool>) {
        self.excess.get_or_init(|| Arc::clone(on_host));
    }

    /// Whether it has been used since the last call, given its `operations` so far.
    pub(crate) fn note_operations(&self, operations: u64) -> bool {
        self.operations.swap(operations, Relaxed) != operations
    }

    pub(crate) fn is_retired(&self) -> bool {
        self.retired.load(Relaxed)
    }

    pub(crate) fn retire(&self) {
        self.retired.store(true, Relaxed);
    }
}
