//! tallow as a shared library, for programs that cannot be rebuilt. `tallow run` preloads it.
//!
//! It exports the driver functions that tallow takes over, and the functions of a PyTorch pluggable
//! allocator. Nothing starts until one is called, so the shells and tools that inherit it pay
//! nothing. Then it follows a tallow that the program has installed, and only failing that installs
//! its own.

#![cfg(target_os = "linux")]

mod allocator;
mod exports;
mod logger;
mod settings;
mod torch;
