//! Which stream a handle means.
//!
//! The driver gives a destroyed stream's handle to the next new one, so tallow serves only the
//! default streams and those whose creation it saw, and checks the id of a created one at each use.

#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::panic::catch_unwind;
use std::sync::Arc;

use super::Runtime;
use super::watched::{Generation, Watched};
use crate::backend::Outcome;
use crate::backend::cuda::{
    Context, CudaStream, Driver, LEGACY_STREAM, NamedStream, PER_THREAD_STREAM, this_thread,
};
use crate::order::{BlockingStreams, Timeline};
use crate::safeguard::Safeguard;
use crate::sync::{Inside, Rank};

pub(crate) struct Streams {
    known: Watched<BTreeMap<Key, KnownStream>>,
    blocking: BlockingStreams,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Key {
    Created { handle: usize },
    Legacy { context: u64 },
    PerThread { context: u64, thread: u64 },
}

#[derive(Clone)]
pub(crate) struct KnownStream {
    pub(crate) context: Arc<Context>,
    pub(crate) timeline: Arc<Timeline>,
    /// The driver's id of a created stream.
    pub(super) id: Option<u64>,
}

/// What tallow learns of a stream as it is created.
#[derive(Clone, Copy)]
pub(super) struct Created {
    pub(super) id: u64,
    pub(super) is_blocking: bool,
}

impl Created {
    /// `stream` must not be capturing.
    pub(super) fn of(driver: &Driver, stream: NamedStream) -> Outcome<Self> {
        let (id, is_blocking) = (stream.id(driver)?, stream.is_blocking(driver)?);
        Ok(Self { id, is_blocking })
    }
}

impl KnownStream {
    /// # Safety
    ///
    /// `handle` must be a stream of `context` until the timeline is closed or the context ends.
    pub(super) unsafe fn new(
        context: &Arc<Context>,
        handle: usize,
        created: Option<Created>,
    ) -> Self {
        let is_blocking = created.is_some_and(|created| created.is_blocking);
        // SAFETY: the caller vouches for the handle.
        let stream = unsafe { CudaStream::new(Arc::clone(context), handle, is_blocking) };
        Self {
            context: Arc::clone(context),
            timeline: Timeline::new(stream),
            id: created.map(|created| created.id),
        }
    }
}

impl Streams {
    pub(super) fn new(generation: &Arc<Generation>) -> Self {
        Self {
            known: Watched::new(Rank::Registry, generation),
            blocking: BlockingStreams::new(),
        }
    }

    /// Whether tallow serves the stream with this handle.
    pub(crate) fn is_known(&self, handle: usize) -> bool {
        handle <= PER_THREAD_STREAM || self.created(handle).is_some()
    }

    pub(super) fn created(&self, handle: usize) -> Option<KnownStream> {
        self.known.read().get(&Key::Created { handle }).cloned()
    }

    /// The stream that `handle` means to this thread in `context`, if tallow can follow it. An
    /// exiting thread no longer has a per-thread stream.
    pub(crate) fn find_in(&self, context: &Arc<Context>, handle: usize) -> Option<KnownStream> {
        let (handle, id) = (handle.max(LEGACY_STREAM), context.id());
        let key = match handle {
            LEGACY_STREAM => Key::Legacy { context: id },
            PER_THREAD_STREAM => {
                THREAD_EXIT.try_with(|_| ()).ok()?;
                let thread = Safeguard::PerThreadIdentity.is_on().then(this_thread);
                Key::PerThread {
                    context: id,
                    thread: thread.unwrap_or(0),
                }
            }
            _ => return self.created(handle),
        };
        let known = self.known.read().get(&key).cloned();
        known.or_else(|| {
            // SAFETY: a default stream lives as long as its context, or is closed with its thread.
            let new = || unsafe { KnownStream::new(context, handle, None) };
            let known = (self.known).update(|all| all.entry(key).or_insert_with(new).clone());
            self.blocking.add(&known.timeline);
            Some(known)
        })
    }

    /// Follows a new stream, if its context and its id are known.
    ///
    /// # Safety
    ///
    /// `handle` must be a stream of `context` until [`Self::remove`] or the context's end.
    pub(super) unsafe fn add(&self, handle: usize, facts: Option<(Arc<Context>, Created)>) {
        if !Safeguard::RecycledHandle.is_on() && self.created(handle).is_some() {
            return;
        }
        // SAFETY: the caller vouches for the handle.
        let new = facts
            .map(|(context, created)| unsafe { KnownStream::new(&context, handle, Some(created)) });
        new.iter().for_each(|new| self.blocking.add(&new.timeline));
        let stale = self.known.update(|all| match new {
            Some(new) => all.insert(Key::Created { handle }, new),
            None => all.remove(&Key::Created { handle }),
        });
        // An earlier stream with this handle was destroyed behind tallow's back.
        stale.inspect(|stale| stale.timeline.abandon());
    }

    /// The caller must close its timeline before the stream is destroyed.
    pub(super) fn remove(&self, handle: usize) -> Option<KnownStream> {
        let is_known = self.created(handle).is_some() && Safeguard::RecycledHandle.is_on();
        is_known.then(|| {
            self.known
                .update(|all| all.remove(&Key::Created { handle }))
        })?
    }

    /// Forgets the streams of contexts that have ended.
    pub(super) fn forget_ended(&self) {
        self.close(|_, stream| stream.context.has_ended());
    }

    fn close(&self, is_over: impl FnMut(&Key, &mut KnownStream) -> bool) {
        let ended: Vec<_> = self
            .known
            .update(|all| all.extract_if(.., is_over).collect());
        ended.iter().for_each(|(_, stream)| stream.timeline.close());
    }
}

thread_local! {
    static THREAD_EXIT: ThreadExit = const { ThreadExit };
}

/// Closes a thread's per-thread streams, at the last moment at which anybody can name them.
struct ThreadExit;

impl Drop for ThreadExit {
    fn drop(&mut self) {
        // `exit` comes here too, perhaps from a signal handler that has interrupted tallow.
        let is_outside = Inside::enter_first().is_some();
        // A panic here would abort the process.
        let _ = catch_unwind(|| {
            let (runtime, own) = (Runtime::if_open().filter(|_| is_outside)?, this_thread());
            let is_own = |key: &Key| matches!(key, Key::PerThread { thread, .. } if *thread == own);
            runtime.streams.close(|key, _| is_own(key));
            runtime.captures.forget_ended(None);
            Some(())
        });
    }
}
