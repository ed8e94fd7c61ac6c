//! The copies that may still be using a pinned buffer.

#![allow(unsafe_code)]

use std::sync::Arc;
use std::thread::{self, ThreadId};

use cudarc::driver::{CudaContext, CudaStream};

use crate::backend::Outcome;
use crate::backend::cuda::PER_THREAD_STREAM;
use crate::hook::contexts;

/// Each method takes the buffer's `own` stream, whose handle can mean another to each thread.
#[derive(Default)]
pub(super) struct Copies {
    /// The thread that has queued some on the buffer's own stream.
    queuer: Option<ThreadId>,
    /// Those with copies on streams that cannot be named again.
    contexts: Vec<Arc<CudaContext>>,
}

impl Copies {
    /// Notes one that this thread is about to queue on `stream`.
    pub(super) fn add(&mut self, own: &CudaStream, stream: &CudaStream) {
        if stream == own && self.can_name(own) {
            self.queuer = Some(thread::current().id());
        } else if !self.contexts.contains(stream.context()) {
            self.contexts.push(Arc::clone(stream.context()));
        }
    }

    /// Whether this thread's later work on `stream` is ordered behind all of them.
    pub(super) fn precede(&self, own: &CudaStream, stream: &CudaStream) -> bool {
        self.contexts.is_empty() && stream == own && self.can_name(own)
    }

    /// cudarc's own waits will not do: they change the thread's context, spoil captures, and are
    /// skipped to report an earlier error.
    pub(super) fn finish(&mut self, own: &CudaStream) -> Outcome {
        if self.queuer.is_some() {
            let context = contexts::of(own.context())?;
            match self.can_name(own) {
                // SAFETY: the stream is of this context, and is borrowed.
                true => unsafe { context.synchronize_stream(own.cu_stream().addr()) }?,
                false => context.synchronize()?,
            }
        }
        for context in &self.contexts {
            contexts::of(context)?.synchronize()?;
        }
        *self = Self::default();
        Ok(())
    }

    fn can_name(&self, own: &CudaStream) -> bool {
        own.cu_stream().addr() != PER_THREAD_STREAM
            || (self.queuer).is_none_or(|queuer| queuer == thread::current().id())
    }
}
