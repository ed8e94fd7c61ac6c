//! A transformer with autodiff, fusion and autotune.

use std::process::Command;
use std::{env, fs};

use tallow_burn::{Device, Mode};
use tallow_sim::Settings;

use crate::model::{Sizes, train};
use crate::support::{has_real_card, live_bytes, simulated_with};

#[test]
fn the_driver_sees_no_tensor_and_nothing_stays_behind() {
    // Compiling kernels in a debug build takes half a minute on an idle core.
    let be_patient = |child: &mut Command| _ = child.env("TALLOW_SIM_TIMEOUT", "900");
    simulated_with(Settings::new().contents(false), be_patient, |sim| {
        let device = Device::new_cuda_in_mode(0, Mode::Tensors)?;
        let autodiff = (*device).clone().autodiff();
        assert_eq!(train(Sizes::SMALL, &autodiff).take(3).count(), 3);

        assert!(device.stats().allocations > 500);
        assert!(sim.calls("cuLaunchKernel") > 500);
        assert_eq!(sim.calls("cuMemAlloc") + sim.calls("cuMemAllocAsync"), 0);
        assert_eq!(live_bytes(&device), 0);
        Ok(())
    });
}

/// Autotune picks kernels by the clock, and they differ in the order of their sums.
const TOLERANCE: f32 = 1e-3;

#[test]
#[ignore = "needs a real card, which runs kernels"]
fn losses_are_equal_with_tallow_on_and_off() {
    assert!(has_real_card());
    let path = |owner: u32, run| env::temp_dir().join(format!("tallow-losses-{owner}-{run}"));
    let runs = [None, Some(Mode::Tensors), Some(Mode::Pages)];
    for (run, mode) in runs.into_iter().enumerate() {
        tallow_sim::isolated_on_card(|| {
            let device = match mode {
                Some(mode) => Device::new_cuda_in_mode(0, mode).unwrap().into_inner(),
                None => burn::tensor::Device::cuda(0),
            };
            let device = device.autodiff();
            let losses = train(Sizes::SMALL, &device).take(8);
            let bytes: Vec<_> = losses.flat_map(|(_, loss)| loss.to_le_bytes()).collect();
            fs::write(path(std::os::unix::process::parent_id(), run), bytes).unwrap();
        });
    }

    let [off, on @ ..] = [0, 1, 2].map(|run| {
        let path = path(std::process::id(), run);
        let bytes = fs::read(&path).unwrap();
        fs::remove_file(path).unwrap();
        let losses = bytes.as_chunks().0.iter().copied().map(f32::from_le_bytes);
        losses.collect::<Vec<_>>()
    });
    println!("off: {off:?}\non: {on:?}");
    assert!(off.last() < off.first(), "the model did not learn");
    for losses in on {
        let is_close = |(on, off): (&f32, &f32)| (on - off).abs() <= TOLERANCE * off;
        assert!(losses.iter().zip(&off).all(is_close));
    }
}
