//! A simulated CUDA driver that checks the order of memory use and **runs no kernel**.
//!
//! The driver is a real `libcuda.so.1`, embedded in this crate, so the code under test is the code
//! that ships. It queues work for each stream, finishes it late, and records a [`Violation`]
//! wherever a real driver would corrupt memory in silence. There are three ways to use it:
//!
//! - [`isolated`] runs one test in a process of its own, with a [`Sim`] to control the driver.
//! - [`Simulation`] runs any command on it, and gathers a [`Report`] from all its processes.
//! - [`Sim::load`] loads it into this process.
//!
//! ```
//! use tallow_sim::{GIB, Rule, Settings, Sim, cuda::Stream};
//!
//! let sim = Sim::load(&Settings::new().cards([GIB]))?;
//! let cuda = sim.cuda();
//! cuda.bind(0)?;
//! let other = cuda.create_stream()?;
//! let address = cuda.alloc_async(512, Stream::PER_THREAD)?;
//! cuda.fill(address, 0, 512, other)?; // Nothing orders this behind the allocation.
//! assert_eq!(sim.violations()[0].rule, Rule::UseBeforeAllocation);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod control;
pub mod cuda;
mod error;
mod files;
mod isolate;
mod loader;
mod protocol;
mod report;
mod simulation;

pub use control::{Held, Sim};
pub use error::Error;
pub use files::{cache_directory, libraries, write_libraries};
pub use isolate::{isolated, isolated_on_card, isolated_with};
pub use protocol::{Code, GIB, MIB, Model, Quirk, Rule, Settings, Work};
pub use report::{Refusal, Report, Violation};
pub use simulation::Simulation;
