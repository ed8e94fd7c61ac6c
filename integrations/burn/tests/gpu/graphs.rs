//! Burn's graph capture.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;

use burn::prelude::Tensor;
use burn::tensor::capture;
use cubecl::logging::{LaunchObservation, LaunchObserver};
use tallow_burn::{CubeMode, Device};
use tallow_sim::Settings;

use crate::support::{MIB, Marked, live_bytes, simulated, zeros};

/// Has intermediates of two sizes, which fusion cannot do without.
fn step(input: &Tensor<1>) -> Tensor<1> {
    let doubled = Tensor::cat(vec![input.clone() + 1.0, input.clone() * 2.0], 0);
    doubled.flip([0]).slice(0..1024).exp()
}

#[test]
fn a_step_becomes_a_graph_in_either_mode() {
    for mode in [CubeMode::Tensors, CubeMode::Pages] {
        simulated(Settings::new(), |sim| {
            let device = Device::new_cuda_in_mode(0, mode)?;
            let input = zeros(MIB, &device)?;
            let mut graph = capture(&device, || step(&input));
            assert!(graph.is_hardware(), "{mode:?}");

            // The graph's memory must outlast this, or the simulated driver objects to the replay.
            device.empty_cache()?;
            let bystander = Marked::new(1, 2 * MIB, &device);
            // SAFETY: `input` is alive, and this is the only thread.
            #[allow(unsafe_code)]
            unsafe { graph.replay() }.clone().try_into_data()?;
            assert_eq!(sim.calls("cuGraphLaunch"), 1);
            bystander.assert_unchanged();
            Ok(())
        });
    }
}

#[test]
fn each_tensor_is_served_again_after_a_capture() {
    simulated(Settings::new(), |_| {
        let device = Device::new_cuda(0)?;
        let input = zeros(MIB, &device)?;
        for _ in 0..2 {
            assert!(capture(&device, || step(&input)).is_hardware());
            let before = live_bytes(&device);
            let _tensor = zeros(3 * MIB, &device)?;
            assert_eq!(live_bytes(&device) - before, 3 * MIB);
        }
        assert_eq!(live_bytes(&device), MIB);
        Ok(())
    });
}

#[test]
fn a_step_may_use_labels_and_read_figures() {
    simulated(Settings::new(), |_| {
        let device = Device::new_cuda(0)?;
        let input = zeros(MIB, &device)?;
        let labelled = || {
            assert!(live_bytes(&device) >= MIB);
            device.with_label("step", || step(&input)).unwrap()
        };
        assert!(capture(&device, labelled).is_hardware());
        Ok(())
    });
}

#[test]
fn another_threads_work_never_goes_into_the_graph() {
    simulated(Settings::new(), |_| {
        let device = Device::new_cuda(0)?;
        let input = zeros(MIB, &device)?;
        let beside = || zeros(MIB, &device).map(drop);
        let graph = capture(&device, || {
            thread::scope(|scope| scope.spawn(beside).join().unwrap()).unwrap();
            step(&input)
        });
        assert!(!graph.is_hardware());
        graph.output().clone().try_into_data()?;
        Ok(())
    });
}

#[test]
fn a_thread_that_only_uploads_beside_a_capture_reads_its_own_bytes() {
    simulated(Settings::new(), |_| {
        let device = Device::new_cuda(0)?;
        let input = zeros(MIB, &device)?;
        let mut uploads = Vec::new();
        let graph = capture(&device, || {
            let upload = || Marked::new(1 + uploads.len() as i32, MIB / 4, &device);
            let upload = thread::scope(|scope| scope.spawn(upload).join().unwrap());
            uploads.push(upload);
            step(&input)
        });
        assert!(!graph.is_hardware());
        drop(graph);
        uploads.iter().for_each(Marked::assert_unchanged);
        Ok(())
    });
}

#[test]
fn a_capture_may_begin_with_a_weights_first_use() {
    simulated(Settings::new(), |_| {
        let device = Device::new_cuda(0)?;
        // Burn makes the weights at their first use, in an allocation mode of its own.
        let layer = burn::nn::LinearConfig::new(64, 64).init(&device);
        let input = zeros(256, &device)?;
        assert!(capture(&device, || layer.forward(input.clone())).is_hardware());

        let other = burn::nn::LinearConfig::new(64, 64).init(&device);
        other.weight.val().try_into_data()?;
        let before = live_bytes(&device);
        let _tensor = zeros(3 * MIB, &device)?;
        assert_eq!(live_bytes(&device) - before, 3 * MIB);
        Ok(())
    });
}

#[test]
fn the_programs_own_launch_observer_stays() {
    struct Counter(AtomicUsize);

    impl LaunchObserver for Counter {
        fn launched(&self, _: &'static str) {
            self.0.fetch_add(1, Ordering::Relaxed);
        }
    }

    simulated(Settings::new(), |_| {
        let launches = Arc::new(Counter(AtomicUsize::new(0)));
        let _observation = LaunchObservation::new(launches.clone());
        zeros(MIB, &Device::new_cuda(0)?)?;
        assert!(launches.0.load(Ordering::Relaxed) > 0);
        Ok(())
    });
}
