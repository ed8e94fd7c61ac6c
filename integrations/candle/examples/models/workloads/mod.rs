//! Ways in which real programs use a card. None of them knows about tallow.
//!
//! The weights are random and the inputs made up, so nothing is downloaded. Both are seeded: two
//! runs on the same card give the same outputs.

mod bert;
mod llama;
mod threads;
mod training;
pub mod weights;

use candle_core::{Device, Result, Tensor};

/// A model together with the requests that it will serve.
pub trait Workload {
    /// Does one unit of work and reads its result back, which waits for the card.
    fn step(&mut self) -> Result<Step>;
}

pub struct Step {
    pub tokens: usize,
    pub output: Vec<f32>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Model {
    /// Llama 2 7B decodes a token a step, with a growing key-value cache
    Llama,
    /// BERT base embeds batches of varying size and length
    Bert,
    /// A small transformer trains with AdamW on batches of varying length
    Training,
    /// A Llama of 135 million parameters decodes a token a step
    Small,
    /// MiniLM embeds one text at a time
    Minilm,
    /// Eight threads do that at once, with one model
    Threads,
}

impl Model {
    pub fn load(self, device: &Device) -> Result<Box<dyn Workload>> {
        // Only a card's generator can be seeded.
        if device.is_cuda() {
            device.set_seed(1)?;
        }
        Ok(match self {
            Self::Llama => Box::new(llama::Decoding::large(device)?),
            Self::Bert => Box::new(bert::Serving::base(device)?),
            Self::Training => Box::new(training::Training::new(device)?),
            Self::Small => Box::new(llama::Decoding::small(device)?),
            Self::Minilm => Box::new(bert::Serving::mini_lm(device)?),
            Self::Threads => Box::new(threads::Threads::new(device)?),
        })
    }
}

/// The made-up requests: a linear congruential generator, the same on every machine.
#[derive(Default)]
struct Requests(u64);

impl Requests {
    fn between(&mut self, least: usize, most: usize) -> usize {
        self.0 = self.0.wrapping_mul(6364136223846793005).wrapping_add(1);
        least + (self.0 >> 33) as usize % (most - least + 1)
    }

    fn tokens(
        &mut self,
        (batch, length): (usize, usize),
        vocabulary: usize,
        device: &Device,
    ) -> Result<Tensor> {
        let tokens = (0..batch * length).map(|_| self.between(0, vocabulary - 1) as u32);
        Tensor::from_vec(tokens.collect(), (batch, length), device)
    }
}
