//! A caching, defragmenting GPU memory allocator for candle, Burn and cudarc.

mod hook;
pub mod plan;
mod size;

#[doc(hidden)]
pub use hook::shim;
pub use size::{Bytes, Size, SizeError, parse_size};
