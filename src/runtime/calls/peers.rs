//! A program's requests that one GPU may touch another's memory, and its copies between GPUs.

#![allow(unsafe_code)]

use cudarc::driver::sys::{CUmemLocationType, CUmemorytype, CUpointer_attribute as Attribute};

use crate::backend::cuda::{Access, Driver, NamedStream, output, peers};
use crate::backend::{Outcome, Status};
use crate::runtime::{Runtime, serving};
use crate::safeguard::Safeguard;

/// To be called after the driver has made these `changes` to the access to `pool`.
pub(crate) fn note_pool_access(pool: usize, changes: &[Access]) -> Outcome {
    let Some(driver) = serving().map(|gpus| gpus.driver()) else {
        return Ok(());
    };
    for device in 0..driver.device_count()? as i32 {
        if driver.default_pool(device)? == pool {
            let is_peer = |change: &&Access| {
                change.kind == CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE as u32
                    && change.device != device
                    && change.flags != 0
            };
            let mut peers = changes.iter().filter(is_peer);
            return peers.try_for_each(|peer| admit(device, peer.device));
        }
    }
    Ok(())
}

/// Makes `call`, which lets the current context reach `context`.
///
/// By the driver's rules that opens only plain allocations. But a plain copy between cards works
/// on the driver's pool and not on mapped pages, and programs that copy so make this call first.
pub(crate) fn enable(context: usize, call: impl FnOnce() -> Outcome) -> Outcome {
    let (runtime, outcome) = (Runtime::get()?, call());
    let open = || {
        let owner = runtime.context(context)?.ok_or(Status::INVALID_CONTEXT)?;
        admit(owner.device(), runtime.driver.current_device()?)
    };
    if matches!(outcome, Ok(()) | Err(Status::PEER_ACCESS_ALREADY_ENABLED))
        && serving().is_some()
        && let Err(status) = open()
    {
        log::warn!("peer access does not reach tallow's blocks: {status}");
    }
    outcome
}

/// Makes `call`, which copies on `stream`. Between cards that cannot reach each other's pages the
/// driver copies only if it is told their contexts, so there that is done instead.
///
/// # Safety
///
/// As for `cuMemcpyAsync`.
pub(crate) unsafe fn copy(
    to: u64,
    from: u64,
    bytes: usize,
    stream: NamedStream,
    call: impl FnOnce() -> Outcome,
) -> Outcome {
    let (runtime, Some(gpus)) = (Runtime::get()?, serving()) else {
        return call();
    };
    let driver = &runtime.driver;
    let contexts = || {
        let cards = [to, from].map(|address| Some(gpus.card_covering(address)?.ordinal() as i32));
        cards.iter().flatten().next()?;
        let copier = runtime.device_of(Some(stream)).ok()?;
        let is_closed = |&card: &i32| card != copier && !peers::of(card).contains(&copier);
        cards.into_iter().flatten().find(is_closed)?;
        let context = |address, card: Option<i32>| {
            let device = card.or_else(|| device_at(driver, address))?;
            let known = runtime.contexts.on_device(device);
            let known = known.first().map(|context| context.handle());
            known.or_else(|| attribute(driver, address, Attribute::CU_POINTER_ATTRIBUTE_CONTEXT))
        };
        Some((context(to, cards[0])?, context(from, cards[1])?))
    };
    match contexts() {
        // SAFETY: the caller's own copy, with a context of each end's device.
        Some((to_context, from_context)) => unsafe {
            driver.cuMemcpyPeerAsync(to, to_context, from, from_context, bytes, stream.handle())
        },
        None => call(),
    }
}

/// `None` for host memory.
fn device_at(driver: &Driver, address: u64) -> Option<i32> {
    let ask = |question| attribute(driver, address, question);
    let kind = ask(Attribute::CU_POINTER_ATTRIBUTE_MEMORY_TYPE)?;
    let device = ask(Attribute::CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL)?;
    (kind == CUmemorytype::CU_MEMORYTYPE_DEVICE as usize).then_some(device as i32)
}

/// `attribute` must be no larger than a word.
fn attribute(driver: &Driver, address: u64, attribute: Attribute) -> Option<usize> {
    // SAFETY: the call takes any address, and writes at most a word, low bytes first.
    output(|out: *mut usize| unsafe {
        driver.cuPointerGetAttribute(out.cast(), attribute as u32, address)
    })
    .ok()
}

fn admit(device: i32, peer: i32) -> Outcome {
    peers::admit(device, peer, || {
        let gpu = serving().and_then(|gpus| gpus.opened(device));
        let gpu = gpu.filter(|_| Safeguard::EarlierMappings.is_on());
        let mut cards = gpu.iter().flat_map(|gpu| gpu.card().with_overflow());
        cards.try_for_each(|card| card.supply().mapper().grant_anew())
    })
}
