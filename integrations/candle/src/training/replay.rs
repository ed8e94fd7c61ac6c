//! Lets a segment that draws random numbers give the same result twice.

use std::cell::RefCell;
use std::collections::VecDeque;

use candle_core::{Result, Tensor, bail};

thread_local! {
    /// That of the segment which this thread is running.
    static MEMORY: RefCell<Option<Memory>> = const { RefCell::new(None) };
}

/// What one segment has [remembered](remember), oldest first.
#[derive(Default)]
pub(super) struct Memory {
    tensors: VecDeque<Tensor>,
    has_run: bool,
}

impl Memory {
    /// Runs a segment. The first run fills the memory, and the second empties it.
    pub(super) fn run<T>(&mut self, segment: impl FnOnce() -> T) -> T {
        struct Restore<'a>(&'a mut Memory, Option<Memory>);
        impl Drop for Restore<'_> {
            fn drop(&mut self) {
                *self.0 = MEMORY.replace(self.1.take()).unwrap_or_default();
                self.0.has_run = true;
            }
        }
        let outer = MEMORY.replace(Some(std::mem::take(self)));
        let _restore = Restore(self, outer);
        segment()
    }
}

/// Whether this thread is running a [segment](crate::Tape::checkpoint) for the second time. A side
/// effect, such as an update of running figures, should then be left out.
pub fn is_replaying() -> bool {
    MEMORY.with_borrow(|memory| memory.as_ref().is_some_and(|memory| memory.has_run))
}

/// Gives the tensor that `make` makes, as a constant. In the second run of a
/// [segment](crate::Tape::checkpoint) it gives that of the first, and does not call `make`.
///
/// # Errors
/// Those of `make`; or if the second run asks for more tensors than the first.
pub fn remember(make: impl FnOnce() -> Result<Tensor>) -> Result<Tensor> {
    if is_replaying() {
        let next = MEMORY.with_borrow_mut(|memory| memory.as_mut()?.tensors.pop_front());
        let Some(tensor) = next else {
            bail!("a segment asked to remember more in its second run than in its first");
        };
        return Ok(tensor);
    }
    // The second run does not call `make`, so nothing may be remembered within it.
    let tensor = Memory::default().run(make)?.detach();
    MEMORY.with_borrow_mut(|memory| {
        if let Some(memory) = memory {
            memory.tensors.push_back(tensor.clone());
        }
    });
    Ok(tensor)
}

/// Like `candle_nn::ops::dropout`, but a [segment](crate::Tape::checkpoint) gets the same mask in both
/// its runs. That keeps one byte for each element.
///
/// # Errors
/// If `probability` is not from 0 up to less than 1, or candle fails.
pub fn dropout(input: &Tensor, probability: f32) -> Result<Tensor> {
    if !(0.0..1.0).contains(&probability) {
        bail!("the probability of dropout is {probability}, and must be from 0 up to less than 1");
    } else if probability == 0.0 {
        return Ok(input.clone());
    }
    let draw = || Tensor::rand(0f32, 1f32, input.shape(), input.device())?.ge(probability);
    let kept = remember(draw)?.to_dtype(input.dtype())?;
    input * (kept / f64::from(1.0 - probability))?
}
