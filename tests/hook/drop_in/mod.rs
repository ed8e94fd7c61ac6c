//! Programs that are right on the driver alone, and so must be right with tallow's defaults.

mod blind_spots;
mod contexts;
mod deadlocks;
mod peers;
mod pointers;
mod starving;
mod unified;
