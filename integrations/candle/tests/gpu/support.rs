//! Gives each test a process and a card of its own, and tensors whose contents can be checked.

use std::process::Command;

use candle_core::cuda::CudaStorageSlice;
use candle_core::cuda::cudarc::driver::DevicePtr;
use candle_core::{DType, Storage, Tensor};
use tallow_candle::Device;
use tallow_sim::cuda::Cuda;
use tallow_sim::{Settings, Sim};

pub use tallow_sim::{GIB, MIB};

pub type Outcome = anyhow::Result<()>;

/// Runs `test` in a new process, on a card with `size` bytes: a simulated one of that size, or the
/// real one with the rest of its memory taken. A real card that is smaller is used whole.
pub fn on_card(size: u64, test: impl FnOnce(Device) -> Outcome) {
    if has_real_card() {
        in_real_child(|| test(real_device(size)?));
    } else {
        simulated(Settings::new().cards([size]), |_| {
            test(Device::new_cuda(0)?)
        });
    }
}

/// Runs `test` in a new process on the simulated driver, which must find every launch readable and
/// no rule broken.
pub fn simulated(settings: Settings, test: impl FnOnce(Sim) -> Outcome) {
    simulated_with(settings, "", test);
}

/// As [`simulated`], with `conf` as `TALLOW_CONF`.
pub fn simulated_with(settings: Settings, conf: &str, test: impl FnOnce(Sim) -> Outcome) {
    let prepare = |child: &mut Command| _ = child.env("TALLOW_CONF", conf);
    tallow_sim::isolated_with(settings, prepare, |sim| {
        test(sim).unwrap();
        assert_eq!(sim.report().unknown_launches, 0);
    });
}

pub fn has_real_card() -> bool {
    Sim::attach().is_none()
}

/// Runs `test` in a new process on the real card, with tallow not yet installed.
pub fn in_real_child(test: impl FnOnce() -> Outcome) {
    tallow_sim::isolated_on_card(|| test().unwrap());
}

/// Takes all but `size` bytes straight from the driver, as another process would.
fn real_device(size: u64) -> anyhow::Result<Device> {
    let device = Device::new_cuda(0)?;
    let excess = device.memory_info()?.free.saturating_sub(size);
    if excess > 0 {
        Cuda::open()?.alloc(excess)?;
    }
    Ok(device)
}

/// A tensor of `bytes` zeros.
pub fn zeros(bytes: u64, device: &Device) -> candle_core::Result<Tensor> {
    Tensor::zeros(bytes as usize, DType::U8, device)
}

/// Where the storage of a tensor of `u8` or `f32` starts.
pub fn address(tensor: &Tensor) -> u64 {
    let Storage::Cuda(storage) = &*tensor.storage_and_layout().0 else {
        panic!("the tensor is not on a GPU");
    };
    match &storage.slice {
        CudaStorageSlice::U8(slice) => slice.device_ptr(slice.stream()).0,
        CudaStorageSlice::F32(slice) => slice.device_ptr(slice.stream()).0,
        _ => panic!("the tensor is of {:?}", tensor.dtype()),
    }
}

pub fn is_out_of_memory(error: &candle_core::Error) -> bool {
    error.to_string().contains("CUDA_ERROR_OUT_OF_MEMORY")
}

/// Makes tensors of `bytes` until the card has no room for another.
pub fn fill_card(bytes: u64, device: &Device) -> Vec<Tensor> {
    let mut tensors = Vec::new();
    loop {
        match zeros(bytes, device) {
            Ok(tensor) => tensors.push(tensor),
            Err(error) if is_out_of_memory(&error) => return tensors,
            Err(error) => panic!("{error}"),
        }
    }
}

pub fn drop_every_other<T>(items: &mut Vec<T>) {
    let mut keep = false;
    items.retain(|_| {
        keep = !keep;
        keep
    });
}

/// A tensor whose bytes differ from every other's, and from its own at most other offsets.
pub struct Marked {
    tensor: Tensor,
    mark: u32,
}

impl Marked {
    pub fn new(mark: u32, bytes: u64, device: &Device) -> candle_core::Result<Self> {
        let tensor = Tensor::new(pattern(mark, bytes as usize), device)?;
        Ok(Self { tensor, mark })
    }

    #[track_caller]
    pub fn assert_unchanged(&self) {
        let Self { tensor, mark } = self;
        let found = tensor.flatten_all().and_then(|all| all.to_vec1::<u8>());
        let is_same = found.unwrap() == pattern(*mark, tensor.elem_count());
        assert!(is_same, "tensor {mark} has changed");
    }
}

/// The period is odd, so that a page in the wrong place shows.
fn pattern(mark: u32, bytes: usize) -> Vec<u8> {
    let words = (1..=1021u32).map(|index| (mark << 10 | index).wrapping_mul(0x9E37_79B1));
    let mut period: Vec<_> = words.flat_map(u32::to_be_bytes).collect();
    period.pop();
    let mut pattern = period.repeat(bytes.div_ceil(period.len()));
    pattern.truncate(bytes);
    pattern
}
