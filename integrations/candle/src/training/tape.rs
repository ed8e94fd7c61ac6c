//! The segments of one forward pass, and the way back through them.

use std::fmt;
use std::rc::Rc;

use candle_core::backprop::GradStore;
use candle_core::{DType, Error, Result, Tensor};
use tallow::{Turn, Usage};

use super::check::Comparison;
use super::cut::{Cut, Gate};
use super::evidence::Findings;
use super::gradients::{backward_into, scale};
use super::name::Name;
use super::rationing::Rationing;
use super::replay::Memory;
use crate::Layers;

type Function<'a> = Box<dyn FnMut(&[Tensor]) -> Result<Run<'a>> + 'a>;

/// One run of a segment.
struct Run<'a> {
    values: Vec<Tensor>,
    /// The turn of a streaming layer. Gradients can pass through the values only while it lasts.
    turn: Option<Box<dyn Held + 'a>>,
}

trait Held {}

impl<T> Held for T {}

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
    /// The results of its segments, oldest first.
    cuts: Vec<Rc<Cut>>,
    rationing: Option<Rationing>,
}

/// The tape holds an earlier segment's result by its cut, so that it can leave the device.
enum Input {
    Result(Rc<Cut>),
    Other(Tensor),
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
    inputs: Vec<Input>,
    /// `None` for a result that depends on no variable.
    results: Vec<Option<Rc<Cut>>>,
    memory: Memory,
}

impl<'a> Tape<'a> {
    /// An empty tape, for one forward and one backward pass.
    pub fn new() -> Self {
        Self::default()
    }

    pub(super) fn rationed(rationing: Rationing) -> Self {
        let mut tape = Self::new();
        tape.rationing = Some(rationing);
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
        self.record(inputs, move |inputs| {
            let (values, turn) = (segment(inputs)?, None);
            Ok(Run { values, turn })
        })
    }

    /// Like [`Self::checkpoint`], for a segment that uses the layer with this `index`. The layer has
    /// a second turn on the way back, so it may be one that streams.
    ///
    /// # Errors
    /// The same, and those of [`Layers::enter`](tallow::Layers::enter).
    #[track_caller]
    pub fn checkpoint_layer<L>(
        &mut self,
        layers: &'a Layers<L>,
        index: usize,
        input: &Tensor,
        mut segment: impl FnMut(&L, &Tensor) -> Result<Tensor> + 'a,
    ) -> Result<Tensor> {
        let results = self.record(&[input], move |inputs| {
            let turn = layers.enter(index)?;
            let values = vec![segment(&turn, &inputs[0])?];
            let turn = Turn::streams(&turn).then(|| Box::new(turn) as _);
            Ok(Run { values, turn })
        });
        Ok(results?.remove(0))
    }

    #[track_caller]
    fn record(
        &mut self,
        inputs: &[&Tensor],
        mut segment: impl FnMut(&[Tensor]) -> Result<Run<'a>> + 'a,
    ) -> Result<Vec<Tensor>> {
        let (inputs, mut memory) = (
            Vec::from_iter(inputs.iter().copied().cloned()),
            Memory::default(),
        );
        let (index, name) = (self.count, Name::new(self.count));
        let run = memory.run(|| segment(&inputs));
        let Run { values, turn } = run.map_err(|error| self.blame(name, error))?;
        self.count += 1;
        if turn.is_none() && (self.rationing.as_ref()).is_some_and(|one| one.keeps(index)) {
            return Ok(values);
        }
        let hold = |input: Tensor| match self.cuts.iter().rfind(|cut| cut.is(&input)) {
            Some(cut) => Input::Result(Rc::clone(cut)),
            None => Input::Other(input),
        };
        let inputs = inputs.into_iter().map(hold).collect();
        let (mut results, mut visible) = (Vec::new(), Vec::new());
        for value in values {
            let cut = is_tracked(&value).then(|| Cut::new(&value, &self.gate));
            let cut = cut.transpose()?.map(Rc::new);
            visible.push(
                cut.as_ref()
                    .map_or_else(|| Ok(value.detach()), |cut| cut.tensor())?,
            );
            self.cuts.extend(cut.clone());
            if let Some(rationing) = self.rationing.as_mut().filter(|_| cut.is_some()) {
                rationing.admit(&self.cuts)?;
            }
            results.push(cut);
        }
        self.steps.push(Step::Segment(Segment {
            name,
            function: Box::new(segment),
            inputs,
            results,
            memory,
        }));
        Ok(visible)
    }

    /// Names the segment in which a trainer has run out of memory.
    fn blame(&self, name: Name, error: Error) -> Error {
        match (self.rationing.as_ref()).and_then(|one| one.device().explain(&error)) {
            Some(_) => error.context(format!("in {name}")),
            None => error,
        }
    }

    /// Records a scalar `value`, with its `gradients` by variables and its gradient by an `input`.
    pub(super) fn add_finished(
        &mut self,
        value: &Tensor,
        gradients: GradStore,
        input: Option<(Tensor, Tensor)>,
    ) -> Result<Tensor> {
        let result = Cut::new(value, &self.gate)?;
        let visible = result.tensor()?;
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

    /// Also returns what it has measured.
    pub(super) fn go_back(mut self, loss: Tensor) -> Result<(GradStore, Findings)> {
        // Each cut then goes with the last segment that needs it.
        self.cuts.clear();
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
                    let (outcome, usage) = match &self.rationing {
                        Some(rationing) => rationing.device().measure(go_back),
                        None => (go_back(), Usage::default()),
                    };
                    peaks.extend(
                        outcome
                            .map_err(|error| self.blame(name, error))?
                            .then_some((name, usage.peak)),
                    );
                }
                Step::Finished {
                    result,
                    mut gradients,
                    input,
                } => {
                    let Some(factor) = result.take_gradient() else {
                        continue;
                    };
                    let times = |one: Tensor| {
                        // The factor may be out of the range of 16 bits.
                        let wide = if one.dtype() == DType::F64 {
                            DType::F64
                        } else {
                            DType::F32
                        };
                        let product = one.to_dtype(wide)?.broadcast_mul(&factor.to_dtype(wide)?);
                        product?.to_dtype(one.dtype())
                    };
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
        let spilled = self.rationing.as_ref().map_or(0, Rationing::spilled_bytes);
        Ok((
            sum,
            Findings {
                segments: peaks,
                spilled,
            },
        ))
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
            Some((index, cut, cut.take_gradient()?))
        });
        let arrived = Vec::from_iter(arrived);
        if arrived.is_empty() {
            return Ok(false);
        }
        let inputs = self.inputs.iter().map(|input| match input {
            Input::Result(cut) => cut.tensor(),
            Input::Other(tensor) => Ok(tensor.clone()),
        });
        let inputs = inputs.collect::<Result<Vec<_>>>()?;
        let Run {
            values,
            turn: _turn,
        } = self.memory.run(|| (self.function)(&inputs))?;
        let (mut seeds, name) = (Vec::new(), self.name);
        for (index, first, gradient) in arrived {
            let value = values.get(index).ok_or_else(|| name.has_changed())?;
            let comparison = Comparison::new(&first.tensor()?, value)?;
            checks.push((name, comparison.ok_or_else(|| name.has_changed())?));
            seeds.push(seed(value, &gradient)?.to_device(values[0].device())?);
        }
        backward_into(sum, &Tensor::stack(&seeds, 0)?).map(|()| true)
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
