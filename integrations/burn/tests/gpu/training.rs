//! Training, with autodiff, fusion and autotune.

use std::os::unix::process::parent_id;
use std::process::{self, Command};
use std::{env, fs};

use burn::prelude::Tensor;
use tallow_burn::{CubeMode, Device};
use tallow_sim::Settings;

use crate::model::{Sizes, train};
use crate::support::{has_real_card, live_bytes, simulated, simulated_with};

#[test]
fn the_driver_sees_no_tensor_and_nothing_stays_behind() {
    // Compiling kernels in a debug build takes half a minute on an idle core.
    let be_patient = |child: &mut Command| _ = child.env("TALLOW_SIM_TIMEOUT", "900");
    simulated_with(Settings::new().contents(false), be_patient, |sim| {
        let device = Device::new_cuda_in_mode(0, CubeMode::Tensors)?;
        let autodiff = device.clone().into_inner().autodiff();
        assert_eq!(train(Sizes::SMALL, &autodiff).take(3).count(), 3);

        assert!(device.stats().allocations > 500);
        assert!(sim.calls("cuLaunchKernel") > 500);
        assert_eq!(sim.calls("cuMemAlloc") + sim.calls("cuMemAllocAsync"), 0);
        assert_eq!(live_bytes(&device), 0);
        Ok(())
    });
}

/// Fits curves of several sizes by gradient descent, and returns every step's loss. All is done
/// element by element: autotune picks among products and sums by the clock, and they round apart.
fn fit_curves(device: &burn::tensor::Device) -> Vec<f64> {
    let mut losses = Vec::new();
    for length in [3 << 20, 1 << 12, 5 << 20, 1 << 18] {
        let values = (0..length).map(|index| (index % 1021) as f32 / 1021.0);
        let input = Tensor::<1>::from_data(values.collect::<Vec<_>>().as_slice(), device);
        let mut weights = Tensor::<1>::ones([length], device).require_grad();
        for _ in 0..5 {
            let error = (weights.clone() * input.clone()).tanh() - input.clone() * 0.5;
            let loss = error.clone() * error;
            let gradient = weights.grad(&loss.backward()).unwrap();
            weights = Tensor::from_inner(weights.inner() - gradient).require_grad();
            losses.push(loss.into_data().iter::<f64>().step_by(7).sum());
        }
    }
    losses
}

#[test]
fn gradients_work_on_cubecl_s_pages_too() {
    simulated(Settings::new().contents(false), |sim| {
        let device = Device::new_cuda_in_mode(0, CubeMode::Pages)?;
        let steps = fit_curves(&device.clone().into_inner().autodiff()).len();
        assert!(sim.calls("cuLaunchKernel") >= steps as u64);
        assert_eq!(sim.calls("cuMemAlloc") + sim.calls("cuMemAllocAsync"), 0);
        assert_eq!(live_bytes(&device), 0);
        Ok(())
    });
}

#[test]
#[ignore = "needs a real card, which runs kernels"]
fn losses_are_equal_with_tallow_on_and_off() {
    assert!(has_real_card());
    let path = |parent: u32| env::temp_dir().join(format!("tallow-burn-losses-{parent}"));
    tallow_sim::isolated_on_card(|| {
        let losses = fit_curves(&burn::tensor::Device::cuda(0).autodiff());
        let falls = |curve: &[f64]| curve.is_sorted_by(|before, after| after < before);
        assert!(losses.chunks(5).all(falls), "{losses:?}");
        fs::write(path(parent_id()), format!("{losses:?}")).unwrap();
    });
    for mode in [CubeMode::Tensors, CubeMode::Pages] {
        tallow_sim::isolated_on_card(|| {
            let device = Device::new_cuda_in_mode(0, mode).unwrap();
            let losses = format!("{:?}", fit_curves(&device.clone().into_inner().autodiff()));
            println!("{mode:?}: {losses}\n{}", device.stats());
            assert_eq!(losses, fs::read_to_string(path(parent_id())).unwrap());
        });
    }
    fs::remove_file(path(process::id())).unwrap();
}
