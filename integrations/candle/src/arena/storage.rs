//! The storage behind a tensor, whatever its dtype and device.

#![allow(unsafe_code)]

use std::ops::Range;
use std::sync::Arc;

use candle_core::cuda::cudarc::driver::{CudaSlice, DevicePtr, DeviceRepr};
use candle_core::cuda::{CudaDType, CudaStorageSlice, WrapErr};
use candle_core::op::BackpropOp;
use candle_core::{CpuStorage, CudaDevice, CudaStorage, Result, Storage, Tensor, bail};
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
    match with_elements!(&*storage, elements => elements.copy(region, device)) {
        Some(copy) => copy,
        None => bail!("the storage of a {:?} tensor was replaced", source.dtype()),
    }
}

impl<T: CudaDType + DeviceRepr> Elements<'_, T> {
    fn extent(&self, id: StorageId) -> Extent {
        let (len, gpu_address) = match self {
            Self::Host(vector) => (vector.len(), None),
            Self::Gpu(slice) => (slice.len(), Some(slice.device_ptr(slice.stream()).0)),
        };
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
        let mut target = unsafe { region.into_slice::<T>() }.map_err(Candle::error)?;
        let stream = device.cuda_stream();
        match self {
            _ if target.is_empty() => {}
            Self::Host(vector) => stream.memcpy_htod(*vector, &mut target).w()?,
            Self::Gpu(slice) => {
                // Each candle device follows only the work on its own stream.
                if !Arc::ptr_eq(slice.stream(), &stream) {
                    slice.stream().synchronize().w()?;
                }
                stream.memcpy_dtod(*slice, &mut target).w()?;
                // cudarc copies with the source's context current, whose default stream gets the work.
                if slice.context() != stream.context() {
                    slice.context().synchronize().w()?;
                }
            }
        }
        let len = target.len();
        let storage = Storage::Cuda(CudaStorage::wrap_cuda_slice(target, device.clone()));
        Ok(Tensor::from_storage(
            storage,
            len,
            BackpropOp::none(),
            false,
        ))
    }
}
