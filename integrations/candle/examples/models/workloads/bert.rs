//! BERT serving. Batches differ a hundredfold in size, which is what fragments a cache.

use candle_core::{DType, Device, Result};
use candle_transformers::models::bert::{BertModel, Config};

use super::{Requests, Step, Workload, weights};

pub struct Serving {
    model: BertModel,
    config: Config,
    requests: Requests,
}

impl Serving {
    pub fn new(device: &Device) -> Result<Self> {
        let config = Config::default();
        Ok(Self {
            model: BertModel::load(weights::random(DType::F32, device), &config)?,
            config,
            requests: Requests::default(),
        })
    }
}

impl Workload for Serving {
    fn step(&mut self) -> Result<Step> {
        let Self {
            model,
            config,
            requests,
        } = self;
        let shape = (requests.between(1, 32), requests.between(16, 256));
        let tokens = requests.tokens(shape, config.vocab_size, &model.device)?;
        let states = model.forward(&tokens, &tokens.zeros_like()?, None)?;
        Ok(Step {
            tokens: tokens.elem_count(),
            output: states.mean(1)?.flatten_all()?.to_vec1()?,
        })
    }
}
