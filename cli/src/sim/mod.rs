//! What `tallow sim` adds to the simulated driver: a build without a toolkit, and a verdict.

pub mod burn;
pub mod nvcc;
pub mod owners;
pub mod smi;
pub mod toolkit;
pub mod verdict;
