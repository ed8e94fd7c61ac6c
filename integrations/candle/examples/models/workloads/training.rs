//! Training a language model. Activations pile up through the forward pass and are freed together.
//!
//! The model is written out here because those of candle-transformers use fused normalisations
//! that have no gradient, so most of the backward pass would be left out.

use candle_core::{D, DType, Device, Module, Result, Tensor};
use candle_nn::{AdamW, Embedding, Linear, Optimizer, RmsNorm, VarBuilder, VarMap};
use candle_nn::{embedding, linear_no_bias, loss, ops, rms_norm};
use candle_transformers::utils::build_causal_mask;

use super::{Requests, Step, Workload};

const VOCABULARY: usize = 8192;
const WIDTH: usize = 512;
const HEADS: usize = 8;
const LAYERS: usize = 6;
const BATCH: usize = 16;

pub struct Training {
    embedding: Embedding,
    layers: Vec<Layer>,
    head: Linear,
    optimizer: AdamW,
    requests: Requests,
    device: Device,
}

impl Training {
    pub fn new(device: &Device) -> Result<Self> {
        let variables = VarMap::new();
        let builder = VarBuilder::from_varmap(&variables, DType::F32, device);
        Ok(Self {
            embedding: embedding(VOCABULARY, WIDTH, builder.pp("embedding"))?,
            layers: (0..LAYERS)
                .map(|index| Layer::new(builder.pp(index)))
                .collect::<Result<_>>()?,
            head: linear_no_bias(WIDTH, VOCABULARY, builder.pp("head"))?,
            optimizer: AdamW::new_lr(variables.all_vars(), 1e-4)?,
            requests: Requests::default(),
            device: device.clone(),
        })
    }
}

impl Workload for Training {
    fn step(&mut self) -> Result<Step> {
        let length = self.requests.between(32, 256);
        let shape = (BATCH, length);
        let inputs = self.requests.tokens(shape, VOCABULARY, &self.device)?;
        let targets = self.requests.tokens(shape, VOCABULARY, &self.device)?;
        let future = build_causal_mask(length, 0, &self.device)?;
        let penalty = (future.to_dtype(DType::F32)? * -1e9)?;

        let mut states = self.embedding.forward(&inputs)?;
        for layer in &self.layers {
            states = layer.forward(&states, &penalty)?;
        }
        let logits = self.head.forward(&states)?.flatten_to(1)?;
        let loss = loss::cross_entropy(&logits, &targets.flatten_all()?)?;
        self.optimizer.backward_step(&loss)?;
        Ok(Step {
            tokens: inputs.elem_count(),
            output: vec![loss.to_scalar()?],
        })
    }
}

struct Layer {
    attention_norm: RmsNorm,
    query_key_value: Linear,
    attention_output: Linear,
    feed_forward_norm: RmsNorm,
    widen: Linear,
    narrow: Linear,
}

impl Layer {
    fn new(builder: VarBuilder) -> Result<Self> {
        let norm = |name| rms_norm(WIDTH, 1e-5, builder.pp(name));
        let linear = |from, to, name| linear_no_bias(from, to, builder.pp(name));
        Ok(Self {
            attention_norm: norm("attention_norm")?,
            query_key_value: linear(WIDTH, 3 * WIDTH, "query_key_value")?,
            attention_output: linear(WIDTH, WIDTH, "attention_output")?,
            feed_forward_norm: norm("feed_forward_norm")?,
            widen: linear(WIDTH, 4 * WIDTH, "widen")?,
            narrow: linear(4 * WIDTH, WIDTH, "narrow")?,
        })
    }

    fn forward(&self, states: &Tensor, penalty: &Tensor) -> Result<Tensor> {
        let attended = self.attend(&self.attention_norm.forward_diff(states)?, penalty)?;
        let states = (states + attended)?;
        let normalised = self.feed_forward_norm.forward_diff(&states)?;
        states + normalised.apply(&self.widen)?.gelu()?.apply(&self.narrow)?
    }

    fn attend(&self, states: &Tensor, penalty: &Tensor) -> Result<Tensor> {
        let (batch, length, _) = states.dims3()?;
        let projected = states.apply(&self.query_key_value)?;
        let heads = |part: usize| {
            let part = projected.narrow(2, part * WIDTH, WIDTH)?;
            let part = part.reshape((batch, length, HEADS, WIDTH / HEADS))?;
            part.transpose(1, 2)?.contiguous()
        };
        let scores = (heads(0)?.matmul(&heads(1)?.t()?)? / ((WIDTH / HEADS) as f64).sqrt())?;
        let weights = ops::softmax(&scores.broadcast_add(penalty)?, D::Minus1)?;
        let mixed = weights.matmul(&heads(2)?)?.transpose(1, 2)?;
        mixed.flatten_from(2)?.apply(&self.attention_output)
    }
}
