//! GPT-2, from operations that have a backward pass. The benchmark of training shares this file.

use candle_core::{D, DType, Result, Tensor};
use candle_nn::{Init, VarBuilder, loss, ops};
use tallow_candle::Tape;

const EPSILON: f32 = 1e-5;
const RANDOM: Init = Init::Randn {
    mean: 0.0,
    stdev: 0.02,
};
/// The logits of this many tokens exist at once.
const LOSS_ROWS: usize = 512;

/// As in the `config.json` of a model.
#[derive(serde::Deserialize)]
pub struct Config {
    pub n_layer: usize,
    pub n_embd: usize,
    pub n_head: usize,
    pub n_positions: usize,
    pub vocab_size: usize,
}

pub struct Gpt {
    tokens: Tensor,
    positions: Tensor,
    layers: Vec<Layer>,
    norm: Affine,
    /// The table of tokens, unless the model has its own.
    head: Tensor,
}

struct Layer {
    heads: usize,
    attention_norm: Affine,
    attention_in: Affine,
    /// A trained change of low rank to the weight of that.
    adapter: Option<[Tensor; 2]>,
    attention_out: Affine,
    mlp_norm: Affine,
    mlp_in: Affine,
    mlp_out: Affine,
}

/// A norm's scale, or a matrix with its inputs first; and a bias.
struct Affine(Tensor, Tensor);

impl Gpt {
    /// `adapters` has two matrices for each layer, or is empty.
    pub fn load(config: &Config, weights: &VarBuilder, adapters: &[[Tensor; 2]]) -> Result<Self> {
        let table = |rows, name| weights.get_with_hints((rows, config.n_embd), name, RANDOM);
        let layer = |index| Layer::load(config, &weights.pp("h").pp(index), adapters.get(index));
        let tokens = table(config.vocab_size, "wte.weight")?;
        Ok(Self {
            positions: table(config.n_positions, "wpe.weight")?,
            layers: (0..config.n_layer).map(layer).collect::<Result<_>>()?,
            norm: Affine::load(&[config.n_embd], &weights.pp("ln_f"))?,
            head: match weights.contains_tensor("lm_head.weight") {
                true => table(config.vocab_size, "lm_head.weight")?,
                false => tokens.clone(),
            },
            tokens,
        })
    }

    /// The mean loss of predicting each token of some texts from those before it.
    pub fn loss<'a>(&'a self, tape: &mut Tape<'a>, texts: &Tensor) -> Result<Tensor> {
        let (mut states, targets, mask) = self.embed(texts)?;
        for layer in &self.layers {
            let mask = mask.clone();
            states = tape.checkpoint(&states, move |states| layer.attend(states, &mask))?;
            states = tape.checkpoint(&states, |states| layer.feed_forward(states))?;
        }
        tape.cross_entropy(
            &states,
            |states| self.logits(states),
            &targets,
            None,
            LOSS_ROWS,
        )
    }

    /// The same in plain candle.
    pub fn plain_loss(&self, texts: &Tensor) -> Result<Tensor> {
        let (mut states, targets, mask) = self.embed(texts)?;
        for layer in &self.layers {
            states = layer.feed_forward(&layer.attend(&states, &mask)?)?;
        }
        loss::cross_entropy(
            &self.logits(&states.flatten_to(1)?)?,
            &targets.flatten_all()?,
        )
    }

    /// The first states, the tokens that follow them, and the mask that hides those.
    fn embed(&self, texts: &Tensor) -> Result<(Tensor, Tensor, Tensor)> {
        let (batch, length) = (texts.dim(0)?, texts.dim(1)? - 1);
        let inputs = texts.narrow(1, 0, length)?.flatten_all()?;
        let states = self.tokens.index_select(&inputs, 0)?;
        let states = states.reshape((batch, length, ()))?;
        let states = states.broadcast_add(&self.positions.narrow(0, 0, length)?)?;
        let mask = ((Tensor::tril2(length, DType::F32, texts.device())? - 1.0)? * 1e9)?;
        Ok((states, texts.narrow(1, 1, length)?.contiguous()?, mask))
    }

    fn logits(&self, states: &Tensor) -> Result<Tensor> {
        self.norm.normalise(states)?.matmul(&self.head.t()?)
    }
}

impl Layer {
    fn load(config: &Config, weights: &VarBuilder, adapter: Option<&[Tensor; 2]>) -> Result<Self> {
        let (width, part) = (config.n_embd, |shape: &[_], name| {
            Affine::load(shape, &weights.pp(name))
        });
        Ok(Self {
            heads: config.n_head,
            attention_norm: part(&[width], "ln_1")?,
            attention_in: part(&[width, 3 * width], "attn.c_attn")?,
            adapter: adapter.cloned(),
            attention_out: part(&[width, width], "attn.c_proj")?,
            mlp_norm: part(&[width], "ln_2")?,
            mlp_in: part(&[width, 4 * width], "mlp.c_fc")?,
            mlp_out: part(&[4 * width, width], "mlp.c_proj")?,
        })
    }

    fn attend(&self, states: &Tensor, mask: &Tensor) -> Result<Tensor> {
        let (batch, length, width) = states.dims3()?;
        let rows = states.flatten_to(1)?;
        let normal = self.attention_norm.normalise(&rows)?;
        let mut parts = self.attention_in.apply(&normal)?;
        if let Some([down, up]) = &self.adapter {
            parts = (parts + normal.matmul(down)?.matmul(up)?)?;
        }
        let parts = parts
            .reshape((batch, length, 3 * self.heads, ()))?
            .transpose(1, 2)?;
        let part = |index| {
            parts
                .narrow(1, index * self.heads, self.heads)?
                .contiguous()
        };
        let queries = (part(0)? / ((width / self.heads) as f64).sqrt())?;
        let scores = queries.matmul(&part(1)?.t()?)?.broadcast_add(mask)?;
        let mixed = ops::softmax(&scores, D::Minus1)?.matmul(&part(2)?)?;
        let mixed = mixed.transpose(1, 2)?.reshape(rows.shape())?;
        (rows + self.attention_out.apply(&mixed)?)?.reshape(states.shape())
    }

    fn feed_forward(&self, states: &Tensor) -> Result<Tensor> {
        let rows = states.flatten_to(1)?;
        let wide = self
            .mlp_in
            .apply(&self.mlp_norm.normalise(&rows)?)?
            .gelu()?;
        (rows + self.mlp_out.apply(&wide)?)?.reshape(states.shape())
    }
}

impl Affine {
    fn load(shape: &[usize], weights: &VarBuilder) -> Result<Self> {
        let bias = weights.get(shape[shape.len() - 1], "bias")?;
        Ok(Self(weights.get_with_hints(shape, "weight", RANDOM)?, bias))
    }

    fn apply(&self, rows: &Tensor) -> Result<Tensor> {
        rows.matmul(&self.0)?.broadcast_add(&self.1)
    }

    /// The fused `layer_norm` has no backward pass.
    fn normalise(&self, rows: &Tensor) -> Result<Tensor> {
        ops::layer_norm_slow(rows, &self.0, &self.1, EPSILON)
    }
}
