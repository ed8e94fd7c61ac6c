//! The Llama with its blocks loaded through tallow. The lines that tallow needs are marked.

use candle_core::{Result, Tensor};
use candle_nn::VarBuilder;
use candle_transformers::models::llama::Config;
use tallow::Loader;
use tallow_candle::{Candle, Layers, Tape};

use super::llama::{Adapter, Block, Cache, Ends};

/// For the loss, whose logits would otherwise be the largest tensor.
const ROWS_AT_ONCE: usize = 128;

pub struct Llama {
    ends: Ends,
    pub blocks: Layers<Block>, // tallow: in place of a `Vec`
}

impl Llama {
    pub fn load(loader: Loader<Candle>, weights: &VarBuilder, config: &Config) -> Result<Self> {
        // First, so that the blocks get what is left.
        let ends = Ends::load(weights, config)?;
        let block = |index| Block::load(weights, config, index);
        let blocks = loader.load_layers(config.num_hidden_layers, block)?; // tallow
        Ok(Self { ends, blocks })
    }

    /// The logits of the token after `tokens`, which follow `past` others.
    pub fn forward(&self, tokens: &[u32], past: usize, caches: &mut [Cache]) -> Result<Tensor> {
        let (mut x, at) = self.ends.embed(tokens, past)?;
        for (index, cache) in caches.iter_mut().enumerate() {
            x = self.blocks.enter(index)?.forward(&x, &at, cache, None)?; // tallow
        }
        self.ends
            .logits(&x.narrow(1, tokens.len() - 1, 1)?)?
            .flatten_all()
    }

    /// How badly it foresees each token of `text` but the first, with an adapter for each block.
    pub fn loss<'a>(
        &'a self,
        tape: &mut Tape<'a>,
        text: &[u32],
        adapters: &'a [Adapter],
    ) -> Result<Tensor> {
        let (mut x, at) = self.ends.embed(&text[..text.len() - 1], 0)?;
        for (index, adapter) in adapters.iter().enumerate() {
            let at = at.clone();
            let segment =
                move |block: &Block, x: &_| block.forward(x, &at, &mut None, Some(adapter));
            x = tape.checkpoint_layer(&self.blocks, index, &x, segment)?; // tallow
        }
        let targets = Tensor::new(&text[1..], x.device())?.unsqueeze(0)?;
        tape.cross_entropy(&x, |x| self.ends.logits(x), &targets, None, ROWS_AT_ONCE)
    }
}
