//! What a [`Trainer`](crate::Trainer) asks of one tape.

use std::rc::Rc;

use candle_core::Result;

use super::cut::Cut;
use super::evidence::Split;
use super::spill::{Tiers, bytes_of};
use crate::Device;

pub(super) struct Rationing {
    device: Device,
    split: Split,
    tiers: Tiers,
    /// The bytes of the checkpoints that are on the device, and of those that have left it.
    resident: u64,
    spilled: u64,
    /// The index of the oldest that has not.
    oldest: usize,
}

impl Rationing {
    pub(super) fn new(device: &Device, split: Split, tiers: Tiers) -> Self {
        Self {
            device: device.clone(),
            split,
            tiers,
            resident: 0,
            spilled: 0,
            oldest: 0,
        }
    }

    pub(super) fn device(&self) -> &Device {
        &self.device
    }

    pub(super) fn spilled_bytes(&self) -> u64 {
        self.spilled
    }

    /// Whether the segment with this index keeps its intermediates.
    pub(super) fn keeps(&self, index: usize) -> bool {
        index >= self.split.recomputes
    }

    /// Counts the last of `cuts`, and spills the oldest until the rest are within their share.
    pub(super) fn admit(&mut self, cuts: &[Rc<Cut>]) -> Result<()> {
        self.resident += bytes_of(&cuts[cuts.len() - 1].tensor()?);
        while self.resident > self.split.resident {
            let bytes = cuts[self.oldest].spill(&mut self.tiers)?;
            self.resident -= bytes;
            self.spilled += bytes;
            self.oldest += 1;
        }
        Ok(())
    }
}
