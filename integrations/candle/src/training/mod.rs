//! Training in less memory. candle keeps every intermediate of a forward pass until the backward
//! pass ends; a [`Tape`] keeps the ends of each segment, and makes the rest again on the way back.

mod check;
mod cut;
mod evidence;
mod gradients;
mod loss;
mod name;
mod rationing;
mod replay;
mod spill;
mod tape;
mod trainer;

pub use gradients::{Accumulator, without_gradient};
pub use replay::{dropout, is_replaying, remember};
pub use tape::Tape;
pub use trainer::{Step, Trainer};
