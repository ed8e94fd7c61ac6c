//! The questions that an allocator asks on every call. A thread's memo answers them if it can.

use super::driver_status;
use super::pointers::Out;
use crate::Result;
use crate::call::{Call, Needs};
use crate::model::calls::{QUICK, Quick};
use crate::model::capture::Mode;
use crate::model::stream::{LEGACY, PER_THREAD};
use crate::model::thread::{THREAD, Thread};
use crate::support::table::Handle;

#[unsafe(no_mangle)]
unsafe extern "C" fn cuCtxGetCurrent(context: Out<Handle>) -> u32 {
    let answer = move |thread: &Thread| context.set(thread.context.get());
    let recall = |thread: &Thread| Some(answer(thread));
    ask(Quick::Current, recall, move |_, thread| answer(thread))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuCtxGetId(context: Handle, id: Out<u64>) -> u32 {
    let is_current = move |thread: &Thread| context == 0 || context == thread.context.get();
    let recall = |thread: &Thread| {
        let known = thread.memo.context_id.get();
        (known != 0 && is_current(thread)).then(|| id.set(known))
    };
    ask(Quick::ContextId, recall, move |call, thread| {
        let found = call.contexts[call.context_or_current(context)?].id;
        if is_current(thread) {
            thread.memo.context_id.set(found);
        }
        id.set(found)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuStreamIsCapturing(stream: Handle, status: Out<u32>) -> u32 {
    capture_status(Quick::IsCapturing, stream.max(LEGACY), status)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuStreamIsCapturing_ptsz(stream: Handle, status: Out<u32>) -> u32 {
    let stream = if stream == 0 { PER_THREAD } else { stream };
    capture_status(Quick::IsCapturingPerThread, stream, status)
}

#[inline(always)]
fn capture_status(function: Quick, stream: Handle, status: Out<u32>) -> u32 {
    let recall = |thread: &Thread| thread.memo.stream_id(stream).map(|_| status.set(0));
    ask(function, recall, move |call, thread| {
        note_unless_captured(call, thread, stream)?;
        let capture = call.capture_of(stream)?;
        status.set(capture.map_or(0, |capture| 2 - u32::from(capture.is_valid)))
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuStreamGetId(stream: Handle, id: Out<u64>) -> u32 {
    stream_id(Quick::StreamId, stream.max(LEGACY), id)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuStreamGetId_ptsz(stream: Handle, id: Out<u64>) -> u32 {
    let stream = if stream == 0 { PER_THREAD } else { stream };
    stream_id(Quick::StreamIdPerThread, stream, id)
}

#[inline(always)]
fn stream_id(function: Quick, stream: Handle, id: Out<u64>) -> u32 {
    let recall = |thread: &Thread| thread.memo.stream_id(stream).map(|known| id.set(known));
    ask(function, recall, move |call, thread| {
        note_unless_captured(call, thread, stream)?;
        id.set(call.inspect(stream)?.id)
    })
}

fn note_unless_captured(call: &mut Call, thread: &Thread, stream: Handle) -> Result {
    let key = call.resolve(stream)?;
    if matches!(call.capture_of(stream), Ok(None)) {
        thread.memo.note_stream(stream, call.streams[key].id);
    }
    Ok(())
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuThreadExchangeStreamCaptureMode(mode: Out<u32>) -> u32 {
    let answer = move |thread: &Thread| {
        let new = Mode::new(mode.get()?)?;
        mode.set(thread.capture_mode.replace(new) as u32)
    };
    let recall = |thread: &Thread| Some(answer(thread));
    ask(Quick::ExchangeMode, recall, move |_, thread| answer(thread))
}

/// Answers by `recall` if the memo holds and knows enough, and by `find` under the lock otherwise.
#[inline(always)]
fn ask(
    function: Quick,
    recall: impl FnOnce(&Thread) -> Option<Result>,
    find: impl FnOnce(&mut Call, &Thread) -> Result,
) -> u32 {
    let recalled = THREAD.with(|thread| {
        let result = thread.memo.is_valid().then(|| recall(thread))??;
        thread.uncounted[function as usize].update(|calls| calls + 1);
        Some(result)
    });
    match recalled {
        Some(result) => result.map_or_else(driver_status, |()| 0),
        None => ask_under_lock(function, find),
    }
}

#[cold]
#[inline(never)]
fn ask_under_lock(function: Quick, find: impl FnOnce(&mut Call, &Thread) -> Result) -> u32 {
    let result = Call::enter(&QUICK[function as usize], Needs::Init).and_then(|mut call| {
        THREAD.with(|thread| {
            if call.calls.failures.is_empty() {
                thread.memo.renew();
            }
            find(&mut call, thread)
        })
    });
    result.map_or_else(driver_status, |()| 0)
}
