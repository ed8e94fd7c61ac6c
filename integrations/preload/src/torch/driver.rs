//! The driver calls of the pluggable allocator. They go through tallow, as a program's would.

use std::collections::BTreeMap;
use std::ptr::null_mut;
use std::sync::{Mutex, MutexGuard, PoisonError};

use crate::allocator::{SUCCESS, call};

/// The error is the driver's status.
pub type Outcome<T = ()> = Result<T, u32>;

pub const OUT_OF_MEMORY: u32 = 2;
/// The default stream cannot be used, because a stream that it waits for is capturing.
const CAPTURE_IMPLICIT: u32 = 906;
const NON_BLOCKING: u32 = 1;
const DISABLE_TIMING: u32 = 2;
const RELAXED_CAPTURE: u32 = 2;

/// By device. Each is retained for good, as the CUDA runtime does too.
static PRIMARY_CONTEXTS: Mutex<BTreeMap<i32, usize>> = Mutex::new(BTreeMap::new());
/// By device, for [`free_unused`].
static IDLE_STREAMS: Mutex<BTreeMap<i32, usize>> = Mutex::new(BTreeMap::new());

/// A stream, with the device whose primary context is current while it is used. That tells the
/// default streams apart, which all have the handle 0.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Stream {
    device: i32,
    handle: usize,
}

/// Whether a stream's work goes into a CUDA graph.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Capture {
    None,
    /// With the capture's id.
    Active(u64),
    /// The stream cannot be used until a capture has ended.
    Blocked,
}

impl Stream {
    /// # Safety
    ///
    /// `handle` must be a stream for as long as the result is used.
    pub unsafe fn new(device: i32, handle: usize) -> Self {
        Self { device, handle }
    }

    pub fn device(self) -> i32 {
        self.device
    }

    pub fn allocate(self, bytes: usize) -> Outcome<u64> {
        // SAFETY: the stream is valid, and the call writes only to its output.
        self.with(|stream| unsafe {
            output(|out| call!(cuMemAllocAsync(out: *mut u64, bytes: usize, stream: usize)))
        })
    }

    /// # Safety
    ///
    /// The stream must be behind all work on the block.
    pub unsafe fn free(self, address: u64) -> Outcome {
        // SAFETY: the stream is valid, and the caller vouches for the block.
        self.with(|stream| checked(unsafe { call!(cuMemFreeAsync(address: u64, stream: usize)) }))
    }

    pub fn capture(self) -> Outcome<Capture> {
        let (mut status, mut capture) = (0, 0);
        let (out, id, unused) = (&raw mut status, &raw mut capture, null_mut());
        // SAFETY: the stream is valid, and the last three outputs may be null.
        let asked = self.with(|stream| unsafe {
            checked(call!(cuStreamGetCaptureInfo_v2(
                stream: usize, out: *mut u32, id: *mut u64,
                unused: *mut usize, unused: *mut usize, unused: *mut usize
            )))
        });
        match asked.map(|()| status) {
            Ok(0) => Ok(Capture::None),
            Ok(1) => Ok(Capture::Active(capture)),
            Ok(_) | Err(CAPTURE_IMPLICIT) => Ok(Capture::Blocked),
            Err(status) => Err(status),
        }
    }

    /// An event behind all that is queued on the stream.
    pub fn record(self) -> Outcome<Event> {
        let flags = DISABLE_TIMING;
        let is_capturing = self.capture()? != Capture::None;
        // SAFETY: the stream is valid, and the calls write only to their outputs.
        self.with(|stream| unsafe {
            // An event must be of its stream's context, but asking for that would spoil a capture.
            let context = if is_capturing {
                primary_context(self.device)?
            } else {
                output(|out| call!(cuStreamGetCtx(stream: usize, out: *mut usize)))?
            };
            in_context(context, || {
                let event = output(|out| call!(cuEventCreate(out: *mut usize, flags: u32)))?;
                let owned = Event(event);
                checked(call!(cuEventRecord(event: usize, stream: usize))).map(|()| owned)
            })
        })
    }

    pub fn wait_for(self, &Event(event): &Event) -> Outcome {
        let flags = 0;
        // SAFETY: the stream and the event are valid.
        self.with(|stream| unsafe {
            checked(call!(cuStreamWaitEvent(stream: usize, event: usize, flags: u32)))
        })
    }

    fn synchronize(self) -> Outcome {
        // SAFETY: the stream is valid.
        self.with(|stream| checked(unsafe { call!(cuStreamSynchronize(stream: usize)) }))
    }

    fn with<T>(self, work: impl FnOnce(usize) -> Outcome<T>) -> Outcome<T> {
        on_device(self.device, || work(self.handle))
    }
}

/// A recorded event.
pub struct Event(usize);

impl Event {
    pub fn has_finished(&self) -> bool {
        let event = self.0;
        // SAFETY: the event is valid.
        beside_captures(|| checked(unsafe { call!(cuEventQuery(event: usize)) })).is_ok()
    }

    pub fn synchronize(&self) -> Outcome {
        let event = self.0;
        // SAFETY: the event is valid.
        beside_captures(|| checked(unsafe { call!(cuEventSynchronize(event: usize)) }))
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        let event = self.0;
        // SAFETY: the event is valid, and nobody else has it.
        unsafe { call!(cuEventDestroy_v2(event: usize)) };
    }
}

/// Frees a block on a stream that has no other work, since the block's own may be capturing or
/// gone by now.
///
/// # Safety
///
/// All work on the block must have finished.
pub unsafe fn free_unused(device: i32, address: u64) -> Outcome {
    let known = locked(&IDLE_STREAMS).get(&device).copied();
    let flags = NON_BLOCKING;
    // SAFETY: the call writes only to its output.
    let create = |out| unsafe { call!(cuStreamCreate(out: *mut usize, flags: u32)) };
    let handle = known.map_or_else(|| on_device(device, || output(create)), Ok)?;
    let handle = *locked(&IDLE_STREAMS).entry(device).or_insert(handle);
    let stream = Stream { device, handle };
    // SAFETY: the caller vouches for the block.
    beside_captures(|| unsafe { stream.free(address) })
}

/// The devices that PyTorch has asked for memory.
pub fn devices() -> Vec<i32> {
    locked(&PRIMARY_CONTEXTS).keys().copied().collect()
}

/// The free and the total bytes.
pub fn memory_info(device: i32) -> Outcome<(u64, u64)> {
    let mut total = 0;
    let second = &raw mut total;
    // SAFETY: the call writes only to its outputs.
    let ask = |out| unsafe { call!(cuMemGetInfo_v2(out: *mut usize, second: *mut usize)) };
    let free = on_device(device, || output(ask))?;
    Ok((free as u64, total as u64))
}

/// Waits for the default stream, and gives back idle memory: tallow's, and the driver's pool's.
pub fn trim(device: i32) -> Outcome {
    let idle = locked(&IDLE_STREAMS).get(&device).copied();
    for handle in idle.into_iter().chain([0]) {
        let stream = Stream { device, handle };
        if stream.capture()? == Capture::None {
            beside_captures(|| stream.synchronize())?;
        }
    }
    let keep = 0;
    // SAFETY: the first call writes only to its output, which the second takes.
    let trim = || unsafe {
        let pool = output(|out| call!(cuDeviceGetDefaultMemPool(out: *mut usize, device: i32)))?;
        checked(call!(cuMemPoolTrimTo(pool: usize, keep: usize)))
    };
    beside_captures(|| on_device(device, trim))
}

/// Lets `work` make calls that would otherwise spoil a capture on some other stream.
fn beside_captures(work: impl FnOnce() -> Outcome) -> Outcome {
    let mut swapped = RELAXED_CAPTURE;
    let mode = &raw mut swapped;
    // SAFETY: the pointer is valid.
    let swap = || checked(unsafe { call!(cuThreadExchangeStreamCaptureMode(mode: *mut u32)) });
    swap()?;
    work().and(swap())
}

/// PyTorch may not have made the device's context current yet, and frees under any device.
fn on_device<T>(device: i32, work: impl FnOnce() -> Outcome<T>) -> Outcome<T> {
    in_context(primary_context(device)?, work)
}

fn in_context<T>(context: usize, work: impl FnOnce() -> Outcome<T>) -> Outcome<T> {
    // SAFETY: the context is retained, or that of a valid stream.
    checked(unsafe { call!(cuCtxPushCurrent_v2(context: usize)) })?;
    let outcome = work();
    // SAFETY: the call writes only to its output.
    let _ = output(|out| unsafe { call!(cuCtxPopCurrent_v2(out: *mut usize)) });
    outcome
}

fn primary_context(device: i32) -> Outcome<usize> {
    if let Some(&context) = locked(&PRIMARY_CONTEXTS).get(&device) {
        return Ok(context);
    }
    // Not under the lock, since the driver loads libraries as it starts.
    let flags = 0;
    // SAFETY: the calls write only to their output.
    let context = unsafe {
        checked(call!(cuInit(flags: u32)))?;
        output(|out| call!(cuDevicePrimaryCtxRetain(out: *mut usize, device: i32)))?
    };
    locked(&PRIMARY_CONTEXTS).insert(device, context);
    Ok(context)
}

pub fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

fn output<T: Default>(call: impl FnOnce(*mut T) -> u32) -> Outcome<T> {
    let mut value = T::default();
    checked(call(&raw mut value)).map(|()| value)
}

fn checked(status: u32) -> Outcome {
    (status == SUCCESS).then_some(()).ok_or(status)
}
