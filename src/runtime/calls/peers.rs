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

/// Where the rows of a copy come from or go to.
#[derive(Clone, Copy)]
pub(crate) struct End {
    pub(crate) address: u64,
    pub(crate) row_pitch: u64,
    pub(crate) plane_pitch: u64,
}

/// A copy of planes of rows of bytes.
pub(crate) struct Rows {
    /// Where they go and where they come from, if that is a device address.
    ends: [Option<End>; 2],
    extent: [u64; 3],
}

impl Rows {
    /// `None` if rows or planes would overlap, which is for the driver to refuse.
    pub(crate) fn new(
        to: Option<End>,
        from: Option<End>,
        extent @ [bytes, rows, planes]: [u64; 3],
    ) -> Option<Self> {
        let fits = |end: &End| {
            (rows <= 1 || bytes <= end.row_pitch)
                && (planes <= 1 || rows * end.row_pitch <= end.plane_pitch)
        };
        let ends = [to, from];
        ends.iter()
            .flatten()
            .all(fits)
            .then_some(Self { ends, extent })
    }

    pub(crate) fn one(to: u64, from: u64, bytes: usize) -> Option<Self> {
        let end = |address| End {
            address,
            row_pitch: 0,
            plane_pitch: 0,
        };
        Self::new(Some(end(to)), Some(end(from)), [bytes as u64, 1, 1])
    }
}

/// Refuses a copy to a layer that streams, and one from such a layer outside its turn.
pub(crate) fn admit_copy(rows: Option<&Rows>, stream: NamedStream) -> Outcome {
    let Runtime { driver, turns, .. } = Runtime::get()?;
    let [to, from] = rows.map_or([None; 2], |rows| rows.ends);
    to.map_or(Ok(()), |to| turns.admit_write(to.address))?;
    from.map_or(Ok(()), |from| {
        turns.admit_copy(driver, from.address, stream)
    })
}

/// Makes `call`, which copies `rows` on `stream`. Between cards that cannot reach each other's pages
/// the driver copies only if it is told their contexts, so there that is done instead, row by row.
///
/// # Safety
///
/// As for `cuMemcpyAsync`, for each row.
pub(crate) unsafe fn copy(
    rows: Option<Rows>,
    stream: NamedStream,
    call: impl FnOnce() -> Outcome,
) -> Outcome {
    admit_copy(rows.as_ref(), stream)?;
    let (runtime, Some(gpus), Some(Rows { ends, extent })) = (Runtime::get()?, serving(), rows)
    else {
        return call();
    };
    let (driver, [to, from]) = (&runtime.driver, ends);
    let Some(ends) = to.zip(from).map(<[End; 2]>::from) else {
        return call();
    };
    let [to, from] = ends.map(|end| end.address);
    let contexts = || {
        let cards = [to, from].map(|address| Some(gpus.card_covering(address)?.ordinal() as i32));
        cards.iter().flatten().next()?;
        let copier = runtime.device_of(Some(stream)).ok()?;
        let is_closed = |&card: &i32| card != copier && !peers::of(card).contains(&copier);
        cards.into_iter().flatten().find(is_closed)?;
        // The copier's context may be new, after a reset.
        runtime.stream(stream).ok()?;
        runtime.notice_ends(|_| true);
        let context = |address, card: Option<i32>| {
            let device = card.or_else(|| device_at(driver, address))?;
            let known = runtime.contexts.on_device(device);
            let known = known.first().map(|context| context.handle());
            known.or_else(|| attribute(driver, address, Attribute::CU_POINTER_ATTRIBUTE_CONTEXT))
        };
        Some((context(to, cards[0])?, context(from, cards[1])?))
    };
    let Some((to_context, from_context)) = contexts() else {
        return call();
    };
    let [bytes, rows, planes] = extent;
    (0..planes * rows).try_for_each(|index| {
        let (plane, row) = (index / rows, index % rows);
        let [to, from] =
            ends.map(|end| end.address + plane * end.plane_pitch + row * end.row_pitch);
        let (bytes, stream) = (bytes as usize, stream.handle());
        // SAFETY: a part of the caller's own copy, with a context of each end's device.
        unsafe { driver.cuMemcpyPeerAsync(to, to_context, from, from_context, bytes, stream) }
    })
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
