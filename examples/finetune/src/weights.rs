//! A model's weights, and which of them are trained.

use std::collections::HashMap;
use std::path::Path;

use anyhow::Result;
use candle_core::{DType, Device, Tensor, Var, safetensors};
use candle_nn::VarBuilder;

use crate::gpt::{Config, Gpt};

pub struct Weights {
    by_name: HashMap<String, Tensor>,
    /// For each layer. With these, all else is frozen.
    adapters: Vec<[Tensor; 2]>,
}

impl Weights {
    /// With a `rank` of 0 every weight is trained, and otherwise only adapters (LoRA).
    pub fn load(file: &Path, config: &Config, rank: usize, device: &Device) -> Result<Self> {
        let mut by_name = HashMap::new();
        for (name, tensor) in safetensors::load(file, device)? {
            // Those are masks.
            if !name.ends_with(".attn.bias") && !name.ends_with(".masked_bias") {
                let tensor = tensor.to_dtype(DType::F32)?;
                let tensor = if rank == 0 { trained(&tensor)? } else { tensor };
                by_name.insert(name.trim_start_matches("transformer.").to_owned(), tensor);
            }
        }
        // candle cannot seed its generator on the CPU.
        let (width, mut random) = (config.n_embd, fastrand::Rng::with_seed(1));
        let adapter = |_| {
            let down = (0..width * rank).map(|_| (random.f32() - 0.5) / (width as f32).sqrt());
            let down = Tensor::from_iter(down, device)?.reshape((width, rank))?;
            let up = Tensor::zeros((rank, 3 * width), DType::F32, device)?;
            Ok([trained(&down)?, trained(&up)?])
        };
        let layers = if rank == 0 { 0 } else { config.n_layer };
        let adapters = (0..layers).map(adapter).collect::<Result<_>>()?;
        Ok(Self { by_name, adapters })
    }

    pub fn model(&self, config: &Config, device: &Device) -> Result<Gpt> {
        let weights = VarBuilder::from_tensors(self.by_name.clone(), DType::F32, device);
        Ok(Gpt::load(config, &weights, &self.adapters)?)
    }

    pub fn variables(&self) -> Result<Vec<Var>> {
        let all = self.by_name.values().chain(self.adapters.iter().flatten());
        let trained = all.filter(|tensor| tensor.is_variable());
        trained
            .map(|tensor| Ok(Var::from_tensor(tensor)?))
            .collect()
    }

    /// Writes an ordinary model, with the adapters merged in.
    pub fn save(mut self, file: &Path) -> Result<()> {
        for (index, [down, up]) in self.adapters.iter().enumerate() {
            if let Some(weight) = self
                .by_name
                .get_mut(&format!("h.{index}.attn.c_attn.weight"))
            {
                *weight = (&*weight + down.matmul(up)?)?;
            }
        }
        Ok(safetensors::save(&self.by_name, file)?)
    }
}

fn trained(tensor: &Tensor) -> Result<Tensor> {
    Ok(Var::from_tensor(tensor)?.into_inner())
}
