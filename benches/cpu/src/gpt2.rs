//! GPT-2 small, which candle-transformers lacks, with a KV cache that grows by concatenation.

use candle_core::{Module, Result, Tensor};
use candle_nn::{Embedding, LayerNorm, Linear, VarBuilder, embedding, layer_norm, ops};

pub const VOCABULARY: usize = 50257;
const POSITIONS: usize = 1024;
const WIDTH: usize = 768;
const HEADS: usize = 12;
const LAYERS: usize = 12;
const EPSILON: f64 = 1e-5;

pub struct Gpt2 {
    tokens: Embedding,
    positions: Embedding,
    layers: Vec<Layer>,
    norm: LayerNorm,
    seen: usize,
}

struct Layer {
    attention_norm: LayerNorm,
    attention_in: Linear,
    attention_out: Linear,
    mlp_norm: LayerNorm,
    mlp_in: Linear,
    mlp_out: Linear,
    keys_and_values: Option<(Tensor, Tensor)>,
}

impl Gpt2 {
    pub fn load(weights: &VarBuilder<'_>) -> Result<Self> {
        let layers = (0..LAYERS).map(|index| Layer::load(&weights.pp("h").pp(index)));
        Ok(Self {
            tokens: embedding(VOCABULARY, WIDTH, weights.pp("wte"))?,
            positions: embedding(POSITIONS, WIDTH, weights.pp("wpe"))?,
            layers: layers.collect::<Result<_>>()?,
            norm: layer_norm(WIDTH, EPSILON, weights.pp("ln_f"))?,
            seen: 0,
        })
    }

    /// Takes in more tokens, and returns the logits of the one after them.
    pub fn forward(&mut self, tokens: &Tensor) -> Result<Tensor> {
        let (start, count) = (self.seen, tokens.dims1()?);
        self.seen += count;
        let is_future = |query| (0..self.seen).map(move |key| key > query);
        let mask = (start..self.seen).flat_map(is_future);
        let mask = mask.map(|is_future| if is_future { f32::NEG_INFINITY } else { 0.0 });
        let mask = Tensor::from_iter(mask, tokens.device())?.reshape((count, self.seen))?;

        let positions = self.positions.embeddings().narrow(0, start, count)?;
        let mut hidden = (self.tokens.forward(tokens)? + positions)?;
        for layer in &mut self.layers {
            hidden = layer.forward(&hidden, &mask)?;
        }
        let last = self.norm.forward(&hidden.narrow(0, count - 1, 1)?)?;
        last.matmul(&self.tokens.embeddings().t()?)
    }
}

impl Layer {
    fn load(weights: &VarBuilder<'_>) -> Result<Self> {
        // The checkpoint has inputs first, the other way round from `Linear`.
        let linear = |inputs: usize, outputs: usize, name: &str| -> Result<Linear> {
            let weights = weights.pp(name);
            let matrix = weights.get((inputs, outputs), "weight")?.t()?;
            Ok(Linear::new(matrix, Some(weights.get(outputs, "bias")?)))
        };
        Ok(Self {
            attention_norm: layer_norm(WIDTH, EPSILON, weights.pp("ln_1"))?,
            attention_in: linear(WIDTH, 3 * WIDTH, "attn.c_attn")?,
            attention_out: linear(WIDTH, WIDTH, "attn.c_proj")?,
            mlp_norm: layer_norm(WIDTH, EPSILON, weights.pp("ln_2"))?,
            mlp_in: linear(WIDTH, 4 * WIDTH, "mlp.c_fc")?,
            mlp_out: linear(4 * WIDTH, WIDTH, "mlp.c_proj")?,
            keys_and_values: None,
        })
    }

    fn forward(&mut self, hidden: &Tensor, mask: &Tensor) -> Result<Tensor> {
        let attended = self.attend(&hidden.apply(&self.attention_norm)?, mask)?;
        let hidden = (hidden + attended)?;
        let wide = hidden.apply(&self.mlp_norm)?.apply(&self.mlp_in)?.gelu()?;
        hidden + wide.apply(&self.mlp_out)?
    }

    fn attend(&mut self, hidden: &Tensor, mask: &Tensor) -> Result<Tensor> {
        let (count, head_width) = (hidden.dim(0)?, WIDTH / HEADS);
        let parts = hidden.apply(&self.attention_in)?;
        let parts = parts.reshape((count, 3, HEADS, head_width))?;
        let parts = parts.permute((1, 2, 0, 3))?;
        let part = |index| parts.get(index)?.contiguous();
        let (queries, mut keys, mut values) = (part(0)?, part(1)?, part(2)?);
        if let Some((old_keys, old_values)) = self.keys_and_values.take() {
            keys = Tensor::cat(&[old_keys, keys], 1)?;
            values = Tensor::cat(&[old_values, values], 1)?;
        }
        let scores = (queries.matmul(&keys.t()?)? / (head_width as f64).sqrt())?;
        let mixed = ops::softmax_last_dim(&scores.broadcast_add(mask)?)?.matmul(&values)?;
        self.keys_and_values = Some((keys, values));
        let mixed = mixed.transpose(0, 1)?.reshape((count, WIDTH))?;
        mixed.apply(&self.attention_out)
    }
}
