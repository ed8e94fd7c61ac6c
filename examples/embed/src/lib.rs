//! Sentence embeddings from a BERT model, in candle. Nothing here knows of tallow.

mod files;

use std::fs;

use anyhow::{Context, Error, Result};
use candle_core::{DType, Device, Tensor};
use candle_nn::VarBuilder;
use candle_transformers::models::bert::{BertModel, Config};
use tokenizers::{Encoding, PaddingParams, Tokenizer, TruncationParams};

pub use files::model_file;

/// The default model's name on Hugging Face.
pub const MINILM: &str = "sentence-transformers/all-MiniLM-L6-v2";
/// Longer texts are cut, as sentence-transformers does for MiniLM.
const MAX_TOKENS: usize = 256;

/// The weights in a model's `model.safetensors`.
#[allow(unsafe_code)]
pub fn weights(model: &str, device: &Device) -> Result<VarBuilder<'static>> {
    let file = model_file(model, "model.safetensors")?;
    // SAFETY: the file is mapped only while the model loads, and nobody rewrites it meanwhile.
    let weights = unsafe { VarBuilder::from_mmaped_safetensors(&[&file], DType::F32, device) };
    weights.with_context(|| format!("cannot read {}", file.display()))
}

/// Turns texts into vectors of length 1.
pub struct Embedder {
    tokenizer: Tokenizer,
    model: BertModel,
}

impl Embedder {
    /// `model` is a folder, or a name on Hugging Face.
    pub fn load(model: &str, device: &Device) -> Result<Self> {
        let config = fs::read(model_file(model, "config.json")?)?;
        let config: Config = serde_json::from_slice(&config)
            .with_context(|| format!("the config.json of {model} is not that of a BERT model"))?;
        let mut tokenizer = Tokenizer::from_file(model_file(model, "tokenizer.json")?)
            .map_err(Error::from_boxed)
            .with_context(|| format!("cannot read the tokenizer.json of {model}"))?;
        let truncation = TruncationParams {
            max_length: MAX_TOKENS.min(config.max_position_embeddings),
            ..TruncationParams::default()
        };
        tokenizer
            .with_padding(Some(PaddingParams::default()))
            .with_truncation(Some(truncation))
            .map_err(Error::from_boxed)?;
        let model = BertModel::load(weights(model, device)?, &config)?;
        Ok(Self { tokenizer, model })
    }

    /// One row for each text.
    pub fn embed(&self, texts: &[&str]) -> Result<Tensor> {
        let encodings = self.tokenizer.encode_batch(texts.to_vec(), true);
        let encodings = encodings.map_err(Error::from_boxed)?;
        let table = |row: fn(&Encoding) -> &[u32]| {
            let rows: Vec<_> = encodings.iter().map(|e| row(e).to_vec()).collect();
            Tensor::new(rows, &self.model.device)
        };
        let mask = table(Encoding::get_attention_mask)?;
        self.embed_tokens(&table(Encoding::get_ids)?, &mask)
    }

    /// The mean of the last layer over the tokens that `mask` keeps, scaled to length 1.
    pub fn embed_tokens(&self, tokens: &Tensor, mask: &Tensor) -> Result<Tensor> {
        let hidden = self
            .model
            .forward(tokens, &tokens.zeros_like()?, Some(mask))?;
        let mask = mask.to_dtype(DType::F32)?.unsqueeze(2)?;
        let sums = hidden.broadcast_mul(&mask)?.sum(1)?;
        Ok(sums.broadcast_div(&sums.sqr()?.sum_keepdim(1)?.sqrt()?)?)
    }
}
