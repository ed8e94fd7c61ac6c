//! A Llama whose blocks may stream. It uses only operations that have a backward pass.

use candle_core::{D, DType, Device, Module, Result, Tensor, Var};
use candle_nn::{Embedding, Init, Linear, VarBuilder, embedding, linear_no_bias};
use candle_transformers::models::llama::Config;
use candle_transformers::utils::repeat_kv;

/// The keys and values of the tokens so far. They are made during the turns, and stay on the card.
pub type Cache = Option<(Tensor, Tensor)>;

/// All but the blocks.
pub struct Ends {
    embedding: Embedding,
    norm: Norm,
    head: Linear,
    config: Config,
}

pub struct Block {
    attention_norm: Norm,
    query: Linear,
    key: Linear,
    value: Linear,
    output: Linear,
    mlp_norm: Norm,
    gate: Linear,
    up: Linear,
    down: Linear,
    heads: usize,
    shared_heads: usize,
}

/// What all blocks need to know of where some tokens stand.
#[derive(Clone)]
pub struct Positions {
    cos: Tensor,
    sin: Tensor,
    mask: Tensor,
}

/// A trained change of low rank to a block's queries and values (LoRA).
pub struct Adapter {
    query: [Var; 2],
    value: [Var; 2],
}

struct Norm {
    weight: Tensor,
    epsilon: f32,
}

impl Ends {
    pub fn load(weights: &VarBuilder, config: &Config) -> Result<Self> {
        let (words, width) = (config.vocab_size, config.hidden_size);
        let embedding = embedding(words, width, weights.pp("model.embed_tokens"))?;
        Ok(Self {
            head: match config.tie_word_embeddings {
                true => Linear::new(embedding.embeddings().clone(), None),
                false => linear_no_bias(width, words, weights.pp("lm_head"))?,
            },
            embedding,
            norm: Norm::load(&weights.pp("model.norm"), config)?,
            config: config.clone(),
        })
    }

    /// The states of `tokens`, which follow `past` others.
    pub fn embed(&self, tokens: &[u32], past: usize) -> Result<(Tensor, Positions)> {
        let device = self.embedding.embeddings().device();
        let states = self
            .embedding
            .forward(&Tensor::new(tokens, device)?.unsqueeze(0)?)?;
        let positions = Positions::new(&self.config, past, &states)?;
        Ok((states, positions))
    }

    pub fn logits(&self, states: &Tensor) -> Result<Tensor> {
        (self.head.forward(&self.norm.forward(states)?)?).to_dtype(DType::F32)
    }
}

impl Block {
    pub fn load(weights: &VarBuilder, config: &Config, index: usize) -> Result<Self> {
        let weights = weights.pp("model.layers").pp(index);
        let linear = |name, from, to| linear_no_bias(from, to, weights.pp(name));
        let (width, inner) = (config.hidden_size, config.intermediate_size);
        Ok(Self {
            attention_norm: Norm::load(&weights.pp("input_layernorm"), config)?,
            query: linear("self_attn.q_proj", width, width)?,
            key: linear("self_attn.k_proj", width, shared_width(config))?,
            value: linear("self_attn.v_proj", width, shared_width(config))?,
            output: linear("self_attn.o_proj", width, width)?,
            mlp_norm: Norm::load(&weights.pp("post_attention_layernorm"), config)?,
            gate: linear("mlp.gate_proj", width, inner)?,
            up: linear("mlp.up_proj", width, inner)?,
            down: linear("mlp.down_proj", inner, width)?,
            heads: config.num_attention_heads,
            shared_heads: config.num_key_value_heads,
        })
    }

    pub fn forward(
        &self,
        x: &Tensor,
        at: &Positions,
        cache: &mut Cache,
        adapter: Option<&Adapter>,
    ) -> Result<Tensor> {
        let x = (x + self.attend(&self.attention_norm.forward(x)?, at, cache, adapter)?)?;
        let normed = self.mlp_norm.forward(&x)?;
        let inner = (self.gate.forward(&normed)?.silu()? * self.up.forward(&normed)?)?;
        x + self.down.forward(&inner)?
    }

    fn attend(
        &self,
        x: &Tensor,
        at: &Positions,
        cache: &mut Cache,
        adapter: Option<&Adapter>,
    ) -> Result<Tensor> {
        let (batch, length, width) = x.dims3()?;
        let project = |linear: &Linear, change: Option<&[Var; 2]>, heads: usize| {
            let mut y = linear.forward(x)?;
            if let Some([down, up]) = change {
                let low = x.to_dtype(DType::F32)?.broadcast_matmul(down)?;
                y = (y + low.broadcast_matmul(up)?.to_dtype(x.dtype())?)?;
            }
            (y.reshape((batch, length, heads, ()))?.transpose(1, 2)?).contiguous()
        };
        let query = project(&self.query, adapter.map(|one| &one.query), self.heads)?;
        let mut keys = at.rotate(&project(&self.key, None, self.shared_heads)?)?;
        let mut values = project(
            &self.value,
            adapter.map(|one| &one.value),
            self.shared_heads,
        )?;
        if let Some((past_keys, past_values)) = cache {
            keys = Tensor::cat(&[past_keys, &keys], 2)?;
            values = Tensor::cat(&[past_values, &values], 2)?;
        }
        *cache = Some((keys.clone(), values.clone()));

        let for_each_head = |all| repeat_kv(all, self.heads / self.shared_heads)?.contiguous();
        let query = (at.rotate(&query)? / ((width / self.heads) as f64).sqrt())?;
        let scores = query
            .matmul(&for_each_head(keys)?.t()?)?
            .to_dtype(DType::F32)?;
        let shares = candle_nn::ops::softmax(&scores.broadcast_add(&at.mask)?, D::Minus1)?;
        let mixed = shares
            .to_dtype(x.dtype())?
            .matmul(&for_each_head(values)?)?;
        (self.output).forward(&mixed.transpose(1, 2)?.reshape((batch, length, width))?)
    }
}

impl Positions {
    fn new(config: &Config, past: usize, states: &Tensor) -> Result<Self> {
        let (device, length) = (states.device(), states.dim(1)?);
        let pairs = config.hidden_size / config.num_attention_heads / 2;
        let rate = |pair| config.rope_theta.powf(-(pair as f32) / pairs as f32);
        let angles =
            (past..past + length).flat_map(|at| (0..pairs).map(move |pair| at as f32 * rate(pair)));
        let angles = Tensor::from_iter(angles, device)?.reshape((length, pairs))?;
        let bias = |is_ahead| if is_ahead { f32::NEG_INFINITY } else { 0.0 };
        let mask = (past..past + length)
            .flat_map(|at| (0..past + length).map(move |other| bias(other > at)));
        Ok(Self {
            cos: angles.cos()?.to_dtype(states.dtype())?,
            sin: angles.sin()?.to_dtype(states.dtype())?,
            mask: Tensor::from_iter(mask, device)?.reshape((length, ()))?,
        })
    }

    fn rotate(&self, x: &Tensor) -> Result<Tensor> {
        candle_nn::rotary_emb::rope_slow(x, &self.cos, &self.sin)
    }
}

impl Adapter {
    const RANK: usize = 8;

    pub fn new(config: &Config, device: &Device) -> Result<Self> {
        let width = config.hidden_size;
        let change = |to| {
            let down = Var::randn(0f32, (width as f32).powf(-0.5), (width, Self::RANK), device)?;
            Result::Ok([down, Var::zeros((Self::RANK, to), DType::F32, device)?])
        };
        Ok(Self {
            query: change(width)?,
            value: change(shared_width(config))?,
        })
    }

    pub fn variables(&self) -> impl Iterator<Item = Var> {
        self.query.iter().chain(&self.value).cloned()
    }
}

impl Norm {
    fn load(weights: &VarBuilder, config: &Config) -> Result<Self> {
        Ok(Self {
            weight: weights.get_with_hints(config.hidden_size, "weight", Init::Const(1.0))?,
            epsilon: config.rms_norm_eps as f32,
        })
    }

    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        candle_nn::ops::rms_norm_slow(x, &self.weight, self.epsilon)
    }
}

/// That of the keys, and of the values.
fn shared_width(config: &Config) -> usize {
    config.hidden_size / config.num_attention_heads * config.num_key_value_heads
}
