//! Follows contexts to their ends, so that no dead stream or event is ever used.
//!
//! Pages belong to no context and outlive them all. The idle ones go back when a context ends,
//! since that is how programs give up a GPU.

#![allow(unsafe_code)]

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use cudarc::driver::CudaContext;

use super::{events, forward, room, runtime, streams};
use crate::backend::cuda::gate::{self, Ending};
use crate::backend::cuda::{Context, Driver, MAX_DEVICES, output};
use crate::backend::{Outcome, Status};
use crate::pool::{Card, Patience};
use crate::sync::{Mutex, RwLock};

static CONTEXTS: RwLock<Vec<Arc<Context>>> = RwLock::new(Vec::new());
/// Held while ended contexts are forgotten, so that no thread uses their successors before that.
static FORGETTING: Mutex<()> = Mutex::new(());
/// For each device, the holds on its primary context that came through the hook.
static HOLDS: [AtomicU32; MAX_DEVICES] = [const { AtomicU32::new(0) }; MAX_DEVICES];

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
    match known(handle) {
        Some(context) if is_alive(&context) => return Ok(Some(context)),
        _ if handle == 0 => return Ok(None),
        _ => {}
    }
    runtime::guard_against_fork();
    // SAFETY: the handle comes from the driver.
    let context = match unsafe { Context::new(driver, handle) } {
        Err(Status::CONTEXT_IS_DESTROYED | Status::INVALID_CONTEXT) => return Ok(None),
        context => Arc::new(context?),
    };
    let mut contexts = CONTEXTS.write();
    let raced = contexts
        .iter()
        .find(|known| known.id() == context.id())
        .cloned();
    Ok(raced.or_else(|| Some(Arc::clone(contexts.push_mut(context)))))
}

/// The context with this handle, as far as tallow has followed it.
pub(super) fn known(handle: usize) -> Option<Arc<Context>> {
    let contexts = CONTEXTS.read();
    contexts
        .iter()
        .find(|context| context.handle() == handle)
        .cloned()
}

/// Asks the driver. A context that a library has ended out of sight is forgotten.
pub(super) fn is_alive(context: &Context) -> bool {
    let has_ended = context.check() == Err(Status::CONTEXT_IS_DESTROYED);
    if has_ended {
        forget_ended();
    }
    !has_ended
}

/// Looks for primary contexts that have ended out of sight.
pub(super) fn notice_ends() {
    if !runtime::is_forked() {
        let contexts = CONTEXTS.read().clone();
        for context in contexts.iter().filter(|context| context.is_primary()) {
            is_alive(context);
        }
    }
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
    // SAFETY: the caller's own call.
    room::with_room(|| unsafe { driver.cuDevicePrimaryCtxRetain(context, device) })?;
    runtime::guard_against_fork();
    if let Some(holds) = HOLDS.get(device as usize) {
        holds.fetch_add(1, Relaxed);
    }
    notice_ends();
    Ok(())
}

/// # Safety
///
/// As for `cuDevicePrimaryCtxRelease`.
pub(super) unsafe fn release(device: i32) -> Outcome {
    let driver = runtime::driver()?;
    // SAFETY: the caller's own call.
    release_by(device, || unsafe {
        driver.cuDevicePrimaryCtxRelease_v2(device)
    })
}

/// Makes `call`, which releases the primary context of `device`.
pub(super) fn release_by(device: i32, call: impl FnOnce() -> Outcome) -> Outcome {
    runtime::driver()?;
    let holds = HOLDS.get(device as usize).ok_or(Status::INVALID_DEVICE)?;
    let before = holds.fetch_update(Relaxed, Relaxed, |holds| holds.checked_sub(1));
    // Libraries hold it behind tallow's back, so it may live on even then.
    if before.unwrap_or(0) <= 1 {
        empty_pinned_cache(device);
        release_finished_pages(device);
    }
    end(device, Ending::Release, call).inspect_err(|_| {
        holds.fetch_add(u32::from(before.is_ok()), Relaxed);
    })
}

/// Makes `call`, which resets the primary context of `device`.
pub(super) fn reset(device: i32, call: impl FnOnce() -> Outcome) -> Outcome {
    runtime::driver()?;
    empty_pinned_cache(device);
    release_finished_pages(device);
    end(device, Ending::Destruction, call)
}

/// Makes `call`, which destroys the context with this handle.
pub(super) fn destroy(handle: usize, call: impl FnOnce() -> Outcome) -> Outcome {
    destroy_if(handle, call, || true)
}

/// Makes `call`, which destroys the current context if nobody else is attached to it.
pub(super) fn detach(handle: usize, call: impl FnOnce() -> Outcome) -> Outcome {
    let driver = runtime::driver()?;
    destroy_if(handle, call, || driver.current_context() != Ok(handle))
}

/// Makes `call`, which destroys the green context `green`.
///
/// # Safety
///
/// `green` must be valid.
pub(super) unsafe fn destroy_green(green: usize, call: impl FnOnce() -> Outcome) -> Outcome {
    let driver = runtime::driver()?;
    // SAFETY: the caller vouches for the handle, and the call writes only to its output.
    let handle = output(|out| unsafe { driver.cuCtxFromGreenCtx(out, green) });
    destroy(handle.unwrap_or(0), call)
}

fn destroy_if(
    handle: usize,
    call: impl FnOnce() -> Outcome,
    has_ended: impl FnOnce() -> bool,
) -> Outcome {
    runtime::driver()?;
    let Some(context) = known(handle) else {
        return call();
    };
    release_finished_pages(context.device());
    end(context.device(), Ending::Destruction, || {
        call()?;
        // Its handle now leads nowhere, so the driver cannot be asked.
        if has_ended() {
            context.note_end();
        }
        Ok(())
    })
}

/// Its pages would keep the primary context alive, or die with it.
fn empty_pinned_cache(device: i32) {
    if let Some(pinned) = runtime::pinned_if_opened(device)
        && let Err(status) = pinned.card.empty(None, 0)
    {
        log::debug!("GPU {device} keeps its pinned cache past its context: {status}");
    }
}

fn card_of(device: i32) -> Option<&'static Card> {
    Some(&runtime::active()?.opened_gpu(device)?.card)
}

/// Unmapping takes a context, so what is left until after the last one has to start another.
fn release_finished_pages(device: i32) {
    if let Some(card) = card_of(device).filter(|_| !on_device(device).is_empty()) {
        card.clear(Patience::Brief);
    }
}

/// Makes `call`, which may end a context of `device`.
fn end(device: i32, ending: Ending, call: impl FnOnce() -> Outcome) -> Outcome {
    let outcome = gate::while_closed(device, ending, call);
    on_device(device)
        .iter()
        .for_each(|context| _ = is_alive(context));
    outcome
}

/// Forgets all that has died with the contexts that have ended, and gives their idle pages back.
fn forget_ended() {
    let forgetting = FORGETTING.lock();
    let mut ended = CONTEXTS.read().clone();
    ended.retain(|context| context.has_ended());
    for context in &ended {
        forget(context);
        CONTEXTS
            .write()
            .retain(|known| !Arc::ptr_eq(known, context));
    }
    drop(forgetting);
    for card in ended.iter().filter_map(|context| card_of(context.device())) {
        card.clear(Patience::None);
    }
}

fn forget(context: &Context) {
    events::forget(context);
    streams::forget_ended();
    let pinned = runtime::pinned_if_opened(context.device());
    if let Some(pinned) = pinned.filter(|_| context.is_primary()) {
        pinned.forget_pages();
    }
    let is_last = (on_device(context.device()).iter()).all(|context| context.has_ended());
    if let Some(card) = card_of(context.device()).filter(|_| is_last) {
        forward::forget(card);
    }
}
