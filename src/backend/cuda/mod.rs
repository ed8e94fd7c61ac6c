//! The CUDA back end.

pub(crate) mod capture;
mod context;
mod driver;
pub(crate) mod gate;
mod host_pages;
mod memory;
mod named_stream;
mod page_kind;
pub(crate) mod peers;
mod pinned;
pub(crate) mod pools;
mod primary;
mod stream;
mod transfer;

pub(crate) use context::Context;
pub(crate) use driver::{Driver, output};
pub(crate) use host_pages::HostPages;
pub(crate) use memory::CudaBackend;
pub(crate) use named_stream::NamedStream;
pub(crate) use page_kind::Access;
pub(crate) use pinned::PinnedBackend;
pub(crate) use stream::{CudaStream, this_thread};
pub(crate) use transfer::{Link, Piece, Pinned};

pub(crate) const MAX_DEVICES: usize = 64;

/// The handle of a context's legacy stream, and what a null handle usually means.
pub(crate) const LEGACY_STREAM: usize = 0x1;
/// The handle of a different stream for each pair of thread and context.
pub(crate) const PER_THREAD_STREAM: usize = 0x2;
