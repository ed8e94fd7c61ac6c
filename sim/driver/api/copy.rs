//! Copies and memsets, and when each makes the host wait.

use super::driver_status;
use super::pointers::In;
use crate::call::{Call, Needs};
use crate::model::memory::DEVICE_ADDRESSES;
use crate::model::work::{Job, Place, Reach};
use crate::support::contents::{Contents, Effect, Rows, Span};
use crate::support::host::HostMemory;
use crate::support::table::Handle;
use crate::{Result, valid};

/// One side of a `CUDA_MEMCPY2D`.
#[derive(Clone, Copy)]
#[repr(C)]
struct Side {
    x: u64,
    y: u64,
    memory_type: u32,
    host: u64,
    device: u64,
    array: u64,
    pitch: u64,
}

impl Side {
    fn address(self) -> Result<u64> {
        let base = match self.memory_type {
            1 => self.host,
            kind => valid(kind == 2 || kind == 4).map(|()| self.device)?,
        };
        Ok(base + self.y * self.pitch + self.x)
    }
}

/// `CUDA_MEMCPY2D`.
#[derive(Clone, Copy)]
#[repr(C)]
struct Rectangle {
    from: Side,
    to: Side,
    width: u64,
    rows: u64,
}

/// One side of a `CUDA_MEMCPY3D`.
#[derive(Clone, Copy)]
#[repr(C)]
struct Planes {
    x: u64,
    y: u64,
    z: u64,
    level: u64,
    memory_type: u32,
    host: u64,
    device: u64,
    array: u64,
    reserved: u64,
    pitch: u64,
    rows: u64,
}

impl Planes {
    fn nth(self, plane: u64) -> Side {
        Side {
            x: self.x,
            y: self.y + (self.z + plane) * self.rows,
            memory_type: self.memory_type,
            host: self.host,
            device: self.device,
            array: self.array,
            pitch: self.pitch,
        }
    }
}

/// `CUDA_MEMCPY3D`.
#[derive(Clone, Copy)]
#[repr(C)]
struct Volume {
    from: Planes,
    to: Planes,
    width: u64,
    rows: u64,
    planes: u64,
}

export! { Needs::Init, driver_status;
    // Addresses are unified, so they say which side is the host's.
    fn cuMemcpy | cuMemcpy_ptds | cuMemcpyHtoD_v2 | cuMemcpyHtoD_v2_ptds
        | cuMemcpyDtoH_v2 | cuMemcpyDtoH_v2_ptds | cuMemcpyDtoD_v2 | cuMemcpyDtoD_v2_ptds(
        call, to: u64, from: u64, bytes: u64,
    ) {
        copy(call, to, from, Rows::one(bytes), None, Reach::Copy)
    }
    fn cuMemcpyAsync | cuMemcpyAsync_ptsz | cuMemcpyHtoDAsync_v2 | cuMemcpyHtoDAsync_v2_ptsz
        | cuMemcpyDtoHAsync_v2 | cuMemcpyDtoHAsync_v2_ptsz
        | cuMemcpyDtoDAsync_v2 | cuMemcpyDtoDAsync_v2_ptsz(
        call, to: u64, from: u64, bytes: u64, stream: Handle,
    ) {
        copy(call, to, from, Rows::one(bytes), Some(stream), Reach::Copy)
    }
    fn cuMemcpyPeer | cuMemcpyPeer_ptds(
        call, to: u64, _to_context: Handle, from: u64, _from_context: Handle, bytes: u64,
    ) {
        copy(call, to, from, Rows::one(bytes), None, Reach::PeerCopy)
    }
    fn cuMemcpyPeerAsync | cuMemcpyPeerAsync_ptsz(
        call, to: u64, _to_context: Handle, from: u64, _from_context: Handle, bytes: u64,
        stream: Handle,
    ) {
        copy(call, to, from, Rows::one(bytes), Some(stream), Reach::PeerCopy)
    }
    fn cuMemcpy2D_v2 | cuMemcpy2D_v2_ptds | cuMemcpy2DUnaligned_v2 | cuMemcpy2DUnaligned_v2_ptds(
        call, rectangle: In<Rectangle>,
    ) {
        copy_rectangle(call, rectangle.get()?, None)
    }
    fn cuMemcpy2DAsync_v2 | cuMemcpy2DAsync_v2_ptsz(
        call, rectangle: In<Rectangle>, stream: Handle,
    ) {
        copy_rectangle(call, rectangle.get()?, Some(stream))
    }
    fn cuMemcpy3D_v2 | cuMemcpy3D_v2_ptds(call, volume: In<Volume>) {
        copy_volume(call, volume.get()?, None)
    }
    fn cuMemcpy3DAsync_v2 | cuMemcpy3DAsync_v2_ptsz(call, volume: In<Volume>, stream: Handle) {
        copy_volume(call, volume.get()?, Some(stream))
    }

    fn cuMemsetD8_v2 | cuMemsetD8_v2_ptds(call, to: u64, value: u8, count: u64) {
        fill(call, to, [value], count, 0)
    }
    fn cuMemsetD16_v2 | cuMemsetD16_v2_ptds(call, to: u64, value: u16, count: u64) {
        fill(call, to, value.to_ne_bytes(), count, 0)
    }
    fn cuMemsetD32_v2 | cuMemsetD32_v2_ptds(call, to: u64, value: u32, count: u64) {
        fill(call, to, value.to_ne_bytes(), count, 0)
    }
    fn cuMemsetD8Async | cuMemsetD8Async_ptsz(
        call, to: u64, value: u8, count: u64, stream: Handle,
    ) {
        fill(call, to, [value], count, stream)
    }
    fn cuMemsetD16Async | cuMemsetD16Async_ptsz(
        call, to: u64, value: u16, count: u64, stream: Handle,
    ) {
        fill(call, to, value.to_ne_bytes(), count, stream)
    }
    fn cuMemsetD32Async | cuMemsetD32Async_ptsz(
        call, to: u64, value: u32, count: u64, stream: Handle,
    ) {
        fill(call, to, value.to_ne_bytes(), count, stream)
    }
}

pub fn fill<const N: usize>(
    call: &mut Call,
    to: u64,
    value: [u8; N],
    count: u64,
    stream: Handle,
) -> Result {
    valid(count == 0 || (to != 0 && to.is_multiple_of(N as u64)))?;
    let pattern = std::array::from_fn(|index| value[index % N]);
    call.submit(
        stream,
        Job::fill(to, count.saturating_mul(N as u64), pattern),
    )
}

fn copy_volume(call: &mut Call, volume: Volume, stream: Option<Handle>) -> Result {
    valid(volume.planes <= 1 || volume.rows <= volume.to.rows.min(volume.from.rows))?;
    (0..volume.planes).try_for_each(|plane| {
        let rectangle = Rectangle {
            from: volume.from.nth(plane),
            to: volume.to.nth(plane),
            width: volume.width,
            rows: volume.rows,
        };
        copy_rectangle(call, rectangle, stream)
    })
}

fn copy_rectangle(call: &mut Call, rectangle: Rectangle, stream: Option<Handle>) -> Result {
    let Rectangle {
        from,
        to,
        width,
        rows,
    } = rectangle;
    valid(rows <= 1 || width <= to.pitch.min(from.pitch))?;
    let shape = Rows {
        width,
        rows,
        to_pitch: to.pitch,
        from_pitch: from.pitch,
    };
    copy(
        call,
        to.address()?,
        from.address()?,
        shape,
        stream,
        Reach::Copy,
    )
}

/// A copy on `stream`, or a synchronous one on the default stream.
pub fn copy(
    call: &mut Call,
    to: u64,
    from: u64,
    shape: Rows,
    stream: Option<Handle>,
    reach: Reach,
) -> Result {
    let key = call.operate(stream.unwrap_or(0))?;
    if shape.width == 0 || shape.rows == 0 {
        return Ok(());
    }
    valid(to != 0 && from != 0)?;
    let is_on_host = |address| !DEVICE_ADDRESSES.contains(&address);
    let is_pageable = |address| is_on_host(address) && call.region_at(address).is_none();
    let (reads_back, uploads) = (is_pageable(to), is_pageable(from));
    let callers = |address, pitch| {
        let bytes = shape.extent(pitch);
        // SAFETY: the caller vouches for its buffer during the call. A source is copied at once,
        // and for a target the call waits below; a fault, which ends that wait, cancels the copy.
        Span::whole(
            Contents::host(unsafe { HostMemory::borrowed(address, bytes) }),
            bytes,
        )
    };

    let source = if !uploads {
        Place::Known(from)
    } else if call.settings.contents || is_on_host(to) {
        let bytes = shape.extent(shape.from_pitch);
        let staged = Span::whole(Contents::sparse(), bytes);
        let from = callers(from, shape.from_pitch);
        Effect::Copy {
            to: staged.clone(),
            from,
            shape: Rows::one(bytes),
        }
        .apply();
        Place::Pageable(staged)
    } else {
        Place::Pageable(Span::default())
    };
    let target = match reads_back {
        false => Place::Known(to),
        // A replay must not write to a buffer that may be gone by then.
        true if call.is_capturing(key) => Place::Pageable(Span::default()),
        true => Place::Pageable(callers(to, shape.to_pitch)),
    };

    let waits = reads_back || (stream.is_none() && (is_on_host(to) || is_on_host(from)));
    let queued = call.submit_to(key, Job::copy(target, source, shape, reach), false);
    if waits && queued.is_some() {
        let work = call.work_on(key).clone();
        call.wait(&work)?;
    }
    Ok(())
}
