//! Gives each test a process and a card of its own, and tensors whose contents can be checked.

use std::process::Command;

use burn::prelude::{Int, Tensor, TensorData};
use burn::tensor::ExecutionError;
use tallow_burn::Device;
use tallow_sim::cuda::Cuda;
use tallow_sim::{Settings, Sim};

pub use tallow_sim::{GIB, MIB};

pub type Outcome = anyhow::Result<()>;

/// Runs `test` in a new process, on a card with `size` bytes: a simulated one of that size, or the
/// real one with the rest of its memory taken.
pub fn on_card(size: u64, test: impl FnOnce(Device) -> Outcome) {
    if has_real_card() {
        tallow_sim::isolated_on_card(|| real_device(size).and_then(test).unwrap());
    } else {
        simulated(Settings::new().cards([size]), |_| {
            test(Device::new_cuda(0)?)
        });
    }
}

/// Runs `test` in a new process on the simulated driver, which must find every launch readable and
/// no rule broken.
pub fn simulated(settings: Settings, test: impl FnOnce(Sim) -> Outcome) {
    simulated_with(settings, |_| {}, test);
}

/// As [`simulated`], but lets `prepare` change the process's command.
pub fn simulated_with(
    settings: Settings,
    prepare: impl FnOnce(&mut Command),
    test: impl FnOnce(Sim) -> Outcome,
) {
    let prepare = |child: &mut Command| {
        // CubeCL captures a backtrace for each error that it handles, which takes seconds.
        prepare(child.env_remove("TALLOW_CONF").env("RUST_BACKTRACE", "0"));
    };
    tallow_sim::isolated_with(settings, prepare, |sim| {
        test(sim).unwrap();
        assert_eq!(sim.report().unknown_launches, 0);
    });
}

pub fn has_real_card() -> bool {
    Sim::attach().is_none()
}

/// Takes all but `size` bytes straight from the driver, as another process would.
fn real_device(size: u64) -> anyhow::Result<Device> {
    let device = Device::new_cuda(0)?;
    // The first kernel's code takes memory too.
    zeros(4, &device)?;
    device.empty_cache()?;
    let cuda = Cuda::open()?;
    cuda.bind(0)?;
    cuda.alloc(device.memory_info()?.free.saturating_sub(size).max(1))?;
    Ok(device)
}

/// A tensor of `bytes`, which a kernel has been asked to fill. Burn reports a failed allocation
/// only when the tensor is read.
pub fn zeros(bytes: u64, device: &Device) -> Result<Tensor<1>, ExecutionError> {
    let tensor = Tensor::zeros([bytes as usize / 4], device);
    // Fusion would otherwise compute only the element that is read.
    device.flush()?;
    tensor.clone().slice(0..1).try_into_data()?;
    Ok(tensor)
}

/// Makes tensors of `bytes` until the card has no room for another.
pub fn fill_card(bytes: u64, device: &Device) -> Vec<Tensor<1>> {
    std::iter::from_fn(|| zeros(bytes, device).ok()).collect()
}

pub fn live_bytes(device: &Device) -> u64 {
    device.stats().requested.current
}

/// A tensor whose values differ from every other's, and from its own at other offsets.
pub struct Marked {
    tensor: Tensor<1, Int>,
    mark: i32,
}

impl Marked {
    pub fn new(mark: i32, bytes: u64, device: &Device) -> Self {
        let tensor = Tensor::from_data(pattern(mark, bytes as usize / 4), device);
        Self { tensor, mark }
    }

    #[track_caller]
    pub fn assert_unchanged(&self) {
        let Self { tensor, mark } = self;
        let expected = pattern(*mark, tensor.dims()[0]);
        let is_same = tensor.to_data().as_bytes() == expected.as_bytes();
        assert!(is_same, "tensor {mark} has changed");
    }
}

/// The period is odd, so that a page in the wrong place shows.
fn pattern(mark: i32, length: usize) -> TensorData {
    let period: Vec<_> = (0..1021).map(|index| mark << 10 | index).collect();
    let mut values = period.repeat(length.div_ceil(period.len()));
    values.truncate(length);
    TensorData::new(values, [length])
}
