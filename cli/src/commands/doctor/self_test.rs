//! A moment's work that reaches everything tallow needs from a card: it grows, moves pages, reuses
//! them and gives them back, while live data must stay as it is.

use anyhow::{Result, ensure};
use tallow::{Device, Mode, Size};
use tallow_sim::Sim;
use tallow_sim::cuda::{Cuda, Stream};

const BLOCKS: usize = 16;
const BLOCK_BYTES: u64 = 4 << 20;
/// It fits in what every other block leaves behind, but in none of the gaps.
const LARGE_BYTES: u64 = 6 * BLOCK_BYTES;

/// Says what it has seen work.
pub fn run(cuda: Cuda, device: &Device) -> Result<String> {
    let mode = device.mode();
    let stream = cuda.create_stream()?;
    let allocate = |bytes| -> Result<Stamped> {
        let block = Stamped {
            cuda,
            stream,
            address: cuda.alloc_async(bytes, stream)?,
            bytes,
        };
        block.stamp().map(|()| block)
    };
    let mut findings = Vec::new();

    let mut blocks = Vec::new();
    let all = (0..BLOCKS)
        .map(|_| allocate(BLOCK_BYTES))
        .collect::<Result<Vec<_>>>()?;
    for (index, block) in all.into_iter().enumerate() {
        if index % 2 == 0 {
            block.free()?
        } else {
            blocks.push(block)
        }
    }
    // A simulated card may keep sizes only, and a real one is given no such excuse.
    let keeps_contents = Sim::attach().is_none() || blocks[0].is_intact()?;

    if mode == Mode::Defragmenting {
        // With no room to grow, moving pages is the only way.
        device.set_limit(Some(Size::bytes(device.stats().reserved.current)))?;
        findings.push("defragmented");
    }
    allocate(LARGE_BYTES)?.free()?;
    let calls = device.stats().reuse.driver_calls;
    blocks.push(allocate(LARGE_BYTES)?);
    if device.is_managed() {
        ensure!(
            device.stats().reuse.driver_calls == calls,
            "a freed block was not reused"
        );
        findings.push("reused");
    }

    for block in blocks {
        ensure!(
            !keeps_contents || block.is_intact()?,
            "the block at {:#x} has changed",
            block.address
        );
        block.free()?;
    }
    cuda.synchronize(stream)?;
    device.empty_cache()?;
    ensure!(
        device.stats().reserved.current == 0,
        "the cache could not be emptied"
    );
    cuda.destroy_stream(stream)?;
    findings.extend([
        "released",
        if keeps_contents {
            "data intact"
        } else {
            "no data kept to check"
        },
    ]);
    Ok(findings.join(", "))
}

/// A block that holds, once in every mebibyte, the address of that place.
struct Stamped {
    cuda: Cuda,
    stream: Stream,
    address: u64,
    bytes: u64,
}

impl Stamped {
    fn places(&self) -> impl Iterator<Item = u64> {
        (self.address..self.address + self.bytes).step_by(1 << 20)
    }

    fn stamp(&self) -> Result<()> {
        Ok(self
            .places()
            .try_for_each(|place| self.cuda.write(place, &place.to_le_bytes(), self.stream))?)
    }

    fn is_intact(&self) -> Result<bool> {
        for place in self.places() {
            if self.cuda.read(place, size_of::<u64>(), self.stream)? != place.to_le_bytes() {
                return Ok(false);
            }
        }
        Ok(true)
    }

    fn free(self) -> Result<()> {
        Ok(self.cuda.free_async(self.address, self.stream)?)
    }
}
