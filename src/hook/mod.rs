//! The driver entry points that tallow takes over, and the ways to install them.

pub mod shim;
