//! How a message names a segment.

use std::fmt;
use std::panic::Location;

use candle_core::Error;

#[derive(Clone, Copy, Debug)]
pub(super) struct Name {
    index: usize,
    place: &'static Location<'static>,
}

impl Name {
    #[track_caller]
    pub(super) fn new(index: usize) -> Self {
        let place = Location::caller();
        Self { index, place }
    }

    pub(super) fn index(self) -> usize {
        self.index
    }

    pub(super) fn has_changed(self) -> Error {
        Error::msg(format!(
            "{self} gave another result the second time, so its gradients would be wrong. Use \
             `tallow_candle::dropout` or `remember` for random numbers, and change no weight or \
             cache before `backward`"
        ))
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "segment {} ({})", self.index + 1, self.place)
    }
}
