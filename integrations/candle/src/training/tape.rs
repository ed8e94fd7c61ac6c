//! The segments of one forward pass, and the way back through them.

use std::fmt;
use std::panic::Location;

use candle_core::backprop::GradStore;
use candle_core::{DType, Error, Result, Tensor};
use tallow::Usage;

use super::check::Comparison;
use super::cut::{Cut, Gate};
use super::gradients::{backward_into, scale};
use super::replay::Memory;
use crate::Device;

type Function<'a> = Box<dyn FnMut(&[Tensor]) -> Result<Vec<Tensor>> + 'a>;

/// Records a forward pass in segments, of which only the inputs and results stay in memory.
///
/// ```
/// use candle_core::{Device, Tensor, Var};
///
/// let layers = [(); 4].map(|()| Var::randn(0f32, 0.1, (8, 8), &Device::Cpu).unwrap());
/// let mut tape = tallow_candle::Tape::new();
/// let mut x = Tensor::randn(0f32, 1.0, (2, 8), &Device::Cpu)?;
/// for layer in &layers {
///     x = tape.checkpoint(&x, |x| x.matmul(layer)?.tanh())?;
/// }
/// let gradients = tape.backward(&x.sqr()?.mean_all()?)?;
/// assert!(gradients.get(&layers[0]).is_some());
/// # Ok::<(), candle_core::Error>(())
/// ```
#[derive(Default)]
pub struct Tape<'a> {
    /// A step can depend only on earlier ones.
    steps: Vec<Step<'a>>,
    gate: Gate,
    /// How many segments have run.
    count: usize,
    /// Segments from this index on keep their intermediates.
    first_kept: Option<usize>,
    /// Where the segments' memory is measured.
    meter: Option<Device>,
}

enum Step<'a> {
    Segment(Segment<'a>),
    /// A scalar whose gradients were found at once.
    Finished {
        result: Cut,
        /// By the variables that were used beside the input.
        gradients: GradStore,
        /// The input, and the gradient by that.
        input: Option<(Tensor, Tensor)>,
    },
}

struct Segment<'a> {
    name: Name,
    function: Function<'a>,
    inputs: Vec<Tensor>,
    /// `None` for a result that depends on no variable.
    results: Vec<Option<Cut>>,
    memory: Memory,
}

/// How a message names a segment.
#[derive(Clone, Copy, Debug)]
pub(super) struct Name {
    index: usize,
    place: &'static Location<'static>,
}

impl<'a> Tape<'a> {
    /// An empty tape, for one forward and one backward pass.
    pub fn new() -> Self {
        Self::default()
    }

    /// One that recomputes only so many of its first segments, and measures them.
    pub(super) fn measured(device: &Device, recomputes: usize) -> Self {
        let mut tape = Self::new();
        (tape.meter, tape.first_kept) = (Some(device.clone()), Some(recomputes));
        tape
    }

    /// Runs `segment` on `input`, and lets go of all that it makes but its result. It runs again in
    /// [`Self::backward`], and must then give the same result: see [`dropout`](crate::dropout).
    ///
    /// It may use any other tensor too, also the results of earlier segments.
    ///
    /// # Errors
    /// Those of `segment`, or of copying its result.
    #[track_caller]
    pub fn checkpoint(
        &mut self,
        input: &Tensor,
        mut segment: impl FnMut(&Tensor) -> Result<Tensor> + 'a,
    ) -> Result<Tensor> {
        let segment = move |inputs: &[Tensor]| Ok(vec![segment(&inputs[0])?]);
        Ok(self.checkpoint_many(&[input], segment)?.remove(0))
    }

    /// Like [`Self::checkpoint`], with any number of inputs and results.
    ///
    /// # Errors
    /// The same.
    #[track_caller]
    pub fn checkpoint_many(
        &mut self,
        inputs: &[&Tensor],
        mut segment: impl FnMut(&[Tensor]) -> Result<Vec<Tensor>> + 'a,
    ) -> Result<Vec<Tensor>> {
        let (inputs, mut memory) = (
            Vec::from_iter(inputs.iter().copied().cloned()),
            Memory::default(),
        );
        let values = memory.run(|| segment(&inputs))?;
        let index = self.count;
        self.count += 1;
        if self.first_kept.is_some_and(|first| index >= first) {
            return Ok(values);
        }
        let cut = |value| is_tracked(value).then(|| Cut::new(value, &self.gate));
        let results = values.iter().map(|value| cut(value).transpose());
        let results = results.collect::<Result<Vec<_>>>()?;
        let visible = values.iter().zip(&results).map(|(value, cut)| match cut {
            Some(cut) => cut.tensor().clone(),
            None => value.detach(),
        });
        let visible = visible.collect();
        self.steps.push(Step::Segment(Segment {
            name: Name {
                index,
                place: Location::caller(),
            },
            function: Box::new(segment),
            inputs,
            results,
            memory,
        }));
        Ok(visible)
    }

    /// Records a scalar `value`, with its `gradients` by variables and its gradient by an `input`.
    pub(super) fn add_finished(
        &mut self,
        value: &Tensor,
        gradients: GradStore,
        input: Option<(Tensor, Tensor)>,
    ) -> Result<Tensor> {
        let result = Cut::new(value, &self.gate)?;
        let visible = result.tensor().clone();
        self.steps.push(Step::Finished {
            result,
            gradients,
            input,
        });
        Ok(visible)
    }

    /// The gradients of `loss` by every variable that it depends on, for any of candle's optimizers.
    ///
    /// # Errors
    /// If a segment gives another result than the first time, or `loss` depends on another tape's
    /// segment. Those of the segments and of candle.
    pub fn backward(self, loss: &Tensor) -> Result<GradStore> {
        self.go_back(loss.clone()).map(|(gradients, _)| gradients)
    }

    /// Also returns the peak of each segment that it has measured, in their order.
    pub(super) fn go_back(mut self, loss: Tensor) -> Result<(GradStore, Vec<(Name, u64)>)> {
        let mut peaks = Vec::new();
        let (mut sum, mut comparisons) = (GradStore::default(), Vec::new());
        self.gate.set_open(true);
        backward_into(&mut sum, &loss)?;
        // It holds the intermediates of the segments that were kept.
        drop(loss);
        while let Some(step) = self.steps.pop() {
            match step {
                Step::Segment(segment) => {
                    let name = segment.name;
                    let go_back = || segment.go_back(&mut sum, &mut comparisons);
                    let (outcome, usage) = match &self.meter {
                        Some(device) => device.measure(go_back),
                        None => (go_back(), Usage::default()),
                    };
                    peaks.extend(outcome?.then_some((name, usage.peak)));
                }
                Step::Finished {
                    result,
                    mut gradients,
                    input,
                } => {
                    let Some(factor) = result.take_gradient() else {
                        continue;
                    };
                    let times = |one: Tensor| one.broadcast_mul(&factor.to_dtype(one.dtype())?);
                    scale(&mut gradients, times)?;
                    sum.extend(gradients)?;
                    if let Some((input, gradient)) = input {
                        backward_into(&mut sum, &seed(&input, &times(gradient)?)?)?;
                    }
                }
            }
        }
        // The first segment that has changed explains the others.
        for (name, comparison) in comparisons.iter().rev() {
            if comparison.differs()? {
                return Err(name.has_changed());
            }
        }
        peaks.reverse();
        Ok((sum, peaks))
    }
}

impl Drop for Tape<'_> {
    fn drop(&mut self) {
        self.gate.set_open(false);
    }
}

impl fmt::Debug for Tape<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Tape of {} segments", self.count)
    }
}

impl Segment<'_> {
    /// Says whether it ran, which it does only if a gradient has reached it.
    fn go_back(
        mut self,
        sum: &mut GradStore,
        checks: &mut Vec<(Name, Comparison)>,
    ) -> Result<bool> {
        let arrived = self.results.iter().enumerate().filter_map(|(index, cut)| {
            let cut = cut.as_ref()?;
            Some((index, cut.tensor(), cut.take_gradient()?))
        });
        let arrived = Vec::from_iter(arrived);
        if arrived.is_empty() {
            return Ok(false);
        }
        let values = self.memory.run(|| (self.function)(&self.inputs))?;
        let (mut seeds, name) = (Vec::new(), self.name);
        for (index, first, gradient) in arrived {
            let value = values.get(index).ok_or_else(|| name.has_changed())?;
            let comparison = Comparison::new(first, value)?;
            checks.push((name, comparison.ok_or_else(|| name.has_changed())?));
            seeds.push(seed(value, &gradient)?.to_device(values[0].device())?);
        }
        backward_into(sum, &Tensor::stack(&seeds, 0)?).map(|()| true)
    }
}

impl Name {
    pub(super) fn index(self) -> usize {
        self.index
    }

    fn has_changed(self) -> Error {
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

/// A scalar whose gradient by `value` is `gradient`. Its own value means nothing.
fn seed(value: &Tensor, gradient: &Tensor) -> Result<Tensor> {
    (value * gradient)?.sum_all()?.to_dtype(DType::F32)
}

/// Whether a gradient could flow from it to a variable.
pub(super) fn is_tracked(tensor: &Tensor) -> bool {
    !tensor.sorted_nodes().is_empty()
}
