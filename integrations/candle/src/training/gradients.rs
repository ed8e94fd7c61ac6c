//! Adds gradients up, and finds the variables that have none.

use candle_core::backprop::GradStore;
use candle_core::{Result, Tensor, Var};

/// Turns the gradients of several small batches into those of one large batch.
///
/// ```
/// # use candle_core::{Device, Tensor, Var};
/// # let weight = Var::new(1f32, &Device::Cpu)?;
/// let mut whole = tallow_candle::Accumulator::new();
/// for batch in [&[1f32, 2.][..], &[6.]] {
///     let loss = Tensor::new(batch, &Device::Cpu)?.broadcast_mul(&weight)?.mean_all()?;
///     whole.add(tallow_candle::Tape::new().backward(&loss)?, batch.len())?;
/// }
/// assert_eq!(whole.finish().get(&weight).unwrap().to_scalar::<f32>()?, 3.);
/// # Ok::<(), candle_core::Error>(())
/// ```
#[derive(Debug, Default)]
pub struct Accumulator {
    /// The mean so far, which unlike a sum cannot overflow 16 bits.
    mean: GradStore,
    count: usize,
}

impl Accumulator {
    /// One that has nothing yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds the gradients of a loss that is the mean over `count` items, such as the tokens that are
    /// not padding. Take them from a [tape](crate::Tape), even an empty one: candle's own `backward`
    /// also gives those by each batch's constants, which would pile up here.
    ///
    /// # Errors
    /// If candle cannot add them.
    pub fn add(&mut self, mut gradients: GradStore, count: usize) -> Result<()> {
        if count == 0 {
            return Ok(());
        }
        self.count += count;
        let share = count as f64 / self.count as f64;
        scale(&mut self.mean, |mean| mean * (1.0 - share))?;
        scale(&mut gradients, |gradient| gradient * share)?;
        self.mean.extend(gradients)
    }

    /// The gradients of the mean over all items.
    pub fn finish(self) -> GradStore {
        self.mean
    }
}

/// The names of the `variables` that got no gradient, in order.
///
/// Some of candle's fused operations have no backward pass and say nothing of it, among them
/// `rms_norm`, `softmax_last_dim` and the rotary embeddings. What lies before them is never trained.
/// For a `VarMap`, pass `&*map.data().lock().unwrap()`.
pub fn without_gradient<'a, Name: AsRef<str>>(
    gradients: &GradStore,
    variables: impl IntoIterator<Item = (Name, &'a Var)>,
) -> Vec<String> {
    let left_out = (variables.into_iter()).filter(|(_, one)| gradients.get(one).is_none());
    let mut names: Vec<_> = left_out.map(|(name, _)| name.as_ref().to_owned()).collect();
    names.sort_unstable();
    names
}

/// Adds to `sum` the gradients of `loss` by its variables. candle would also keep those by frozen
/// weights, and with each gradient the intermediates that it was made from.
pub(super) fn backward_into(sum: &mut GradStore, loss: &Tensor) -> Result<()> {
    let mut found = loss.backward()?;
    for variable in (loss.sorted_nodes().into_iter()).filter(|node| node.is_variable()) {
        if let Some(gradient) = found.remove(variable) {
            let total = add_to(sum.remove(variable), &gradient)?;
            sum.insert(variable, total);
        }
    }
    Ok(())
}

pub(super) fn add_to(sum: Option<Tensor>, term: &Tensor) -> Result<Tensor> {
    let term = term.detach();
    sum.map_or_else(|| Ok(term.clone()), |sum| sum + &term)
}

/// Replaces each gradient in turn, so that only one exists twice at a time.
pub(super) fn scale(all: &mut GradStore, change: impl Fn(Tensor) -> Result<Tensor>) -> Result<()> {
    for id in Vec::from_iter(all.get_ids().copied()) {
        if let Some(gradient) = all.get_id(id).map(Tensor::detach) {
            all.insert_id(id, change(gradient)?);
        }
    }
    Ok(())
}
