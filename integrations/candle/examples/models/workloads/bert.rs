//! BERT serving. Batches that differ a hundredfold in size are what fragments a cache.

use std::sync::Arc;

use candle_core::{DType, Device, Result};
use candle_transformers::models::bert::{BertModel, Config};

use super::{Requests, Step, Workload, weights};

pub struct Serving {
    model: Arc<BertModel>,
    vocabulary: usize,
    largest_batch: usize,
    requests: Requests,
}

impl Serving {
    pub fn base(device: &Device) -> Result<Self> {
        Self::new(&Config::default(), 32, device)
    }

    /// Its kernels are so short that the host's calls set the pace.
    pub fn mini_lm(device: &Device) -> Result<Self> {
        let config = Config {
            hidden_size: 384,
            num_hidden_layers: 6,
            intermediate_size: 1536,
            ..Config::default()
        };
        Self::new(&config, 1, device)
    }

    fn new(config: &Config, largest_batch: usize, device: &Device) -> Result<Self> {
        let model = BertModel::load(weights::random(DType::F32, device), config)?;
        Ok(Self {
            model: Arc::new(model),
            vocabulary: config.vocab_size,
            largest_batch,
            requests: Requests::default(),
        })
    }

    /// Serves other requests with the same weights.
    pub fn sibling(&self, seed: u64) -> Self {
        Self {
            model: Arc::clone(&self.model),
            requests: Requests(seed),
            ..*self
        }
    }
}

impl Workload for Serving {
    fn step(&mut self) -> Result<Step> {
        let (model, requests) = (&self.model, &mut self.requests);
        let shape = (
            requests.between(1, self.largest_batch),
            requests.between(16, 256),
        );
        let tokens = requests.tokens(shape, self.vocabulary, &model.device)?;
        let states = model.forward(&tokens, &tokens.zeros_like()?, None)?;
        Ok(Step {
            tokens: tokens.elem_count(),
            output: states.mean(1)?.flatten_all()?.to_vec1()?,
        })
    }
}
