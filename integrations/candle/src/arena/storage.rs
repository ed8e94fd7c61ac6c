//! The storage behind a tensor, whatever its dtype and device.

#![allow(unsafe_code)]

use std::ops::Range;
use std::sync::Arc;

use candle_core::cuda::cudarc::driver::{CudaSlice, DevicePtr, DeviceRepr};
use candle_core::cuda::{CudaDType, CudaStorageSlice, WrapErr};
use candle_core::op::BackpropOp;
use candle_core::{
    CpuStorage, CudaDevice, CudaStorage, InplaceOp1, Layout, Result, Storage, Tensor, bail,
};
use tallow::{Adapter, Region};

use crate::Candle;

/// Evaluates `$body` with `$elements` bound to the [`Elements`] of a storage, if it has any.
macro_rules! with_elements {
    ($storage:expr, $elements:ident => $body:expr) => {
        with_elements!($storage, $elements => $body; U8 U32 I16 I32 I64 BF16 F16 F32 F64 F8E4M3)
    };
    ($storage:expr, $elements:ident => $body:expr; $($dtype:ident)*) => {
        match $storage {
            $(Storage::Cpu(CpuStorage::$dtype(vector)) => {
                let $elements = Elements::Host(vector);
                Some($body)
            })*
            $(Storage::Cuda(CudaStorage { slice: CudaStorageSlice::$dtype(slice), .. }) => {
                let $elements = Elements::Gpu(slice);
                Some($body)
            })*
            _ => None,
        }
    };
}

enum Elements<'a, T> {
    Host(&'a [T]),
    Gpu(&'a CudaSlice<T>),
}

/// Tells storages apart for as long as they live.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct StorageId(usize);

impl StorageId {
    pub(super) fn of(tensor: &Tensor) -> Self {
        Self(std::ptr::from_ref::<Storage>(&tensor.storage_and_layout().0).addr())
    }
}

/// How large a storage is, and where.
#[derive(Clone, Copy)]
pub(super) struct Extent {
    pub(super) id: StorageId,
    pub(super) len: usize,
    pub(super) bytes: usize,
    gpu_address: Option<u64>,
}

impl Extent {
    /// `None` for the dtypes that candle only stores, and for Metal.
    pub(super) fn of(tensor: &Tensor) -> Option<Self> {
        let id = StorageId::of(tensor);
        with_elements!(&*tensor.storage_and_layout().0, elements => elements.extent(id))
    }

    pub(super) fn is_within(&self, addresses: &Range<u64>) -> bool {
        (self.gpu_address).is_some_and(|address| addresses.contains(&address))
    }
}

/// Queues a copy of all of the storage of `source` into `region`, and returns it as a flat tensor.
/// `region` must be on `device`, which tallow manages.
pub(super) fn copy(source: &Tensor, region: Region, device: &CudaDevice) -> Result<Tensor> {
    let storage = source.storage_and_layout().0;
    let copy = with_elements!(&*storage, elements => elements.copy(region, device));
    copy.unwrap_or_else(replaced)
}

/// Queues a copy of all of the storage of `source` over `copy`, which [`copy`] made of it.
pub(super) fn copy_again(source: &Tensor, copy: &Tensor) -> Result<()> {
    copy.inplace_op1(&Overwrite(source))
}

/// candle lends a storage mutably only to an operation of this kind.
struct Overwrite<'a>(&'a Tensor);

impl InplaceOp1 for Overwrite<'_> {
    fn name(&self) -> &'static str {
        "arena-put"
    }

    fn cpu_fwd(&self, _: &mut CpuStorage, _: &Layout) -> Result<()> {
        bail!("an arena's tensors are on a GPU")
    }

    fn cuda_fwd(&self, target: &mut CudaStorage, _: &Layout) -> Result<()> {
        let source = self.0.storage_and_layout().0;
        with_elements!(&*source, elements => elements.copy_to(target)).unwrap_or_else(replaced)
    }
}

fn replaced<T>() -> Result<T> {
    bail!("a tensor's storage was replaced by one of another length or dtype")
}

impl<T: CudaDType + DeviceRepr> Elements<'_, T> {
    fn extent(&self, id: StorageId) -> Extent {
        let gpu_address = match self {
            Self::Host(_) => None,
            Self::Gpu(slice) => Some(slice.device_ptr(slice.stream()).0),
        };
        let len = self.len();
        Extent {
            id,
            len,
            bytes: len * size_of::<T>(),
            gpu_address,
        }
    }

    fn copy(&self, region: Region, device: &CudaDevice) -> Result<Tensor> {
        // SAFETY: a managed device has proved that its frees come to tallow. candle's elements need
        // at most the 8 bytes of alignment that every arena has, and any bytes make a valid one.
        let slice = unsafe { region.into_slice::<T>() }.map_err(Candle::error)?;
        let len = slice.len();
        let mut storage = CudaStorage::wrap_cuda_slice(slice, device.clone());
        self.copy_to(&mut storage)?;
        let (storage, is_variable) = (Storage::Cuda(storage), false);
        Ok(Tensor::from_storage(
            storage,
            len,
            BackpropOp::none(),
            is_variable,
        ))
    }

    fn len(&self) -> usize {
        match self {
            Self::Host(vector) => vector.len(),
            Self::Gpu(slice) => slice.len(),
        }
    }

    fn copy_to(&self, target: &mut CudaStorage) -> Result<()> {
        let stream = target.device.cuda_stream();
        let target = target.as_cuda_slice_mut::<T>()?;
        match self {
            _ if target.len() != self.len() => return replaced(),
            _ if target.is_empty() => {}
            Self::Host(vector) => stream.memcpy_htod(*vector, target).w()?,
            Self::Gpu(slice) => {
                // Each candle device follows only the work on its own stream.
                if !Arc::ptr_eq(slice.stream(), &stream) {
                    slice.stream().synchronize().w()?;
                }
                stream.memcpy_dtod(*slice, target).w()?;
                // cudarc copies with the source's context current, whose default stream gets the work.
                if slice.context() != stream.context() {
                    slice.context().synchronize().w()?;
                }
            }
        }
        Ok(())
    }
}
