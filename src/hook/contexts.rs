//! Follows contexts to their ends, so that no dead stream or event is ever used.
//!
//! Pages belong to no context and outlive them all. The idle ones go back when a context ends,
//! since that is how programs give up a GPU.

#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::sync::Arc;

use cudarc::driver::CudaContext;

use super::{events, forward, runtime, streams};
use crate::backend::cuda::{Context, Driver, capture};
use crate::backend::{Outcome, Status};
use crate::pool::Card;
use crate::sync::{Mutex, RwLock};

static CONTEXTS: RwLock<Vec<Arc<Context>>> = RwLock::new(Vec::new());
/// For each device, the holds on its primary context that came through the hook.
static HOLDS: Mutex<BTreeMap<i32, u32>> = Mutex::new(BTreeMap::new());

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

/// tallow's record of a context that cudarc holds.
pub(crate) fn of(context: &CudaContext) -> Outcome<Arc<Context>> {
    find(runtime::driver()?, context.cu_ctx().addr())?.ok_or(Status::CONTEXT_IS_DESTROYED)
}

pub(crate) fn on_device(device: i32) -> Vec<Arc<Context>> {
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
    let mut holds = HOLDS.lock();
    // SAFETY: the caller's own call.
    unsafe { driver.cuDevicePrimaryCtxRetain(context, device) }?;
    runtime::guard_against_fork();
    *holds.entry(device).or_default() += 1;
    // A library may have reset it, or dropped the last hold.
    if let Some(earlier) = primary_of(device).filter(|known| known.has_been_replaced()) {
        earlier.end_if(|| true);
        forget(&earlier);
    }
    Ok(())
}

/// # Safety
///
/// As for `cuDevicePrimaryCtxRelease`.
pub(super) unsafe fn release(device: i32) -> Outcome {
    let driver = runtime::driver()?;
    let mut all_holds = HOLDS.lock();
    // SAFETY: the caller's own call.
    let call = || unsafe { driver.cuDevicePrimaryCtxRelease_v2(device) };
    let holds = all_holds.entry(device).or_default();
    if *holds > 1 {
        call()?;
    } else {
        empty_pinned_cache(device);
        // Libraries hold it behind tallow's back, so it may live on.
        let is_active = || driver.primary_context_is_active(device);
        let has_ended = || is_active().or_else(|_| is_active()) == Ok(false);
        end(primary_of(device), call, has_ended)?;
    }
    *holds = holds.saturating_sub(1);
    Ok(())
}

/// # Safety
///
/// As for `cuDevicePrimaryCtxReset`.
pub(super) unsafe fn reset(device: i32) -> Outcome {
    let driver = runtime::driver()?;
    let _holds = HOLDS.lock();
    empty_pinned_cache(device);
    // SAFETY: the caller's own call.
    let call = || unsafe { driver.cuDevicePrimaryCtxReset_v2(device) };
    end(primary_of(device), call, || true)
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

fn primary_of(device: i32) -> Option<Arc<Context>> {
    on_device(device)
        .into_iter()
        .find(|context| context.is_primary())
}

fn card_of(context: &Context) -> Option<&'static Card> {
    Some(&runtime::active()?.opened_gpu(context.device())?.card)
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
    if let Some(card) = card_of(&context) {
        // Its fences will count as passed from now on, so they must have.
        if !capture::may_be_under_way() {
            let _ = context.synchronize();
        }
        if let Err(status) = card.empty(None, 0) {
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
        forget(&context);
    }
    outcome
}

/// Forgets all that has died with `context`.
fn forget(context: &Context) {
    CONTEXTS.write().retain(|known| !known.has_ended());
    events::forget(context);
    streams::forget_ended();
    let pinned = runtime::pinned_if_opened(context.device());
    if let Some(pinned) = pinned.filter(|_| context.is_primary()) {
        pinned.forget_pages();
    }
    if let Some(card) = card_of(context) {
        if context.is_primary() {
            card.forget_unmapped_pages();
        }
        if on_device(context.device()).is_empty() {
            forward::forget(card);
        }
    }
}
