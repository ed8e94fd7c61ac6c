//! What the driver is spared, as counted by the simulated one.

use candle_core::{DType, Tensor};
use tallow_candle::Device;
use tallow_sim::{Settings, Sim};

use crate::support::{simulated, simulated_with};
use crate::workloads::Model;

fn sizes_only() -> Settings {
    Settings::new().contents(false)
}

fn costly_calls(sim: Sim) -> u64 {
    sim.memory_calls() + sim.calls("cuEventCreate") + sim.calls("cuEventDestroy")
}

/// The costly calls of sixteen Llama tokens, after as many to warm up.
fn costly_calls_of_decoding(
    sim: Sim,
    device: &Device,
    at_start: impl FnOnce(),
) -> anyhow::Result<u64> {
    let mut llama = Model::Llama.load(device)?;
    (0..16).try_for_each(|_| llama.step().map(drop))?;
    at_start();
    let before = costly_calls(sim);
    (0..16).try_for_each(|_| llama.step().map(drop))?;
    Ok(costly_calls(sim) - before)
}

#[test]
fn stock_candle_makes_six_costly_calls_a_tensor() {
    simulated_with(sizes_only(), "enabled:false", |sim| {
        let mut before = 0;
        let start = || before = sim.calls("cuMemAllocAsync");
        let calls = costly_calls_of_decoding(sim, &Device::new_cuda(0)?, start)?;
        let tensors = sim.calls("cuMemAllocAsync") - before;
        assert!(tensors > 10_000);
        assert_eq!(calls, 6 * tensors);
        Ok(())
    });
}

#[test]
fn tallow_makes_a_memory_call_for_under_one_tensor_in_a_hundred() {
    simulated(sizes_only(), |sim| {
        let device = Device::new_cuda(0)?;
        let counts = || (sim.memory_calls(), device.stats().allocations);
        let mut before = (0, 0);
        costly_calls_of_decoding(sim, &device, || before = counts())?;
        let (calls, tensors) = (counts().0 - before.0, counts().1 - before.1);
        assert!(calls * 100 < tensors, "{calls} calls for {tensors} tensors");
        Ok(())
    });
}

#[test]
fn with_events_recycled_tallow_makes_under_a_hundredth_of_one() {
    simulated_with(sizes_only(), "recycle_events:true", |sim| {
        let device = Device::new_cuda(0)?;
        let mut before = 0;
        let start = || before = device.stats().allocations;
        let calls = costly_calls_of_decoding(sim, &device, start)?;
        let tensors = device.stats().allocations - before;
        println!("{calls} costly calls for {tensors} tensors");
        assert!(calls * 100 < tensors);
        assert_eq!(sim.calls("cuMemAllocAsync"), 0);
        Ok(())
    });
}

#[test]
fn a_warm_loop_with_fixed_shapes_makes_no_memory_call() {
    simulated(sizes_only(), |sim| {
        let device = Device::new_cuda(0)?;
        let weights = Tensor::zeros((1024, 4096), DType::F32, &device)?;
        let step = || {
            let hidden = Tensor::ones((512, 1024), DType::F32, &device)?.matmul(&weights)?;
            let output = hidden.gelu()?.matmul(&weights.t()?)?;
            output.sum_all()?.to_scalar::<f32>().map(drop)
        };
        (0..2).try_for_each(|_| step())?;
        let warm = sim.memory_calls();
        (0..200).try_for_each(|_| step())?;
        assert_eq!(sim.memory_calls(), warm);
        Ok(())
    });
}
