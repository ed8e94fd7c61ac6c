//! The program's own waits for the device: the cheapest moments to fence, and to give pages back.

#![allow(unsafe_code)]

use std::ffi::c_void;

use super::{observe, runtime, streams};
use crate::backend::Outcome;
use crate::backend::cuda::Driver;
use crate::pool::Event;

/// # Safety
///
/// As for `cuStreamSynchronize`.
pub(super) unsafe fn on_stream(stream: usize) -> Outcome {
    // SAFETY: the caller's own call.
    unsafe { around(stream, |driver| driver.cuStreamSynchronize(stream)) }
}

/// candle never waits otherwise: a copy into pageable memory returns when it is done.
///
/// # Safety
///
/// As for `cuMemcpyDtoHAsync`.
pub(super) unsafe fn read_back(
    host: *mut c_void,
    address: u64,
    bytes: usize,
    stream: usize,
) -> Outcome {
    // SAFETY: the caller's own call.
    unsafe {
        around(stream, |driver| {
            driver.cuMemcpyDtoHAsync_v2(host, address, bytes, stream)
        })
    }
}

pub(super) fn on_context() -> Outcome {
    let stream = crate::backend::cuda::PER_THREAD_STREAM;
    // SAFETY: the call has no arguments, and a default stream is always valid.
    unsafe { around(stream, |driver| driver.cuCtxSynchronize()) }
}

/// # Safety
///
/// `stream` must be valid.
unsafe fn around(stream: usize, wait: impl FnOnce(&Driver) -> Outcome) -> Outcome {
    let driver = runtime::driver()?;
    let served = runtime::active().and_then(|runtime| {
        let stream = streams::find(driver, stream).ok()??;
        Some((
            &runtime.opened_gpu(stream.context.device())?.card,
            stream.timeline,
        ))
    });
    let Some((card, timeline)) = served else {
        // SAFETY: the caller vouches for the stream.
        return wait(driver).inspect(|()| unsafe { observe::waited(stream) });
    };
    card.before_wait(&timeline);
    wait(driver)?;
    card.tell(card.default_pool(), || Event::Synchronized {
        stream: timeline.id(),
    });
    card.after_wait();
    Ok(())
}
