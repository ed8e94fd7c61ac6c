//! A small language model and its training step. Nothing here knows of tallow.

use std::hash::{DefaultHasher, Hash, Hasher};

use burn::nn::loss::CrossEntropyLossConfig;
use burn::nn::transformer::{
    TransformerEncoder, TransformerEncoderConfig, TransformerEncoderInput,
};
use burn::nn::{Embedding, EmbeddingConfig, Linear, LinearConfig};
use burn::optim::{AdamConfig, GradientsParams};
use burn::prelude::*;

const LEARNING_RATE: f64 = 1e-3;
const HEAD_WIDTH: usize = 64;

/// The sizes of a model and of its largest batch.
#[derive(Clone, Copy)]
pub struct Sizes {
    pub layers: usize,
    pub width: usize,
    pub vocabulary: usize,
    pub sequences: usize,
    pub length: usize,
}

impl Sizes {
    pub const SMALL: Self = Self {
        layers: 1,
        width: 64,
        vocabulary: 64,
        sequences: 4,
        length: 32,
    };

    /// The batch of a step, the same in every run: from a quarter to all of the sequences, at an
    /// eighth to all of the length.
    fn batch(&self, step: usize) -> [usize; 2] {
        let draw = |least: usize, most: usize| {
            let mut hasher = DefaultHasher::new();
            (step, most).hash(&mut hasher);
            least + hasher.finish() as usize % (most - least + 1)
        };
        [
            draw(self.sequences / 4, self.sequences),
            draw(self.length / 8, self.length),
        ]
    }
}

#[derive(Module, Debug)]
struct Model {
    embedding: Embedding,
    encoder: TransformerEncoder,
    head: Linear,
}

impl Model {
    fn new(sizes: Sizes, device: &Device) -> Self {
        let Sizes { width, .. } = sizes;
        Self {
            embedding: EmbeddingConfig::new(sizes.vocabulary, width).init(device),
            encoder: TransformerEncoderConfig::new(
                width,
                4 * width,
                width / HEAD_WIDTH,
                sizes.layers,
            )
            .init(device),
            head: LinearConfig::new(width, sizes.vocabulary).init(device),
        }
    }

    fn loss(&self, tokens: Tensor<2, Int>, targets: Tensor<1, Int>) -> Tensor<1> {
        let criterion = CrossEntropyLossConfig::new().init(&tokens.device());
        let input = TransformerEncoderInput::new(self.embedding.forward(tokens));
        let logits = self.head.forward(self.encoder.forward(input));
        criterion.forward(logits.flatten(0, 1), targets)
    }
}

/// Teaches a new model to count. Each item is a step: the shape of its batch, and its loss.
pub fn train(sizes: Sizes, device: &Device) -> impl Iterator<Item = ([usize; 2], f32)> {
    device.seed(0);
    let mut optimizer = AdamConfig::new().init();
    let mut trained = Some(Model::new(sizes, device));
    (0..).map_while(move |step| {
        let batch @ [sequences, length] = sizes.batch(step);
        let counting_from = |first: usize| {
            let tokens = (first..).map(|token| (token % sizes.vocabulary) as i32);
            tokens.take(sequences * length).collect::<Vec<_>>()
        };
        let tokens = Tensor::from_data(TensorData::new(counting_from(0), batch), device);
        let targets = Tensor::from_data(counting_from(1).as_slice(), device);

        let model = trained.take()?;
        let loss = model.loss(tokens, targets);
        let gradients = GradientsParams::from_grads(loss.backward(), &model);
        trained = Some(optimizer.step(LEARNING_RATE, model, gradients));
        Some((batch, loss.into_scalar()))
    })
}
