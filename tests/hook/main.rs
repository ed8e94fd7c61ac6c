//! The allocator as a program meets it: through the entry points, on the simulated driver.

mod defragmentation;
mod pools;
mod reuse;
mod support;
