//! Stages tensors in a [`FixedArena`].

mod storage;
mod view;

use std::collections::{HashMap, HashSet};
use std::fmt;
use std::ops::Range;

use candle_core::cuda::WrapErr;
use candle_core::{CudaDevice, Error, Result, Tensor};
use tallow::{Adapter, FixedArena};

use crate::{Candle, Device};
use storage::{Extent, StorageId};
use view::Recipe;

/// Copies of tensors in one range of GPU memory that never moves, so that it can be registered
/// with NCCL or RDMA once.
///
/// It holds whole storages, and each once: views of one storage share their room, as the originals
/// do. The tensors that it returns are ordinary ones, and stay valid whatever becomes of it.
///
/// ```no_run
/// use candle_core::{DType, Tensor};
/// use tallow_candle::{Device, TensorArena};
///
/// let device = Device::new_cuda(0)?;
/// let mut arena = TensorArena::new(&device, 1 << 30)?;
/// println!("register {:x?}", arena.addresses());
///
/// let keys = Tensor::zeros((8, 128), DType::F16, &device)?;
/// let staged = arena.put([&keys, &keys.t()?])?;
/// arena.free([&keys]);
/// drop(staged); // Now the room returns.
/// # Ok::<(), candle_core::Error>(())
/// ```
pub struct TensorArena {
    memory: FixedArena,
    device: CudaDevice,
    /// By the source's storage.
    entries: HashMap<StorageId, Entry>,
    /// Each entry's key, by its copy's storage.
    sources: HashMap<StorageId, StorageId>,
}

struct Entry {
    /// Kept, or another storage could get its identity and be taken for it.
    source: Tensor,
    /// All of the storage, flat.
    copy: Tensor,
}

impl TensorArena {
    /// An arena of `capacity` bytes, with [`FixedArena::DEFAULT_ALIGNMENT`].
    ///
    /// # Errors
    ///
    /// If `device` is not a GPU that tallow manages, or has no such memory.
    pub fn new(device: &Device, capacity: usize) -> Result<Self> {
        Self::with_alignment(device, capacity, FixedArena::DEFAULT_ALIGNMENT)
    }

    /// Like [`Self::new`], with each storage at a multiple of `alignment`. Less than the default
    /// packs small tensors closer, but cuBLAS and vectorised kernels may need 16 bytes or more.
    ///
    /// # Errors
    ///
    /// As for [`Self::new`], and if `alignment` is not a power of two from 8 bytes to 2 MiB.
    pub fn with_alignment(device: &Device, capacity: usize, alignment: usize) -> Result<Self> {
        // Only a managed device has proved that its tensors' frees come to tallow.
        let gpu = device.as_cuda_device().ok().filter(|_| device.is_managed());
        let unmanaged = || Candle::error(tallow::Error::NotManaged(device.memory_location()));
        let gpu = gpu.ok_or_else(unmanaged)?;
        let memory = FixedArena::on_device(&gpu.cuda_stream(), capacity, alignment);
        Ok(Self {
            memory: memory.map_err(Candle::error)?,
            device: gpu.clone(),
            entries: HashMap::new(),
            sources: HashMap::new(),
        })
    }

    /// The range to register.
    pub fn addresses(&self) -> Range<u64> {
        self.memory.addresses()
    }

    /// The arena of bytes beneath, for its figures or for regions that are not tensors.
    pub fn bytes(&self) -> &FixedArena {
        &self.memory
    }

    /// Copies `tensors` in, from the CPU or any GPU, and returns them as tensors in the arena, with
    /// the same values, dtype, shape and offset. The copies are complete when this returns.
    ///
    /// A storage that is there already is copied again into the room that it has, so the results of
    /// earlier calls show the new values too. Each source is kept alive until it is
    /// [freed](Self::free).
    ///
    /// # Errors
    ///
    /// If they do not all fit ([`tallow::Error::ArenaFull`]), one has a layout or dtype that cannot
    /// be rebuilt, or the driver fails. Nothing has changed then, except that after a failure of
    /// the driver a storage that was there already may have its new values.
    pub fn put<'a>(
        &mut self,
        tensors: impl IntoIterator<Item = &'a Tensor>,
    ) -> Result<Vec<Tensor>> {
        let mut wanted = Vec::new();
        let mut new: Vec<(&Tensor, Extent)> = Vec::new();
        let mut known = Vec::new();
        let mut seen = HashSet::new();
        for (index, tensor) in tensors.into_iter().enumerate() {
            let extent = Extent::of(tensor)
                .ok_or_else(|| refusal(index, tensor, "candle has no CUDA slices of its dtype"))?;
            if extent.is_within(&self.addresses()) {
                wanted.push((tensor, None));
                continue;
            }
            let recipe = Recipe::new(tensor.layout(), extent.len);
            let why = "candle cannot rebuild its layout, so call `contiguous` on it first";
            let recipe = recipe.ok_or_else(|| refusal(index, tensor, why))?;
            if seen.insert(extent.id) {
                match self.entries.get(&extent.id) {
                    Some(entry) => known.push(entry),
                    None => new.push((tensor, extent)),
                }
            }
            wanted.push((tensor, Some((extent.id, recipe))));
        }

        // The new ones go first, as only they can be refused for want of room.
        let added = self.copy_in(&new)?;
        for Entry { source, copy } in known {
            storage::copy_again(source, copy)?;
        }
        if !seen.is_empty() {
            // A network card heeds no stream, and neither does another thread's `put`.
            (self.device.cuda_stream().synchronize()).w()?;
        }
        let rebuild = |(tensor, recipe): (&Tensor, Option<(StorageId, Recipe)>)| match recipe {
            Some((id, recipe)) => {
                let entry = added.get(&id).unwrap_or_else(|| &self.entries[&id]);
                recipe.apply(&entry.copy)
            }
            None => Ok(tensor.clone()),
        };
        let views = wanted.into_iter().map(rebuild).collect::<Result<_>>()?;
        for (id, entry) in added {
            self.sources.insert(StorageId::of(&entry.copy), id);
            self.entries.insert(id, entry);
        }
        Ok(views)
    }

    /// Whether the storage of `tensor` was put in, or is the copy of one, and has not been freed.
    pub fn contains(&self, tensor: &Tensor) -> bool {
        self.entries.contains_key(&self.key(tensor))
    }

    /// Forgets the storages of `tensors`, be they sources or copies. Each one's room returns once
    /// the last tensor in it has been dropped. A tensor that is not there is ignored.
    pub fn free<'a>(&mut self, tensors: impl IntoIterator<Item = &'a Tensor>) {
        for tensor in tensors {
            if let Some(entry) = self.entries.remove(&self.key(tensor)) {
                self.sources.remove(&StorageId::of(&entry.copy));
            }
        }
    }

    fn key(&self, tensor: &Tensor) -> StorageId {
        let id = StorageId::of(tensor);
        self.sources.get(&id).copied().unwrap_or(id)
    }

    fn copy_in(&self, sources: &[(&Tensor, Extent)]) -> Result<HashMap<StorageId, Entry>> {
        let sizes: Vec<_> = sources.iter().map(|(_, extent)| extent.bytes).collect();
        let regions = self.memory.allocate(&sizes).map_err(Candle::error)?;
        let mut entries = HashMap::new();
        for ((source, extent), region) in sources.iter().zip(regions) {
            let entry = Entry {
                source: source.detach(),
                copy: storage::copy(source, region, &self.device)?,
            };
            entries.insert(extent.id, entry);
        }
        Ok(entries)
    }
}

fn refusal(index: usize, tensor: &Tensor, why: &str) -> Error {
    let (dtype, layout) = (tensor.dtype(), tensor.layout());
    let (dims, strides, offset) = (layout.dims(), layout.stride(), layout.start_offset());
    Error::Msg(format!(
        "the arena cannot take tensor {index} ({dtype:?}, shape {dims:?}, strides {strides:?}, \
         offset {offset}): {why}"
    ))
}

impl fmt::Debug for TensorArena {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("TensorArena")
            .field("memory", &self.memory)
            .field("storages", &self.entries.len())
            .finish_non_exhaustive()
    }
}
