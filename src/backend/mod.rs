//! All that a pool needs from a device: pages, mappings and fences.

pub(crate) mod cuda;
#[cfg(target_os = "linux")]
pub(crate) mod host;
mod status;

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

pub use status::Status;

/// The result of a driver call.
pub(crate) type Outcome<T = ()> = Result<T, Status>;

/// What a device can do. None of it changes.
#[derive(Clone, Debug)]
pub(crate) struct Properties {
    /// The device's memory, in bytes.
    pub(crate) capacity: u64,
    /// The sizes and addresses of pages are multiples of this.
    pub(crate) granule: u64,
    /// Where pages can be mapped. Without it pages cannot be mapped at all: a page's handle is its
    /// address, and no block may span two pages.
    pub(crate) addresses: Option<Range<u64>>,
    /// Where addresses are rationed, about how many more [`Memory::reserve`] can give.
    pub(crate) spare_addresses: u64,
    /// Whether its memory is the host's too, so that a cache keeps it from the whole machine.
    pub(crate) shares_host_memory: bool,
    /// Whether a page can be at any number of places at once.
    pub(crate) has_aliases: bool,
    /// Whether a new page is paid for by the byte, when it is first touched.
    pub(crate) faults_pages_in: bool,
}

impl Properties {
    /// Whether it has virtual memory. See [`Self::addresses`].
    pub(crate) fn can_map(&self) -> bool {
        self.addresses.is_some()
    }
}

/// A page, as its back end knows it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Handle(pub(crate) u64);

/// The memory of one device.
pub(crate) trait Backend: Send + Sync {
    fn properties(&self) -> &Properties;

    /// Readies the calling thread for the calls of [`Memory`], until the result is dropped.
    fn enter(&self) -> Outcome<Box<dyn Memory + '_>>;

    /// Has the device's other allocators give back what they hold idle. Returns the bytes that
    /// they keep, because the frees are still queued.
    fn empty_other_caches(&self) -> Outcome<u64> {
        Err(Status::NOT_SUPPORTED)
    }

    /// Whether the program lets a stream be put behind another for the sake of memory.
    fn may_stall_streams(&self) -> bool {
        true
    }

    /// Whether [`Memory::release_behind`] works: the pages are blocks of the driver's own pool.
    fn can_release_behind(&self) -> bool {
        false
    }
}

/// The costly calls. One that fails has changed nothing.
pub(crate) trait Memory {
    /// The bytes that no process has taken, if the device can tell.
    fn free_bytes(&self) -> Outcome<Option<u64>>;

    fn create(&self, size: u64) -> Outcome<Handle>;

    /// No queued work may use the page. Its memory returns with its last mapping.
    fn release(&self, page: Handle, size: u64) -> Outcome;

    /// Like [`Self::release`], for a page that the queued work of the caller's `stream` may use.
    fn release_behind(&self, _page: Handle, _stream: usize) -> Outcome {
        Err(Status::NOT_SUPPORTED)
    }

    /// `range` must be unmapped, and as long as the page.
    fn map(&self, page: Handle, range: Range<u64>) -> Outcome;

    /// Like [`Self::map`], for an idle page that is mapped at `home`. That mapping stays usable
    /// until it is unmapped, but without aliases it no longer leads to the same memory.
    fn map_again(&self, page: Handle, _home: u64, range: Range<u64>) -> Outcome {
        self.map(page, range)
    }

    /// Makes new mappings usable. `range` must consist of whole mappings.
    fn grant(&self, range: Range<u64>) -> Outcome;

    /// Like [`Self::grant`], but a write there faults.
    fn grant_reading(&self, _range: Range<u64>) -> Outcome {
        Err(Status::NOT_SUPPORTED)
    }

    /// `range` must be one mapping that no queued work uses: this does not wait.
    fn unmap(&self, range: Range<u64>) -> Outcome;

    /// `size` more addresses at which pages can be mapped.
    fn reserve(&self, _size: u64) -> Outcome<Range<u64>> {
        Err(Status::NOT_SUPPORTED)
    }

    /// Gives back what one call of [`Self::reserve`] gave. Nothing may be mapped there.
    fn unreserve(&self, _range: Range<u64>) -> Outcome {
        Err(Status::NOT_SUPPORTED)
    }
}

/// How much a fence may disturb the program.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum FenceMode {
    /// It is made in a call of the program's that names the stream, and may do what that does.
    InCall,
    /// Like `InCall`, for a stream that is ending, perhaps together with its context.
    Last,
    /// It must not order any of the program's work behind any other.
    Harmless,
    /// It may stall other streams.
    MayStall,
}

/// The legacy stream and the blocking streams of a context each wait for the other's earlier work.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Ordering {
    Legacy,
    Blocking,
    Apart,
}

/// A queue of work. Any thread may call these.
pub(crate) trait Stream: Send + Sync {
    /// A fence behind all work queued so far, unless none can be made just now.
    fn fence(&self, mode: FenceMode) -> Option<Arc<dyn Fence>>;

    /// Orders later work behind `fence`, without blocking. Only for the stream's own users.
    fn wait_for(&self, fence: &dyn Fence) -> Outcome;

    /// Whether it is a legacy or a per-thread stream. Only its own users can fence those without
    /// disturbing other streams.
    fn is_default(&self) -> bool {
        false
    }

    /// Whether this thread can fence it without holding up any other stream.
    fn can_be_fenced(&self) -> bool {
        true
    }

    /// The calling thread's per-thread stream in its context.
    fn callers_own(&self) -> Option<Box<dyn Stream>> {
        None
    }

    /// How it is ordered with the other streams of its context.
    fn ordering(&self) -> Ordering {
        Ordering::Apart
    }

    /// The id of its context, if a wait for that context waits for it too.
    fn context(&self) -> Option<u64> {
        None
    }

    /// What the program calls it.
    fn handle(&self) -> Option<usize> {
        None
    }

    /// Whether it is a real stream, whose work ends by itself and which can wait for a
    /// fence. Otherwise it stands for something that only the program can end.
    fn is_real(&self) -> bool {
        true
    }

    /// From now on its handle is invalid, although its work may still be running.
    fn close(&self) {}
}

/// A point in a queue of work.
pub(crate) trait Fence: Send + Sync {
    /// Whether the work before it has ended. In doubt, no.
    fn has_passed(&self) -> bool;

    /// Blocks until it has passed.
    fn wait(&self) -> Outcome;

    /// Like [`Self::wait`], but gives [`Status::NOT_READY`] once `limit` is over.
    fn wait_within(self: Arc<Self>, _limit: Duration) -> Outcome {
        self.wait()
    }

    /// Has `order` make a stream wait for its event, unless there is nothing left to wait for.
    fn with_event(&self, _order: &dyn Fn(usize) -> Outcome) -> Outcome {
        self.has_passed().then_some(()).ok_or(Status::NOT_READY)
    }
}

/// Stands for a fence where there is no work left to wait for.
pub(crate) struct Passed;

impl Fence for Passed {
    fn has_passed(&self) -> bool {
        true
    }

    fn wait(&self) -> Outcome {
        Ok(())
    }
}
