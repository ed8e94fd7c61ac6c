//! Graph captures.
//!
//! While any capture is under way, each allocation and free asks its stream whether it takes part.
//! An allocation that does goes to the driver, which makes it a node of the graph. A block of
//! tallow's that is freed there may be used by every launch, so it waits for the graph's end.

#![allow(unsafe_code)]

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::streams::{self, KnownStream};
use super::{route, runtime};
use crate::backend::cuda::capture::{self, Capture};
use crate::backend::cuda::{Driver, LEGACY_STREAM, PER_THREAD_STREAM};
use crate::backend::{Outcome, Status};
use crate::pool::{Card, Patience, Timeline};
use crate::safeguard::Safeguard;
use crate::sync::Mutex;

/// Kernels may allocate in a graph behind tallow's back, so this share of a card is made free too.
const SHARE_FOR_GRAPHS: u64 = 4;

/// Held across the driver's begin and end, so that a listed capture is under way.
static UNDER_WAY: Mutex<Vec<Entry>> = Mutex::new(Vec::new());
/// The bytes allocated in captures since a graph was last instantiated.
static CAPTURED_BYTES: AtomicU64 = AtomicU64::new(0);

struct Entry {
    /// Unknown if the driver would not say.
    capture: Option<Capture>,
    /// The handle that began it, and the stream if tallow serves it.
    handle: usize,
    origin: Option<KnownStream>,
    /// Ends with the graph.
    graph: Option<Arc<Timeline>>,
    target: Target,
}

/// The graph that a capture fills.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Target {
    New,
    /// The program's, whose other nodes may run beside the captured ones.
    Given,
}

impl Entry {
    fn began_on(&self, timeline: &Arc<Timeline>) -> bool {
        self.origin
            .as_ref()
            .is_some_and(|origin| Arc::ptr_eq(&origin.timeline, timeline))
    }

    fn graph(&mut self, driver: &Driver) -> Option<Arc<Timeline>> {
        let capture = self.capture?;
        // SAFETY: a listed capture has not ended.
        let new = || Timeline::ending_with(unsafe { capture.fence(driver) });
        Some(Arc::clone(self.graph.get_or_insert_with(new)))
    }
}

/// # Safety
///
/// `stream` must be valid, and `call` must begin a capture on it.
pub(super) unsafe fn begin(
    stream: usize,
    target: Target,
    call: impl FnOnce() -> Outcome,
) -> Outcome {
    let driver = runtime::driver()?;
    forget_unseen_ends(driver);
    let origin = streams::find(driver, stream).ok().flatten();
    if let (Some(origin), Some(_)) = (&origin, runtime::active()) {
        // Its free blocks could not be fenced again until the capture has ended.
        origin.timeline.fence();
    }
    let mut under_way = UNDER_WAY.lock();
    capture::change(|count| call().map(|()| *count += 1))?;
    route::invalidate();
    // SAFETY: the caller vouches for the stream.
    let ask = || unsafe { Capture::of(driver, stream) };
    let entry = under_way.push_mut(Entry {
        capture: ask().or_else(|_| ask()).ok().flatten(),
        handle: stream,
        origin,
        graph: None,
        target,
    });
    if runtime::active().is_some() {
        // Now, since the graph's handle may not outlive a capture that is spoilt or abandoned.
        entry.graph(driver);
    }
    Ok(())
}

/// # Safety
///
/// As for `cuStreamEndCapture`.
pub(super) unsafe fn end(stream: usize, graph: *mut usize) -> Outcome {
    let driver = runtime::driver()?;
    let find = || streams::find(driver, stream);
    let known = find().or_else(|_| find()).ok().flatten();
    let mut under_way = UNDER_WAY.lock();
    let position = under_way
        .iter()
        .position(|entry| match (&entry.origin, &known) {
            (Some(_), Some(known)) => entry.began_on(&known.timeline),
            _ => entry.handle == stream,
        });
    let outcome = capture::change(|count| {
        // SAFETY: the caller's own call.
        let outcome = unsafe { driver.cuStreamEndCapture(stream, graph) };
        // A spoilt capture ends with an error; one that another thread must end goes on.
        // SAFETY: the caller vouches for the stream.
        let has_ended = outcome.is_ok() || unsafe { !capture::is_capturing(driver, stream) };
        if let Some(position) = position.filter(|_| has_ended) {
            under_way.remove(position);
            *count -= 1;
        }
        outcome
    });
    route::invalidate();
    outcome
}

/// Whether `capture` is known to fill a graph that the program gave.
pub(super) fn fills_given_graph(capture: Capture) -> bool {
    let is_it = |entry: &Entry| entry.capture.is_some_and(|listed| listed.id == capture.id);
    (UNDER_WAY.lock().iter()).any(|entry| is_it(entry) && entry.target == Target::Given)
}

/// If `stream` is in a capture that began out of sight, expects more of those from now on.
///
/// # Safety
///
/// `stream` must be valid.
pub(super) unsafe fn notice(driver: &Driver, stream: usize) {
    // SAFETY: the caller vouches for the stream.
    if !capture::may_be_under_way() && matches!(unsafe { Capture::of(driver, stream) }, Ok(Some(_)))
    {
        log::warn!("a graph capture began out of tallow's sight: remove `captures:hooked`");
        capture::expect_unseen();
        route::invalidate();
    }
}

/// Forgets the captures whose streams have gone, such as the one that is being `destroyed`.
pub(super) fn forget_ended(destroyed: Option<usize>) {
    let has_ended = |entry: &mut Entry| match &entry.origin {
        Some(origin) => origin.timeline.is_closed() || origin.context.has_ended(),
        None => Some(entry.handle) == destroyed,
    };
    let ended = UNDER_WAY.lock().extract_if(.., has_ended).count();
    if ended > 0 {
        capture::change(|count| *count -= ended);
        route::invalidate();
    }
}

/// Forgets the captures that the runtime or a library has ended out of sight.
pub(super) fn forget_unseen_ends(driver: &Driver) {
    if capture::state() != capture::Capturing::Yes {
        return;
    }
    let has_ended = |entry: &mut Entry| {
        let Some(origin) = (entry.origin.as_ref()).filter(|origin| !origin.timeline.is_closed())
        else {
            return false;
        };
        // The legacy stream answers for each thread's own, which no other thread can name.
        let stream = match entry.handle {
            PER_THREAD_STREAM => LEGACY_STREAM,
            handle => handle,
        };
        // SAFETY: a stream is closed before it is destroyed, and its entry goes in between.
        let ask = || Ok(unsafe { capture::is_capturing(driver, stream) });
        origin.context.run(ask) == Ok(false)
    };
    let ended = UNDER_WAY.lock().extract_if(.., has_ended).count();
    if ended > 0 {
        capture::change(|count| *count -= ended);
        route::invalidate();
    }
}

/// The graphs being captured on `stream`, or on the stream that allocated the block at `address`.
///
/// # Safety
///
/// `stream` must be valid.
pub(super) unsafe fn graphs_using(
    driver: &Driver,
    card: &Card,
    address: u64,
    stream: Option<usize>,
) -> Outcome<Vec<Arc<Timeline>>> {
    if !capture::may_be_under_way() || !Safeguard::GraphLifetime.is_on() {
        return Ok(Vec::new());
    }
    forget_unseen_ends(driver);
    let owner = card.stream_of(address);
    let mut under_way = UNDER_WAY.lock();
    let own = match stream {
        None | Some(LEGACY_STREAM) => None,
        Some(PER_THREAD_STREAM) if driver.current_device().is_err() => None,
        // SAFETY: the caller vouches for the stream.
        Some(stream) => match unsafe { Capture::of(driver, stream) } {
            Err(Status::DEINITIALIZED) => None,
            capture => capture?,
        },
    };
    let is_own = |entry: &Entry| own.is_some() && entry.capture.map(|c| c.id) == own.map(|c| c.id);
    let unlisted = own.filter(|_| !under_way.iter().any(is_own));
    // SAFETY: the caller's stream takes part in it, so it has not ended.
    let unlisted = unlisted.map(|capture| Timeline::ending_with(unsafe { capture.fence(driver) }));
    let listed = under_way
        .iter_mut()
        .filter(|entry| is_own(entry) || owner.as_ref().is_some_and(|owner| entry.began_on(owner)))
        .filter_map(|entry| entry.graph(driver));
    Ok(listed.chain(unlisted).collect())
}

pub(super) fn count_allocation(bytes: u64) {
    let add = |sum: u64| Some(sum.saturating_add(bytes));
    let _ = CAPTURED_BYTES.fetch_update(Relaxed, Relaxed, add);
}

/// Makes `call`, which instantiates a graph. Its launches may not come through the hook, so idle
/// pages make way now if its card is short of room.
pub(super) fn instantiate(call: impl FnOnce() -> Outcome) -> Outcome {
    let driver = runtime::driver()?;
    let gpu =
        runtime::active().and_then(|runtime| runtime.opened_gpu(driver.current_device().ok()?));
    if let Some(card) = gpu.map(|gpu| &gpu.card) {
        let unseen = card.abilities().capacity / SHARE_FOR_GRAPHS;
        let bytes = CAPTURED_BYTES.swap(0, Relaxed).saturating_add(unseen);
        // The graph may well fit without.
        let _ = card.make_way(bytes, Patience::Brief);
    }
    call()
}
