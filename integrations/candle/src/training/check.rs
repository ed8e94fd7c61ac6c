//! Whether a segment gave the same result twice.

use candle_core::{DType, Result, Tensor};

/// A card may add in another order each time, which moves a result by about this many roundings.
const ROUNDINGS: f32 = 8.0;

/// It stays on the device until it is [read](Self::differs), since reading waits for the device.
pub(super) struct Comparison {
    /// The sums of the differences' magnitudes, and of the first result's.
    sums: Tensor,
    tolerance: f32,
}

impl Comparison {
    /// `None` if the two have not even the same shape and type.
    pub(super) fn new(first: &Tensor, second: &Tensor) -> Result<Option<Self>> {
        if (first.shape(), first.dtype()) != (second.shape(), second.dtype()) {
            return Ok(None);
        }
        let tolerance = match first.dtype() {
            _ if first.device().is_cpu() => 0.0,
            // One rounding here is as much as the difference that a changed mask may make.
            DType::BF16 => 1.0 / 256.0,
            DType::F16 => 1.0 / 2048.0,
            _ => ROUNDINGS * f32::EPSILON,
        };
        let [first, second] = [first, second].map(|one| one.detach().to_dtype(DType::F32));
        let (first, second) = (first?, second?);
        // Masks hold infinities, which would hide every difference.
        let finite_sum = |values: Tensor| {
            let magnitudes = values.abs()?;
            let is_finite = magnitudes.lt(f32::INFINITY)?;
            is_finite
                .where_cond(&magnitudes, &magnitudes.zeros_like()?)?
                .sum_all()
        };
        let sums = Tensor::stack(&[finite_sum((&first - second)?)?, finite_sum(first)?], 0)?;
        Ok(Some(Self { sums, tolerance }))
    }

    pub(super) fn differs(&self) -> Result<bool> {
        let sums = self.sums.to_vec1::<f32>()?;
        Ok(sums[0] > self.tolerance * sums[1] + f32::MIN_POSITIVE)
    }
}
