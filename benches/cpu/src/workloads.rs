//! Three models with their real weights, on fixed inputs.

use anyhow::Result;
use candle_core::{D, Device::Cpu, Tensor};
use candle_transformers::models::resnet;
use clap::ValueEnum;
use embed::Embedder;

use crate::gpt2::{self, Gpt2};

/// Texts and their tokens.
const MINILM_BATCHES: [(usize, usize); 4] = [(32, 128), (32, 256), (16, 192), (24, 224)];
const MINILM_VOCABULARY: usize = 30522;
/// Images of 224 by 224.
const RESNET_BATCHES: [usize; 4] = [8, 16, 4, 12];
const GPT2_PROMPT: usize = 256;
const GPT2_STEPS: usize = 64;

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Workload {
    Minilm,
    Resnet,
    Gpt2,
}

/// A loaded model's work. It shows each result to its argument.
pub type Work = Box<dyn FnOnce(&mut dyn FnMut(Tensor) -> Result<()>) -> Result<()>>;

impl Workload {
    pub fn name(self) -> &'static str {
        match self {
            Self::Minilm => "minilm",
            Self::Resnet => "resnet",
            Self::Gpt2 => "gpt2",
        }
    }

    pub fn load(self) -> Result<Work> {
        match self {
            Self::Minilm => minilm(),
            Self::Resnet => resnet(),
            Self::Gpt2 => gpt2(),
        }
    }
}

fn minilm() -> Result<Work> {
    let model = Embedder::load(embed::MINILM, &Cpu)?;
    Ok(Box::new(move |show| {
        MINILM_BATCHES.into_iter().try_for_each(|(texts, length)| {
            let tokens = scattered(texts * length, MINILM_VOCABULARY)?.reshape((texts, length))?;
            show(model.embed_tokens(&tokens, &tokens.ones_like()?)?)
        })
    }))
}

fn resnet() -> Result<Work> {
    let model = resnet::resnet18(1000, embed::weights("timm/resnet18.a1_in1k", &Cpu)?)?;
    Ok(Box::new(move |show| {
        RESNET_BATCHES.into_iter().try_for_each(|count| {
            let pixels = (0..count * 3 * 224 * 224).map(|index| (index % 251) as f32 / 125.0 - 1.0);
            let images = Tensor::from_iter(pixels, &Cpu)?.reshape((count, 3, 224, 224))?;
            show(images.apply(&model)?)
        })
    }))
}

fn gpt2() -> Result<Work> {
    let mut model = Gpt2::load(&embed::weights("openai-community/gpt2", &Cpu)?)?;
    Ok(Box::new(move |show| {
        let mut tokens = scattered(GPT2_PROMPT, gpt2::VOCABULARY)?;
        for _ in 0..GPT2_STEPS {
            let logits = model.forward(&tokens)?;
            tokens = logits.argmax(D::Minus1)?;
            show(logits)?;
        }
        Ok(())
    }))
}

/// Tokens from all over the vocabulary.
fn scattered(count: usize, vocabulary: usize) -> Result<Tensor> {
    let tokens = (1..=count).map(|index| (index * 7919 % vocabulary) as u32);
    Ok(Tensor::from_iter(tokens, &Cpu)?)
}
