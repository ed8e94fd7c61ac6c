//! Whole models.

use candle_core::{DType, Tensor};
use clap::ValueEnum;
use tallow_candle::Device;

use crate::support::{GIB, MIB, has_real_card, in_real_child, on_card};
use crate::workloads::Model;

fn outputs(model: Model, device: &candle_core::Device) -> anyhow::Result<Vec<f32>> {
    let mut workload = model.load(device)?;
    let mut outputs = Vec::new();
    for _ in 0..8 {
        let step = workload.step()?;
        assert!(step.tokens > 0);
        outputs.extend(step.output);
    }
    Ok(outputs)
}

#[test]
fn every_model_runs_in_little_more_than_its_live_memory_and_gives_it_all_back() {
    for &model in Model::value_variants() {
        on_card(24 * GIB, |device| {
            outputs(model, &device)?;
            let stats = device.stats();
            println!("{model:?}\n{stats}");
            // Threads that run at once each keep a cache.
            let caches = if model == Model::Threads { 8 } else { 1 };
            let bound = stats.allocated.peak / 100 * 106 + caches * 32 * MIB;
            assert!(stats.reserved.peak <= bound);
            device.empty_cache()?;
            assert_eq!(device.stats().reserved.current, 0);
            Ok(())
        });
    }
}

#[test]
#[ignore = "needs a real card: the simulated driver runs no kernel"]
fn outputs_are_the_same_with_tallow_off_and_on() {
    assert!(has_real_card(), "this test needs a real card");
    for &model in Model::value_variants() {
        in_real_child(|| {
            let off = outputs(model, &candle_core::Device::new_cuda(0)?)?;
            assert!(off.iter().all(|value| value.is_finite()));
            assert!(off.iter().any(|value| *value != off[0]));

            let device = Device::new_cuda(0)?;
            let on = outputs(model, &device)?;
            assert!(device.stats().allocations > 1000);
            assert!(on == off, "{model:?} gave other outputs on tallow");
            Ok(())
        });
    }
}

/// No read-back comes between the products and the page moves, so the card is still busy.
#[test]
#[ignore = "needs a real card: the simulated driver runs no kernel"]
fn sums_are_right_when_pages_move_under_queued_kernels() {
    assert!(has_real_card(), "this test needs a real card");
    on_card(4 * GIB, |device| {
        let mut sums = Vec::new();
        let mut pins = Vec::new();
        for round in 0..24 {
            let side = 2048 + 256 * round;
            let ones = Tensor::ones((side, side), DType::F32, &device)?;
            // It outlives its neighbours, so that their memory cannot merge.
            pins.push(Tensor::zeros(MIB as usize, DType::F32, &device)?);
            let product = ones.matmul(&ones)?;
            sums.push((side, product.min(1)?.min(0)?, product.max(1)?.max(0)?));
        }
        assert!(device.stats().reuse.pages_moved > 0);
        for (side, least, most) in sums {
            assert_eq!(least.to_scalar::<f32>()?, side as f32);
            assert_eq!(most.to_scalar::<f32>()?, side as f32);
        }
        Ok(())
    });
}
