//! The allocator as a program meets it: through the entry points, on the simulated driver.

mod actors;
mod captures;
mod cards;
mod complaints;
mod defragmentation;
mod endings;
mod events;
mod faults;
mod limits;
mod neighbours;
mod overflow;
#[cfg(feature = "spill")]
mod plans;
mod platforms;
mod pools;
mod probing;
mod reports;
mod reuse;
mod settings;
mod sleep;
#[cfg(feature = "spill")]
mod spill_files;
mod streams;
mod support;
mod threads;
