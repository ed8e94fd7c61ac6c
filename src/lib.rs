//! A caching, defragmenting GPU memory allocator for candle, Burn and cudarc.
