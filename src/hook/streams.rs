//! Which stream a handle means.
//!
//! The driver gives a destroyed stream's handle to the next new one, so tallow serves only the
//! streams whose ends it will see: the default ones, and those whose creation it saw.

#![allow(unsafe_code)]

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::sync::Arc;

use super::{captures, contexts, route, runtime};
use crate::backend::cuda::{
    Context, CudaStream, Driver, LEGACY_STREAM, PER_THREAD_STREAM, capture, output,
};
use crate::backend::{Outcome, Status};
use crate::pool::Timeline;
use crate::safeguard::Safeguard;
use crate::sync::{Inside, RwLock};

#[derive(Clone)]
pub(crate) struct KnownStream {
    pub(crate) context: Arc<Context>,
    pub(crate) timeline: Arc<Timeline>,
}

/// Created streams by handle and 0, and legacy streams by their handle and their context's.
static SHARED: RwLock<BTreeMap<(usize, usize), KnownStream>> = RwLock::new(BTreeMap::new());

thread_local! {
    static PRIVATE: RefCell<PrivateStreams> = const { RefCell::new(PrivateStreams(Vec::new())) };
}

/// A thread's per-thread streams, one for each context.
struct PrivateStreams(Vec<KnownStream>);

impl Drop for PrivateStreams {
    /// The last moment at which anybody can name them.
    fn drop(&mut self) {
        route::forget();
        // `exit` comes here too, perhaps from a signal handler that has interrupted tallow.
        if runtime::is_forked() || Inside::enter_first().is_none() {
            // Dropping a fence takes a lock.
            return std::mem::forget(std::mem::take(&mut self.0));
        }
        let close = || {
            self.0.iter().for_each(|stream| stream.timeline.close());
            captures::forget_ended(None);
        };
        // A panic here would abort the process.
        let _ = std::panic::catch_unwind(std::panic::AssertUnwindSafe(close));
    }
}

impl KnownStream {
    /// # Safety
    ///
    /// `handle` must be a stream of `context` until the timeline is closed or the context ends.
    unsafe fn new(context: Arc<Context>, handle: usize) -> Self {
        // SAFETY: the caller vouches for the handle.
        let timeline = Timeline::new(unsafe { CudaStream::new(Arc::clone(&context), handle) });
        Self { context, timeline }
    }
}

/// The stream that `handle`, which is not 0, means to this thread, if tallow can follow it.
pub(crate) fn find(driver: &'static Driver, handle: usize) -> Outcome<Option<KnownStream>> {
    if handle > PER_THREAD_STREAM {
        let known = SHARED.read().get(&(handle, 0)).cloned();
        return Ok(known.filter(|known| contexts::is_alive(&known.context)));
    }
    Ok(contexts::current(driver)?.and_then(|context| default_stream(context, handle)))
}

/// Like [`find`], for a stream of `context`.
pub(crate) fn find_in(context: &Arc<Context>, handle: usize) -> Option<KnownStream> {
    match handle {
        0..=PER_THREAD_STREAM => default_stream(Arc::clone(context), handle.max(LEGACY_STREAM)),
        _ => SHARED.read().get(&(handle, 0)).cloned(),
    }
}

/// Whether tallow serves the stream with this handle.
pub(crate) fn is_known(handle: usize) -> bool {
    handle <= PER_THREAD_STREAM || SHARED.read().contains_key(&(handle, 0))
}

/// `handle` is one of the two default streams. An exiting thread no longer has a private one.
fn default_stream(context: Arc<Context>, handle: usize) -> Option<KnownStream> {
    // SAFETY: the default streams live as long as their context, or are closed with their thread.
    let new = || unsafe { KnownStream::new(Arc::clone(&context), handle) };
    if handle == LEGACY_STREAM || !Safeguard::PerThreadIdentity.is_on() {
        let mut streams = SHARED.write();
        let known = (streams.entry((handle, context.handle()))).or_insert_with(new);
        // It was entered just as its context ended, and the handle has passed on since.
        if known.context.has_ended() {
            *known = new();
        }
        return Some(known.clone());
    }
    let private = PRIVATE.try_with(|streams| {
        let streams = &mut streams.borrow_mut().0;
        for ended in streams.extract_if(.., |stream| stream.context.has_ended()) {
            ended.timeline.close();
        }
        let known = streams
            .iter()
            .find(|stream| Arc::ptr_eq(&stream.context, &context));
        known
            .cloned()
            .unwrap_or_else(|| streams.push_mut(new()).clone())
    });
    private.ok()
}

/// The streams whose work a free on `handle` must wait for, when the block is on `device`.
///
/// By the driver's rules that is one stream. But candle frees on a default stream whichever
/// context is current, or none, so this thread's default stream on `device` counts too.
///
/// # Safety
///
/// `handle` must be a valid stream.
pub(super) unsafe fn users(
    driver: &'static Driver,
    handle: usize,
    device: i32,
) -> Outcome<Vec<Arc<Timeline>>> {
    let for_now = |context| {
        // SAFETY: the handle is valid during this call, and is closed within it.
        let timeline = unsafe { KnownStream::new(context, handle) }.timeline;
        timeline.close();
        timeline
    };
    if handle > PER_THREAD_STREAM {
        if let Some(stream) = find(driver, handle)? {
            return Ok(vec![stream.timeline]);
        }
        // SAFETY: the caller vouches for the handle.
        let context = unsafe { context_of_unknown(driver, handle) }?;
        return Ok(context.map(for_now).into_iter().collect());
    }

    let mut users: Vec<_> = contexts::current(driver)?.into_iter().collect();
    if users.iter().all(|context| context.device() != device) {
        let mut others = contexts::on_device(device);
        others.retain(|context| contexts::is_alive(context));
        users.extend(others);
    }
    let timeline = |context: Arc<Context>| match default_stream(Arc::clone(&context), handle) {
        Some(stream) => stream.timeline,
        None => for_now(context),
    };
    Ok(users.into_iter().map(timeline).collect())
}

/// The GPU that an allocation on `stream`, or a plain one, lands on.
///
/// # Safety
///
/// `stream` must be valid.
pub(super) unsafe fn device_of(driver: &'static Driver, stream: Option<usize>) -> Outcome<i32> {
    let Some(handle) = stream.filter(|&handle| handle > PER_THREAD_STREAM) else {
        return driver.current_device();
    };
    let context = match find(driver, handle)? {
        Some(stream) => Some(stream.context),
        // SAFETY: the caller vouches for the stream.
        None => unsafe { context_of_unknown(driver, handle) }?,
    };
    Ok(context.ok_or(Status::INVALID_CONTEXT)?.device())
}

/// # Safety
///
/// `handle` must be a valid stream.
unsafe fn context_of_unknown(
    driver: &'static Driver,
    handle: usize,
) -> Outcome<Option<Arc<Context>>> {
    // SAFETY: the caller vouches for the handle.
    unsafe {
        if capture::is_capturing(driver, handle) {
            captures::notice(driver, handle);
            // Asking a capturing stream for its context would spoil the capture.
            return contexts::current(driver);
        }
        contexts::find(driver, output(|out| driver.cuStreamGetCtx(handle, out))?)
    }
}

/// Forgets the streams of contexts that have ended.
pub(super) fn forget_ended() {
    let ended: Vec<_> = SHARED
        .write()
        .extract_if(.., |_, stream| stream.context.has_ended())
        .collect();
    for (_, stream) in ended {
        stream.timeline.close();
    }
    captures::forget_ended(None);
    route::invalidate();
}

/// # Safety
///
/// `call` must create a stream in the current context and write its handle to `stream`.
pub(super) unsafe fn create(stream: *mut usize, call: impl FnOnce() -> Outcome) -> Outcome {
    let driver = runtime::driver()?;
    call()?;
    // SAFETY: the call has just written it, and `destroy` closes the timeline.
    let (handle, known) = unsafe {
        let context = contexts::current(driver).ok().flatten();
        (
            *stream,
            context.map(|context| KnownStream::new(context, *stream)),
        )
    };
    let mut streams = SHARED.write();
    let stale = match known {
        Some(known) => streams.insert((handle, 0), known),
        None => streams.remove(&(handle, 0)),
    };
    drop(streams);
    // Its namesake was destroyed behind tallow's back.
    if let Some(stale) = stale {
        stale.timeline.abandon();
        route::invalidate();
    }
    Ok(())
}

/// Makes `call`, which destroys the stream with this handle.
pub(super) fn destroy(handle: usize, call: impl FnOnce() -> Outcome) -> Outcome {
    runtime::driver()?;
    let known = SHARED.write().remove(&(handle, 0));
    let known = known.filter(|_| Safeguard::RecycledHandle.is_on());
    if let Some(known) = known {
        route::invalidate();
        if runtime::active().is_some() {
            known.timeline.close();
        } else {
            known.timeline.abandon();
        }
    }
    captures::forget_ended(Some(handle));
    call()
}
