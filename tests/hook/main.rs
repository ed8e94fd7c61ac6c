//! The allocator as a program meets it: through the entry points, on the simulated driver.

mod defragmentation;
mod limits;
mod overflow;
#[cfg(feature = "spill")]
mod plans;
mod pools;
mod probing;
mod reuse;
mod sleep;
#[cfg(feature = "spill")]
mod spill_files;
mod support;
