//! Models that are larger than the card.

mod host_pages;
mod loading;
mod misuse;
mod walks;

use tallow::{Error, Layers, Size};

use crate::support::*;

/// Its tensors.
type Layer<'a> = Vec<Owned<'a>>;

/// Those of most layers here, which add up to a little under 6 MiB.
const TENSORS: [u64; 3] = [3 * MIB, 3000, 2 * MIB + 512 * 1024];

fn load<'a>(rig: &'a Rig, count: usize, budget: u64) -> Result<Layers<Layer<'a>>, Error> {
    let loader = rig.device.loader().budget(Size::bytes(budget));
    loader.load_layers(count, |_| layer(rig, &TENSORS))
}

fn layer<'a>(rig: &'a Rig, sizes: &[u64]) -> Result<Layer<'a>, Error> {
    Ok(sizes.iter().map(|&bytes| rig.patterned(bytes)).collect())
}

/// Stands for kernels: it queues copies of a sample of each tensor, and never waits for them.
struct Sampler<'a> {
    rig: &'a Rig,
    samples: Owned<'a>,
    expected: Vec<u8>,
}

impl<'a> Sampler<'a> {
    const BYTES: u64 = 300;

    fn new(rig: &'a Rig) -> Self {
        Self {
            rig,
            samples: rig.own(MIB),
            expected: Vec::new(),
        }
    }

    fn run(&mut self, layer: &Layer<'_>) {
        for tensor in layer {
            let pattern = tensor.pattern();
            for at in [0, tensor.bytes / 2, tensor.bytes - Self::BYTES] {
                let to = self.samples.address + self.expected.len() as u64;
                (self
                    .rig
                    .cuda
                    .copy(to, tensor.address + at, Self::BYTES, OWN))
                .unwrap();
                self.expected
                    .extend(&pattern[at as usize..][..Self::BYTES as usize]);
            }
        }
    }

    fn walk(&mut self, layers: &Layers<Layer<'_>>, order: impl IntoIterator<Item = usize>) {
        (order.into_iter()).for_each(|index| self.run(&layers.enter(index).unwrap()));
    }

    /// Whether every layer has seen its own bytes.
    fn finish(self) -> bool {
        let found = (self.rig.cuda).read(self.samples.address, self.expected.len(), OWN);
        !self.expected.is_empty() && found == Ok(self.expected)
    }
}
