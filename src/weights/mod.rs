//! Models that are larger than the card.
//!
//! Each layer is loaded into a pool of its own. Those that the budget has no room for go to sleep
//! in pinned host memory, and keep their addresses. The card has a ring of two slots for them:
//!
//! ```text
//!   host      layer 1   layer 3   layer 5   layer 7      each is copied for each use
//!                 \         \        /         /
//!   card           slot 0    slot 1 ...                  two ordinary blocks
//!                  /    \     /    \
//!   addresses     1      5   3      7                    mapped for good, and only for reading
//! ```
//!
//! So the tensors stay what they were, and a step makes no memory call. A slot's users, which are
//! copies and turns, each wait on the device for the one before.

mod image;
mod layers;
mod loader;
mod loading;
mod ring;
mod slot;

pub use layers::{Layers, Turn};
pub use loader::Loader;
