//! The GPU suite: tallow as seen through real candle tensors.
//!
//! It runs on whichever driver the program finds: under `tallow sim` on the simulated one, and
//! otherwise on the first card, which nothing else should be using (`--test-threads=1`). Tests that
//! need kernels are ignored unless `--include-ignored` is given. Tests that count or steer the
//! driver's calls use the simulated driver on every machine.

#![cfg(feature = "cuda")]

mod allocation;
mod arena;
mod device;
mod driver_calls;
mod fragmentation;
mod layers;
mod limits;
mod models;
mod planning;
mod pools;
mod recording;
mod reports;
#[cfg(debug_assertions)]
mod safeguards;
mod scopes;
#[path = "../../examples/server/server.rs"]
mod server;
mod statistics;
mod support;
mod threads;
mod training;
#[path = "../../examples/models/workloads/mod.rs"]
mod workloads;
