//! The copies that may still be using a pinned buffer.

#![allow(unsafe_code)]

use std::sync::Arc;
use std::thread::{self, ThreadId};

use cudarc::driver::CudaStream;

use crate::backend::cuda::{self, Context, PER_THREAD_STREAM};
use crate::backend::{Outcome, Status};
use crate::order::{Timeline, Work};
use crate::runtime::Runtime;

/// Who has queued copies on the buffer's stream. Its handle can mean another stream to each thread.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Copies {
    None,
    By(ThreadId),
    ByMany,
    /// One went out unordered, so nothing can be known any more.
    Lost,
}

impl Copies {
    pub(super) fn add_this_thread(&mut self) {
        let own = Self::By(thread::current().id());
        *self = match *self {
            Self::Lost => Self::Lost,
            copies if copies == Self::None || copies == own => own,
            _ => Self::ByMany,
        };
    }

    /// Whether later work of this thread on `stream` is ordered behind them.
    pub(super) fn are_on(self, stream: &CudaStream) -> bool {
        stream.cu_stream().addr() != PER_THREAD_STREAM || self == Self::By(thread::current().id())
    }

    /// The stream that they are on, for when they cannot be waited for.
    pub(super) fn timeline(self, stream: &CudaStream) -> Outcome<Option<Arc<Timeline>>> {
        match self {
            Self::None => return Ok(None),
            Self::Lost => return Err(Status::UNKNOWN),
            Self::By(_) | Self::ByMany => {}
        }
        let (context, handle) = (
            Runtime::context_of(stream.context())?,
            stream.cu_stream().addr(),
        );
        let known = Runtime::get()?.streams().find_in(&context, handle);
        let known = known.filter(|_| self.are_on(stream));
        Ok(Some(known.map_or_else(
            || unnamed(context, handle),
            |known| known.timeline,
        )))
    }

    /// cudarc's own waits will not do: they change the thread's context, spoil captures, and are
    /// skipped to report an earlier error.
    pub(super) fn finish(self, stream: &CudaStream) -> Outcome {
        match self {
            Self::None => return Ok(()),
            Self::Lost => return Err(Status::UNKNOWN),
            Self::By(_) | Self::ByMany => {}
        }
        let (context, handle) = (
            Runtime::context_of(stream.context())?,
            stream.cu_stream().addr(),
        );
        if self.are_on(stream) {
            // SAFETY: the stream is of this context, and is borrowed.
            unsafe { context.synchronize_stream(handle) }
        } else {
            Work::queued_on(&unnamed(context, handle)).wait_on_host()
        }
    }
}

/// The stream with this handle, of whichever thread.
fn unnamed(context: Arc<Context>, handle: usize) -> Arc<Timeline> {
    // SAFETY: it is abandoned at once, so the handle is never used.
    let timeline = Timeline::new(unsafe { cuda::CudaStream::new(context, handle, false) });
    timeline.abandon();
    timeline
}
