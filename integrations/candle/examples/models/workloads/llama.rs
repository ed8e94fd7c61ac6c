//! Llama decoding. candle's key-value cache is made anew, a little longer, for every token, so no
//! two steps ask for the same sizes.

use candle_core::{DType, Device, Result, Tensor};
use candle_transformers::models::llama::{Cache, Config, Llama};

use super::{Requests, Step, Workload, weights};

const PROMPT_TOKENS: usize = 256;

pub struct Decoding {
    model: Llama,
    config: Config,
    cache: Cache,
    position: usize,
    requests: Requests,
    device: Device,
}

impl Decoding {
    pub fn large(device: &Device) -> Result<Self> {
        Self::new(Config::config_7b_v2(false), device)
    }

    /// The shape of SmolLM2-135M. Its kernels are so short that the host's calls set the pace.
    pub fn small(device: &Device) -> Result<Self> {
        let config = Config {
            hidden_size: 576,
            intermediate_size: 1536,
            vocab_size: 49152,
            num_hidden_layers: 30,
            num_attention_heads: 9,
            num_key_value_heads: 3,
            tie_word_embeddings: true,
            ..Config::config_7b_v2(false)
        };
        Self::new(config, device)
    }

    fn new(config: Config, device: &Device) -> Result<Self> {
        Ok(Self {
            model: Llama::load(weights::random(DType::F16, device), &config)?,
            cache: Cache::new(true, DType::F16, &config, device)?,
            config,
            position: 0,
            requests: Requests::default(),
            device: device.clone(),
        })
    }

    fn feed(&mut self, count: usize) -> Result<Tensor> {
        let vocabulary = self.config.vocab_size;
        let tokens = self.requests.tokens((1, count), vocabulary, &self.device)?;
        let logits = self
            .model
            .forward(&tokens, self.position, &mut self.cache)?;
        self.position += count;
        Ok(logits)
    }
}

impl Workload for Decoding {
    fn step(&mut self) -> Result<Step> {
        if self.position == self.config.max_position_embeddings {
            self.cache = Cache::new(true, DType::F16, &self.config, &self.device)?;
            self.position = 0;
        }
        if self.position == 0 {
            self.feed(PROMPT_TOKENS)?;
        }
        let output = self.feed(1)?.flatten_all()?.to_vec1()?;
        Ok(Step { tokens: 1, output })
    }
}
