//! The simulated `libcuda.so.1`, with stand-ins for the CUDA runtime and NVIDIA's libraries.
//!
//! It has no dependencies, because `build.rs` compiles it with one call of rustc. Its layers,
//! lowest first:
//!
//! - `support`: data structures and parsers that know nothing of the driver's state.
//! - `model`: the driver's state and rules, in safe Rust.
//! - `call`: the one lock around the model, host waits, callbacks, fork and exit.
//! - `api`: the exported functions, which only translate.

mod api;
mod call;
mod model;
#[allow(dead_code, reason = "the library uses the rest")]
#[path = "../src/protocol/mod.rs"]
mod protocol;
mod support;

type Result<T = ()> = std::result::Result<T, protocol::Code>;

/// Fails with `code` unless `condition` holds.
fn require(condition: bool, code: protocol::Code) -> Result {
    if condition { Ok(()) } else { Err(code) }
}

/// Fails with `CUDA_ERROR_INVALID_VALUE` unless `condition` holds.
fn valid(condition: bool) -> Result {
    require(condition, protocol::Code::INVALID_VALUE)
}
