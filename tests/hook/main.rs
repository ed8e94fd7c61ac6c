//! The allocator as a program meets it: through the entry points, on the simulated driver.

mod actors;
mod books;
mod buffers;
mod captures;
mod cards;
mod complaints;
mod debugging;
mod defragmentation;
mod drop_in;
mod dry_runs;
mod endings;
mod events;
mod faults;
mod fixed_arena;
mod footprint;
mod graph_pool;
mod idle_release;
mod layers;
mod limits;
mod neighbours;
mod overflow;
mod owners;
#[cfg(feature = "spill")]
mod plans;
mod platforms;
mod pools;
mod probing;
mod real_card;
mod reports;
mod reuse;
#[cfg(debug_assertions)]
mod safeguards;
mod scopes;
mod settings;
mod sleep;
#[cfg(feature = "spill")]
mod spill_files;
mod streams;
mod stress;
mod support;
mod threads;
