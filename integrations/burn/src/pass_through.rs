//! Has CubeCL pass each tensor on to tallow, except while it captures a graph.
//!
//! CubeCL allocates nothing while it records. It serves the recorded run from what its own pools
//! have kept of the warm-up runs, and they keep nothing if each tensor is passed on. So they are
//! switched on for the length of a capture. Nothing announces one, but a launch observer is called
//! before each kernel, and can ask.
//!
//! All threads share the stream that records, and nothing announces another thread's upload or
//! read. So in a program that uses Burn on several threads, a capture is cancelled while it warms
//! up. Burn then runs the closure at each replay.

use std::mem;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, Once, PoisonError};

use cubecl::MemoryAllocationMode;
use cubecl::client::Client;
use cubecl::logging::{LaunchObservation, LaunchObserver};
use cubecl_environment::stream::{self, StreamId, StreamPolicy};

/// CubeCL keeps its allocation modes on a stack. A launch can come while Burn has entries of its
/// own there, which it will pop later. So ours is pushed more often than Burn's ever nest.
const DEPTH: usize = 16;

/// Never locked across a call that waits for CubeCL's thread, which launches kernels too.
static GPUS: Mutex<Vec<Gpu>> = Mutex::new(Vec::new());

struct Gpu {
    ordinal: usize,
    client: Client,
    /// Whose capture CubeCL's pools are switched on for. Each thread has a `StreamId` of its own,
    /// although all share one stream.
    capturer: Option<StreamId>,
}

/// What a GPU needs before this thread's next kernel.
#[derive(Clone, Copy)]
enum Change {
    /// This thread has begun a capture.
    UsePools,
    /// Another thread's work could go into the graph in place of running.
    CancelCapture,
    /// The capture has ended.
    PassThrough,
}

/// CubeCL loses waits between streams in this mode, so the GPU must have only one.
pub(crate) fn begin(ordinal: usize, client: Client) {
    static OBSERVER: Once = Once::new();

    pass_through(&client);
    gpus().push(Gpu {
        ordinal,
        client,
        capturer: None,
    });
    OBSERVER.call_once(|| {
        let observation = LaunchObservation::new(Arc::new(Observer));
        // CubeCL has room for one observer, and only this text tells that it was taken.
        if format!("{observation:?}").contains("replaced_an_observer: true") {
            log::warn!("the program observes CubeCL's launches, so graphs need `CubeMode::Pages`");
        } else {
            mem::forget(observation);
        }
    });
}

/// Whether CubeCL's pools are switched on for a capture, of any thread, that is still under way.
pub(crate) fn is_capturing(ordinal: usize) -> bool {
    (gpus().iter()).any(|gpu| gpu.ordinal == ordinal && gpu.is_capturing())
}

/// Brings every GPU's mode in line with its captures. A kernel is about to be queued if `launches`.
pub(crate) fn follow_captures(launches: bool) {
    // One thread at a time, and the others go on: they may be the ones that it waits for.
    static CHANGING: Mutex<()> = Mutex::new(());

    if next_change(launches).is_none() {
        return;
    }
    let Ok(_alone) = CHANGING.try_lock() else {
        return;
    };
    while let Some((index, change)) = next_change(launches) {
        let client = gpus()[index].client.clone();
        gpus()[index].capturer = matches!(change, Change::UsePools).then(StreamId::current);
        match change {
            Change::UsePools => repeat_mode(&client, MemoryAllocationMode::Auto, 2 * DEPTH),
            Change::PassThrough => pass_through(&client),
            Change::CancelCapture => {
                log::warn!(
                    "a graph capture is cancelled, since Burn is used on several threads: \
                     choose `CubeMode::Pages` to keep it"
                );
                // Under an id that did not begin it, this ends it with an error and no graph.
                drop(StreamId { value: u64::MAX }.executes(|| client.stop_capture()));
                pass_through(&client);
            }
        }
    }
}

fn next_change(launches: bool) -> Option<(usize, Change)> {
    let gpus = gpus();
    // The observer is not told the kernel's GPU. A thread that captures is taken to use its own.
    let is_bystander = || !gpus.iter().any(|gpu| gpu.client.is_capturing());
    let change = |gpu: &Gpu| match gpu.capturer {
        None => gpu.client.is_capturing().then_some(Change::UsePools),
        Some(_) if !gpu.is_capturing() => Some(Change::PassThrough),
        Some(_) => {
            (launches && (is_bystander() || has_several_threads())).then_some(Change::CancelCapture)
        }
    };
    (gpus.iter().enumerate()).find_map(|(index, gpu)| Some((index, change(gpu)?)))
}

/// CubeCL numbers each thread at its first use, so the next number tells how many there have been.
/// Tasks cannot be counted. To be called with [`GPUS`] locked.
fn has_several_threads() -> bool {
    // Each look uses a number up.
    static LOOKS: AtomicU64 = AtomicU64::new(0);
    let threads = StreamId::allocate().value - LOOKS.fetch_add(1, Relaxed);
    threads > 1 || stream::policy() == StreamPolicy::PerTask
}

impl Gpu {
    fn is_capturing(&self) -> bool {
        (self.capturer).is_some_and(|thread| thread.executes(|| self.client.is_capturing()))
    }
}

fn gpus() -> MutexGuard<'static, Vec<Gpu>> {
    GPUS.lock().unwrap_or_else(PoisonError::into_inner)
}

fn pass_through(client: &Client) {
    repeat_mode(client, MemoryAllocationMode::Dedicated, DEPTH);
}

/// `Auto` pops CubeCL's stack of modes, if there is anything on it. Any other mode is pushed.
#[allow(unsafe_code)]
fn repeat_mode(client: &Client, mode: MemoryAllocationMode, times: usize) {
    for _ in 0..times {
        // SAFETY: the mode only picks the pool of later tensors, and with one stream each is safe.
        unsafe { client.allocation_mode(mode) };
    }
}

struct Observer;

impl LaunchObserver for Observer {
    fn launched(&self, _kernel: &'static str) {
        follow_captures(true);
    }
}
