//! Whether a segment gave the same result twice.

use candle_core::{DType, Result, Tensor};

/// A card may add in another order each time, which moves a result by about this many roundings.
const ROUNDINGS: f32 = 8.0;
/// Larger values that stay the same are taken for a mask, whose size would hide every difference.
const MASK: f32 = 1e4;
/// What a difference counts for at most, and if it is not a number.
const HUGE: f32 = 1e25;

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
        let is_either_a_number = first.eq(&first)?.maximum(&second.eq(&second)?)?;
        let differs = first.ne(&second)?.minimum(&is_either_a_number)?;
        let (size, distance) = (first.abs()?, (&first - second)?.abs()?);
        let (zeros, huge) = (
            size.zeros_like()?,
            Tensor::full(HUGE, size.shape(), size.device())?,
        );
        let distance = distance.lt(HUGE)?.where_cond(&distance, &huge)?;
        let counts = differs.maximum(&size.lt(MASK)?)?.minimum(&size.lt(HUGE)?)?;
        let sums = [
            differs.where_cond(&distance, &zeros)?.sum_all()?,
            counts.where_cond(&size, &zeros)?.sum_all()?,
        ];
        let sums = Tensor::stack(&sums, 0)?;
        Ok(Some(Self { sums, tolerance }))
    }

    pub(super) fn differs(&self) -> Result<bool> {
        let sums = self.sums.to_vec1::<f32>()?;
        Ok(sums[0] > self.tolerance * sums[1] + f32::MIN_POSITIVE)
    }
}
