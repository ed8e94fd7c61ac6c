//! The CUDA back end.

pub(crate) mod capture;
mod context;
mod driver;
mod memory;
mod stream;

pub(crate) use context::Context;
pub(crate) use driver::{Driver, output};
pub(crate) use memory::CudaBackend;
pub(crate) use stream::CudaStream;

/// The handle of a context's legacy stream, and what a null handle usually means.
pub(crate) const LEGACY_STREAM: usize = 0x1;
/// The handle of a different stream for each pair of thread and context.
pub(crate) const PER_THREAD_STREAM: usize = 0x2;
