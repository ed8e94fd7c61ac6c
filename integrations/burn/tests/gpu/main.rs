//! The GPU suite: tallow as seen through real Burn tensors.
//!
//! It runs on whichever driver the program finds: under `tallow sim` on the simulated one, and
//! otherwise on the first card, which nothing else should be using (`--test-threads=1`). Tests that
//! need kernels are ignored unless `--include-ignored` is given. Tests that count or steer the
//! driver's calls use the simulated driver on every machine.

mod allocation;
mod graphs;
mod layers;
mod limits;
#[path = "../../examples/transformer/model.rs"]
mod model;
mod pools;
#[cfg(debug_assertions)]
mod safeguards;
mod setup;
mod support;
mod threads;
mod training;
