//! Moves checkpoints off the device, when even one item has more of them than fit.

use std::path::PathBuf;

use candle_core::{Device, Error, Result, Tensor, bail};
use tallow::Bytes;
use tallow::plan::Budgets;
use tempfile::NamedTempFile;

/// The room that is left for one pass on the host and on the disk.
pub(super) struct Tiers {
    host: u64,
    disk: u64,
    scratch: PathBuf,
}

pub(super) enum Spilled {
    Host(Tensor),
    Disk(NamedTempFile),
}

impl Tiers {
    pub(super) fn new(budgets: &Budgets) -> Self {
        Self {
            host: if budgets.unified { 0 } else { budgets.host },
            disk: budgets.disk,
            scratch: budgets.scratch.clone(),
        }
    }

    pub(super) fn spill(&mut self, tensor: &Tensor) -> Result<Spilled> {
        let (bytes, tensor) = (bytes_of(tensor), tensor.detach());
        if bytes <= self.host && !tensor.device().is_cpu() {
            self.host -= bytes;
            return tensor.to_device(&Device::Cpu).map(Spilled::Host);
        }
        let Some(left) = self.disk.checked_sub(bytes) else {
            bail!(
                "a checkpoint of {} fits on neither the device, the host nor the disk",
                Bytes(bytes)
            );
        };
        self.disk = left;
        let file = std::fs::create_dir_all(&self.scratch)
            .and_then(|()| NamedTempFile::new_in(&self.scratch));
        let file = file.map_err(|error| Error::from(error).with_path(&self.scratch))?;
        tensor.save_safetensors("", file.path())?;
        Ok(Spilled::Disk(file))
    }
}

impl Spilled {
    pub(super) fn fetch(&self, device: &Device) -> Result<Tensor> {
        match self {
            Self::Host(tensor) => tensor.to_device(device),
            Self::Disk(file) => {
                let tensor = candle_core::safetensors::load(file.path(), device)?.remove("");
                tensor.ok_or_else(|| Error::msg("a checkpoint's file has been changed"))
            }
        }
    }
}

pub(super) fn bytes_of(tensor: &Tensor) -> u64 {
    (tensor.elem_count() * tensor.dtype().size_in_bytes()) as u64
}
