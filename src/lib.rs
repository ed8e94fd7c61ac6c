//! A caching, defragmenting GPU memory allocator for candle, Burn and cudarc.

mod size;

pub use size::{Bytes, Size, SizeError, parse_size};
