//! Losses that are found a few rows at a time, so that the logits never exist whole.

use std::ops::Range;

use candle_core::backprop::GradStore;
use candle_core::{D, DType, Result, Tensor, Var, bail};

use super::gradients::backward_into;
use super::tape::{Tape, is_tracked};

impl Tape<'_> {
    /// The mean cross-entropy of `head(states)` against `targets`, for `rows` tokens at a time.
    ///
    /// `states` has one more dimension than `targets`. Tokens whose target is `padding` count for
    /// nothing; if all are, the loss is 0. See [`Self::sum_in_chunks`] for what `head` may use.
    ///
    /// # Errors
    /// If the shapes do not match or `rows` is 0. Those of `head` and of candle.
    pub fn cross_entropy(
        &mut self,
        states: &Tensor,
        mut head: impl FnMut(&Tensor) -> Result<Tensor>,
        targets: &Tensor,
        padding: Option<i64>,
        rows: usize,
    ) -> Result<Tensor> {
        if states.dims().split_last().map(|(_, tokens)| tokens) != Some(targets.dims()) {
            let (states, targets) = (states.shape(), targets.shape());
            bail!("the states {states:?} need one more dimension than the targets {targets:?}");
        }
        let states = states.reshape((targets.elem_count(), states.dim(D::Minus1)?))?;
        let targets = targets.flatten_all()?.to_dtype(DType::I64)?;
        let counts = match padding {
            Some(padding) => targets.ne(padding)?,
            None => Tensor::ones(targets.shape(), DType::U8, targets.device())?,
        };
        let targets = counts.where_cond(&targets, &targets.zeros_like()?)?;
        let counts = counts.to_dtype(DType::F32)?;

        let sum = self.sum_in_chunks(&states, rows, |states, range| {
            let part = |all: &Tensor| all.narrow(0, range.start, range.len())?.unsqueeze(1);
            let logits = head(states)?.to_dtype(DType::F32)?;
            // Any shift gives the same loss, so no gradient need flow through this one.
            let logits = logits.broadcast_sub(&logits.detach().max_keepdim(1)?)?;
            let all = logits.exp()?.sum_keepdim(1)?.log()?;
            ((all - logits.gather(&part(&targets)?, 1)?)? * part(&counts)?)?.sum_all()
        })?;
        // Last, or the gradients by the logits would be too small for 16 bits.
        sum / counts.sum_all()?.maximum(1f32)?
    }

    /// The sum of `loss` over chunks of `rows` rows of `input`. It is given each chunk with its range.
    ///
    /// Each chunk's gradients are found at once, so `loss` runs only once. It may use variables, but
    /// no result of a segment other than through `input`.
    ///
    /// # Errors
    /// If `rows` is 0, or `loss` uses such a result. Those of `loss` and of candle.
    pub fn sum_in_chunks(
        &mut self,
        input: &Tensor,
        rows: usize,
        mut loss: impl FnMut(&Tensor, Range<usize>) -> Result<Tensor>,
    ) -> Result<Tensor> {
        let (count, is_input_tracked) = (input.dim(0)?, is_tracked(input));
        if rows == 0 || count == 0 {
            bail!("a loss in chunks needs rows, and has {count} in chunks of {rows}");
        }
        let (mut values, mut by_chunk) = (Vec::new(), Vec::new());
        let mut gradients = GradStore::default();
        for start in (0..count).step_by(rows) {
            let length = rows.min(count - start);
            let mut chunk = input.detach().narrow(0, start, length)?;
            if is_input_tracked {
                chunk = Var::from_tensor(&chunk)?.into_inner();
            }
            let value = loss(&chunk, start..start + length)?.sum_all()?;
            backward_into(&mut gradients, &value)?;
            values.push(value.detach());
            by_chunk.push((length, gradients.remove(&chunk)));
        }
        let by_input = match by_chunk.iter().any(|(_, gradient)| gradient.is_some()) {
            true => {
                let or_zeros = |(length, gradient): (usize, Option<Tensor>)| {
                    gradient.map_or_else(|| input.narrow(0, 0, length)?.zeros_like(), Ok)
                };
                let parts = by_chunk.into_iter().map(or_zeros);
                Some((
                    input.clone(),
                    Tensor::cat(&parts.collect::<Result<Vec<_>>>()?, 0)?,
                ))
            }
            false => None,
        };
        self.add_finished(&Tensor::stack(&values, 0)?.sum_all()?, gradients, by_input)
    }
}
