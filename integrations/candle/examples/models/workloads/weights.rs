//! Random weights, made on the device.

use candle_core::{DType, Device, Result, Shape, Tensor, bail};
use candle_nn::var_builder::SimpleBackend;
use candle_nn::{Init, VarBuilder};

pub fn random(dtype: DType, device: &Device) -> VarBuilder<'static> {
    VarBuilder::from_backend(Box::new(Random), dtype, device.clone())
}

struct Random;

impl SimpleBackend for Random {
    fn get(&self, shape: Shape, _: &str, init: Init, dtype: DType, on: &Device) -> Result<Tensor> {
        // A card generates no 16-bit numbers.
        match init {
            Init::Const(value) => Tensor::full(value as f32, shape, on)?.contiguous()?,
            _ => Tensor::randn(0f32, 0.02, shape, on)?,
        }
        .to_dtype(dtype)
    }

    fn get_unchecked(&self, name: &str, _: DType, _: &Device) -> Result<Tensor> {
        bail!("the random weight {name} needs a shape")
    }

    fn contains_tensor(&self, _: &str) -> bool {
        false
    }
}
