//! Turns the program's handles into contexts and streams that are known to be alive.
//!
//! A library can end a context out of tallow's sight, so each lookup asks the driver. Whoever finds
//! one that has ended drops all that has died with it.

#![allow(unsafe_code)]

use std::sync::Arc;

use cudarc::driver::CudaContext;

use super::streams::{Created, KnownStream};
use super::{Runtime, guard_against_fork, serving};
use crate::backend::cuda::{Context, NamedStream, capture};
use crate::backend::{Outcome, Status};
use crate::order::{Timeline, Wait};
use crate::safeguard::Safeguard;

impl Runtime {
    /// The thread's current context, unless there is none or it was destroyed.
    pub(super) fn current_context(&'static self) -> Outcome<Option<Arc<Context>>> {
        match self.driver.current_context() {
            Err(Status::DEINITIALIZED) => Ok(None),
            handle => self.context(handle?),
        }
    }

    /// tallow's record of a context that cudarc holds.
    pub(crate) fn context_of(context: &CudaContext) -> Outcome<Arc<Context>> {
        let found = Self::get()?.context(context.cu_ctx().addr())?;
        found.ok_or(Status::CONTEXT_IS_DESTROYED)
    }

    /// `handle` must come from the driver.
    pub(super) fn context(&'static self, handle: usize) -> Outcome<Option<Arc<Context>>> {
        match self.contexts.get(handle) {
            Some(context) if self.is_alive(&context) => return Ok(Some(context)),
            _ if handle == 0 => return Ok(None),
            _ => guard_against_fork(),
        }
        // SAFETY: the handle comes from the driver.
        match unsafe { Context::new(&self.driver, handle) } {
            Err(Status::CONTEXT_IS_DESTROYED | Status::INVALID_CONTEXT) => Ok(None),
            context => Ok(Some(self.contexts.add(context?))),
        }
    }

    /// What `stream` is, if tallow can follow it.
    pub(super) fn stream(&'static self, stream: NamedStream) -> Outcome<Option<KnownStream>> {
        if !stream.is_default() {
            let known = self.streams.created(stream.handle());
            return Ok(
                known.filter(|known| self.is_alive(&known.context) && self.is_still(stream, known))
            );
        }
        let context = self.current_context()?;
        Ok(context.and_then(|context| self.streams.find_in(&context, stream.handle())))
    }

    /// The streams whose work a free on `stream` must wait for, when the block is on `device`.
    ///
    /// By the driver's rules that is one stream. But candle frees on a default stream whichever
    /// context is current, or none, so this thread's default stream on `device` counts too, after it.
    pub(super) fn users(
        &'static self,
        stream: NamedStream,
        device: i32,
    ) -> Outcome<Vec<Arc<Timeline>>> {
        let mut contexts: Vec<_> = self.context_of_stream(stream)?.into_iter().collect();
        if stream.is_default() && contexts.iter().all(|context| context.device() != device) {
            let others = self.contexts.on_device(device).into_iter();
            contexts.extend(others.filter(|context| self.is_alive(context)));
        }
        let timeline = |context: &Arc<Context>| {
            let known = self.streams.find_in(context, stream.handle());
            let for_this_call = || {
                let can_ask = !stream.is_default() && !stream.is_capturing(&self.driver);
                let created = can_ask
                    .then(|| Created::of(&self.driver, stream).ok())
                    .flatten();
                // SAFETY: the handle is valid during this call, and is closed within it.
                let timeline =
                    unsafe { KnownStream::new(context, stream.handle(), created) }.timeline;
                timeline.close();
                timeline
            };
            known.map_or_else(for_this_call, |known| known.timeline)
        };
        Ok(contexts.iter().map(timeline).collect())
    }

    /// The GPU that an allocation on `stream`, or a plain one, lands on.
    pub(super) fn device_of(&'static self, stream: Option<NamedStream>) -> Outcome<i32> {
        let Some(stream) = stream.filter(|stream| !stream.is_default()) else {
            return self.driver.current_device();
        };
        let context = self.context_of_stream(stream)?;
        Ok(context.ok_or(Status::INVALID_CONTEXT)?.device())
    }

    fn context_of_stream(&'static self, stream: NamedStream) -> Outcome<Option<Arc<Context>>> {
        if stream.is_default() {
            self.current_context()
        } else if let Some(known) = self.stream(stream)? {
            Ok(Some(known.context))
        } else if stream.is_capturing(&self.driver) {
            self.captures.notice_unseen(&self.driver, stream);
            // Asking a capturing stream for its context would spoil the capture.
            self.current_context()
        } else {
            self.context(stream.context(&self.driver)?)
        }
    }

    /// Asks the driver about each context for which `is_in_doubt`.
    pub(super) fn notice_ends(&self, is_in_doubt: impl Fn(&Context) -> bool) {
        for context in self.contexts.matching(is_in_doubt) {
            self.is_alive(&context);
        }
    }

    /// If not, `known` was destroyed out of tallow's sight, and is forgotten.
    fn is_still(&self, stream: NamedStream, known: &KnownStream) -> bool {
        let is_captured = capture::may_be_under_way() && stream.is_capturing(&self.driver);
        let is_another = !is_captured
            && Safeguard::RecycledHandle.is_on()
            && stream.id(&self.driver).is_ok_and(|id| Some(id) != known.id);
        if is_another {
            self.streams.remove(stream.handle());
            known.timeline.abandon();
        }
        !is_another
    }

    fn is_alive(&self, context: &Context) -> bool {
        if context.check() != Err(Status::CONTEXT_IS_DESTROYED) {
            return true;
        }
        // Pages outlive contexts. But ending one is how programs give up a GPU, so idle ones go.
        for ended in self.contexts.remove_ended(|ended| self.forget(ended)) {
            let gpu = serving().and_then(|gpus| gpus.opened(ended.device()));
            gpu.inspect(|gpu| gpu.card().clear(Wait::LockOnly));
        }
        false
    }

    fn forget(&self, ended: &Context) {
        self.events.forget(ended.id());
        self.streams.forget_ended();
        self.captures.forget_ended(None);
        let Some(gpu) = self.gpus.get().and_then(|gpus| gpus.opened(ended.device())) else {
            return;
        };
        if let Some(pinned) = gpu.pinned().filter(|_| ended.is_primary()) {
            pinned.forget_pages();
        }
        let others = self.contexts.on_device(ended.device());
        if serving().is_some() && others.iter().all(|context| context.has_ended()) {
            self.driver_blocks.forget(gpu.card());
        }
    }
}
