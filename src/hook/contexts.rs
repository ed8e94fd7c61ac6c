//! Follows contexts to their ends, so that no dead stream or event is ever used.
//!
//! Pages belong to no context and outlive them all. The idle ones go back when a context ends,
//! since that is how programs give up a GPU.

#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::sync::Arc;

use super::{events, forward, runtime, streams};
use crate::backend::cuda::{Context, Driver};
use crate::backend::{Outcome, Status};
use crate::sync::{Mutex, RwLock};

static CONTEXTS: RwLock<Vec<Arc<Context>>> = RwLock::new(Vec::new());
/// For each device, its primary context and the holds on it that came through the hook.
static PRIMARIES: Mutex<BTreeMap<i32, (usize, u32)>> = Mutex::new(BTreeMap::new());

/// The thread's current context, unless there is none or it was destroyed.
pub(super) fn current(driver: &'static Driver) -> Outcome<Option<Arc<Context>>> {
    match driver.current_context() {
        Ok(handle) => find(driver, handle),
        Err(Status::DEINITIALIZED) => Ok(None),
        Err(status) => Err(status),
    }
}

/// `handle` must come from the driver.
pub(super) fn find(driver: &'static Driver, handle: usize) -> Outcome<Option<Arc<Context>>> {
    let look_up = |contexts: &[Arc<Context>]| {
        contexts
            .iter()
            .find(|context| context.handle() == handle)
            .cloned()
    };
    let known = look_up(&CONTEXTS.read());
    if known.is_some() || handle == 0 {
        return Ok(known);
    }
    runtime::guard_against_fork();
    // SAFETY: the handle comes from the driver.
    let context = match unsafe { Context::new(driver, handle) } {
        Err(Status::CONTEXT_IS_DESTROYED | Status::INVALID_CONTEXT) => return Ok(None),
        context => Arc::new(context?),
    };
    let mut contexts = CONTEXTS.write();
    Ok(look_up(&contexts).or_else(|| Some(Arc::clone(contexts.push_mut(context)))))
}

pub(super) fn on_device(device: i32) -> Vec<Arc<Context>> {
    CONTEXTS
        .read()
        .iter()
        .filter(|context| context.device() == device)
        .cloned()
        .collect()
}

/// # Safety
///
/// As for `cuDevicePrimaryCtxRetain`.
pub(super) unsafe fn retain(context: *mut usize, device: i32) -> Outcome {
    let driver = runtime::driver()?;
    let mut primaries = PRIMARIES.lock();
    // SAFETY: the caller's own call, which writes the handle.
    let handle = unsafe {
        driver
            .cuDevicePrimaryCtxRetain(context, device)
            .map(|()| *context)
    }?;
    runtime::guard_against_fork();
    let (primary, holds) = primaries.entry(device).or_default();
    (*primary, *holds) = (handle, *holds + 1);
    Ok(())
}

/// # Safety
///
/// As for `cuDevicePrimaryCtxRelease`.
pub(super) unsafe fn release(device: i32) -> Outcome {
    let driver = runtime::driver()?;
    let mut primaries = PRIMARIES.lock();
    // SAFETY: the caller's own call.
    let call = || unsafe { driver.cuDevicePrimaryCtxRelease_v2(device) };
    let (primary, holds) = primaries.entry(device).or_default();
    if *holds > 1 {
        call()?;
    } else {
        empty_pinned_cache(device);
        // Libraries hold it behind tallow's back, so it may live on.
        let is_active = || driver.primary_context_is_active(device);
        let has_ended = || is_active().or_else(|_| is_active()) == Ok(false);
        end(primary_of(device, *primary), call, has_ended)?;
    }
    *holds = holds.saturating_sub(1);
    Ok(())
}

/// # Safety
///
/// As for `cuDevicePrimaryCtxReset`.
pub(super) unsafe fn reset(device: i32) -> Outcome {
    let driver = runtime::driver()?;
    let primaries = PRIMARIES.lock();
    empty_pinned_cache(device);
    let primary = primaries.get(&device).map_or(0, |&(primary, _)| primary);
    // SAFETY: the caller's own call.
    let call = || unsafe { driver.cuDevicePrimaryCtxReset_v2(device) };
    end(primary_of(device, primary), call, || true)
}

/// # Safety
///
/// As for `cuCtxDestroy`.
pub(super) unsafe fn destroy(handle: usize) -> Outcome {
    let driver = runtime::driver()?;
    let known = CONTEXTS
        .read()
        .iter()
        .find(|context| context.handle() == handle)
        .cloned();
    // SAFETY: the caller's own call.
    end(known, || unsafe { driver.cuCtxDestroy_v2(handle) }, || true)
}

/// Its pages would keep the primary context alive, or die with it.
fn empty_pinned_cache(device: i32) {
    if let Some(pinned) = runtime::pinned_if_opened(device)
        && let Err(status) = pinned.card.empty(None, 0)
    {
        log::debug!("GPU {device} keeps its pinned cache past its context: {status}");
    }
}

/// If no retain was seen, so that `handle` is 0, the device's first context is taken for it.
fn primary_of(device: i32, handle: usize) -> Option<Arc<Context>> {
    on_device(device)
        .into_iter()
        .find(|context| handle == 0 || context.handle() == handle)
}

/// Makes `call`, which may end `context`.
fn end(
    context: Option<Arc<Context>>,
    call: impl FnOnce() -> Outcome,
    has_ended: impl FnOnce() -> bool,
) -> Outcome {
    let Some(context) = context else {
        return call();
    };
    let gpu = runtime::active().and_then(|runtime| runtime.opened_gpu(context.device()));
    if let Some(gpu) = gpu {
        // Its fences will count as passed from now on, so they must have.
        let _ = context.synchronize();
        if let Err(status) = gpu.card.empty(None, 0) {
            log::debug!(
                "GPU {} keeps its cache past its context: {status}",
                context.device()
            );
        }
    }
    events::destroy_spares(&context);

    let mut outcome = Ok(());
    context.end_by(|| {
        outcome = call();
        outcome.is_ok() && has_ended()
    });
    if context.has_ended() {
        CONTEXTS.write().retain(|known| !known.has_ended());
        events::forget(&context);
        streams::forget_ended();
        if let Some(gpu) = gpu.filter(|_| on_device(context.device()).is_empty()) {
            gpu.card.forget_unmapped_pages();
            forward::forget(&gpu.card);
        }
    }
    outcome
}
