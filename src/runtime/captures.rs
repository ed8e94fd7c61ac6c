//! The graph captures that are under way.
//!
//! An allocation that takes part in one goes to the driver, which makes it a node of the graph. A
//! block of tallow's that is freed there may be used by every launch, so it waits for the graph's end.

#![allow(unsafe_code)]

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use super::streams::KnownStream;
use super::watched::{Generation, Watched};
use crate::backend::cuda::capture::{self, Capture, Capturing};
use crate::backend::cuda::{Driver, LEGACY_STREAM, NamedStream, PER_THREAD_STREAM};
use crate::backend::{Outcome, Status};
use crate::order::Timeline;
use crate::sync::Rank;

pub(super) struct CaptureList {
    /// Locked across the driver's begin and end, so that a listed capture is under way.
    entries: Watched<Vec<Entry>>,
    /// The bytes allocated in captures since a graph was last instantiated.
    bytes: AtomicU64,
}

struct Entry {
    /// Unknown if the driver would not say.
    capture: Option<Capture>,
    /// The handle that began it, and the stream if tallow serves it.
    handle: usize,
    origin: Option<KnownStream>,
    /// Ends with the graph.
    graph: OnceLock<Arc<Timeline>>,
    target: Target,
}

/// The graph that a capture fills.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Target {
    New,
    /// The program's, whose other nodes may run beside the captured ones.
    Given,
}

impl Entry {
    fn is(&self, capture: Capture) -> bool {
        self.capture.is_some_and(|own| own.id == capture.id)
    }

    fn began_on(&self, timeline: &Arc<Timeline>) -> bool {
        (self.origin.as_ref()).is_some_and(|origin| Arc::ptr_eq(&origin.timeline, timeline))
    }

    fn graph(&self, driver: &Driver) -> Option<Arc<Timeline>> {
        let capture = self.capture?;
        // SAFETY: a listed capture has not ended.
        let new = || Timeline::ending_with(unsafe { capture.fence(driver) });
        Some(Arc::clone(self.graph.get_or_init(new)))
    }
}

impl CaptureList {
    pub(super) fn new(generation: &Arc<Generation>) -> Self {
        Self {
            entries: Watched::new(Rank::Captures, generation),
            bytes: AtomicU64::new(0),
        }
    }

    /// Makes `call`, which begins a capture on `stream`. If tallow `is_serving`, it follows the graph.
    pub(super) fn begin(
        &self,
        driver: &Driver,
        (stream, origin): (NamedStream, Option<KnownStream>),
        target: Target,
        is_serving: bool,
        call: impl FnOnce() -> Outcome,
    ) -> Outcome {
        self.forget_unseen_ends(driver);
        self.entries.update(|entries| {
            capture::change(|count| call().map(|()| *count += 1))?;
            let capture = stream.capture(driver).or_else(|_| stream.capture(driver));
            let entry = entries.push_mut(Entry {
                capture: capture.ok().flatten(),
                handle: stream.handle(),
                origin,
                graph: OnceLock::new(),
                target,
            });
            // Now, since the graph's handle may not outlive a capture that is spoilt or abandoned.
            is_serving.then(|| entry.graph(driver));
            Ok(())
        })
    }

    /// Makes `call`, which ends the capture on `stream`.
    pub(super) fn end(
        &self,
        driver: &Driver,
        (stream, known): (NamedStream, Option<KnownStream>),
        call: impl FnOnce() -> Outcome,
    ) -> Outcome {
        let is_it = |entry: &Entry| match (&entry.origin, &known) {
            (Some(_), Some(known)) => entry.began_on(&known.timeline),
            _ => entry.handle == stream.handle(),
        };
        self.entries.update(|entries| {
            capture::change(|count| {
                let outcome = call();
                // A spoilt capture ends with an error; one that another thread must end goes on.
                let has_ended = outcome.is_ok() || !stream.is_capturing(driver);
                if let Some(position) = entries.iter().position(is_it).filter(|_| has_ended) {
                    entries.remove(position);
                    *count -= 1;
                }
                outcome
            })
        })
    }

    /// Whether `capture` is known to fill a graph that the program gave.
    pub(super) fn fills_given_graph(&self, capture: Capture) -> bool {
        (self.entries.read().iter()).any(|entry| entry.is(capture) && entry.target == Target::Given)
    }

    /// If `stream` is in a capture that began out of sight, expects more of those from now on.
    pub(super) fn notice_unseen(&self, driver: &Driver, stream: NamedStream) {
        if !capture::may_be_under_way() && matches!(stream.capture(driver), Ok(Some(_))) {
            log::warn!("a graph capture began out of tallow's sight: remove `captures:hooked`");
            self.entries.update(|_| capture::expect_unseen());
        }
    }

    /// Forgets the captures whose streams have gone, such as the one that is being `destroyed`.
    pub(super) fn forget_ended(&self, destroyed: Option<usize>) {
        self.forget(|entry| match &entry.origin {
            Some(origin) => origin.timeline.is_closed() || origin.context.has_ended(),
            None => Some(entry.handle) == destroyed,
        });
    }

    /// Forgets the captures that the CUDA runtime or a library has ended out of sight.
    fn forget_unseen_ends(&self, driver: &Driver) {
        self.forget(|entry| {
            let Some(origin) = entry.origin.as_ref().filter(|o| !o.timeline.is_closed()) else {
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
        });
    }

    fn forget(&self, has_ended: impl Fn(&Entry) -> bool) {
        if capture::state() == Capturing::Yes && self.entries.read().iter().any(&has_ended) {
            self.entries.update(|entries| {
                let ended = entries.extract_if(.., |entry| has_ended(entry)).count();
                capture::change(|count| *count -= ended);
            });
        }
    }

    /// The graph that is being captured on `stream`, and the one on a block's `allocator`.
    pub(super) fn graphs_on(
        &self,
        driver: &Driver,
        stream: Option<NamedStream>,
        allocator: Option<Arc<Timeline>>,
    ) -> Outcome<[Option<Arc<Timeline>>; 2]> {
        self.forget_unseen_ends(driver);
        let entries = self.entries.read();
        let own = match stream {
            None | Some(NamedStream::LEGACY) => None,
            Some(NamedStream::PER_THREAD) if driver.current_device().is_err() => None,
            Some(stream) => match stream.capture(driver) {
                Err(Status::DEINITIALIZED) => None,
                capture => capture?,
            },
        };
        let own = own.and_then(|own| match entries.iter().find(|entry| entry.is(own)) {
            Some(entry) => entry.graph(driver),
            // SAFETY: the caller's stream takes part in it, so it has not ended.
            None => Some(Timeline::ending_with(unsafe { own.fence(driver) })),
        });
        let began_there = |it| entries.iter().find(|entry| entry.began_on(&it));
        let of_allocator = allocator.and_then(began_there);
        Ok([own, of_allocator.and_then(|entry| entry.graph(driver))])
    }

    pub(super) fn count_allocation(&self, bytes: u64) {
        (self.bytes).update(Relaxed, Relaxed, |sum| sum.saturating_add(bytes));
    }

    /// The bytes that have been counted since the last call.
    pub(super) fn take_bytes(&self) -> u64 {
        self.bytes.swap(0, Relaxed)
    }
}
