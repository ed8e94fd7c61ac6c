//! The driver entry points that tallow takes over, and the ways to install them.
//!
//! Neither candle nor Burn lets a program choose its allocator, so tallow stands at the driver's
//! door. There is one table of [`entries`] and three ways in: linked symbols ([`crate::link!`]), a
//! [shim](crate::shim) for a driver that is opened at run time, and the preload library. Until tallow is
//! installed, the entry points only keep track of streams and hand every call on.

mod allocate;
mod captures;
pub(crate) mod choice;
pub(crate) mod contexts;
mod cudart;
mod debug;
mod driver_pools;
pub mod entries;
mod events;
mod foreign_blocks;
pub(crate) mod forward;
mod graph_pool;
pub(crate) mod guests;
mod link;
pub(crate) mod observe;
mod peers;
pub(crate) mod pinned;
mod pointers;
mod room;
pub(crate) mod route;
pub(crate) mod runtime;
mod simulator;
pub(crate) mod streams;
mod sweeper;
pub(crate) mod visit;
mod waits;
