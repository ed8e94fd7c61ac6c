//! Tensors that pass between threads.

use std::sync::mpsc;
use std::thread;

use burn::prelude::Tensor;
use cubecl::config::memory::CudaAllocator;
use cubecl::config::{CubeClRuntimeConfig, RuntimeConfig};
use tallow_burn::{CubeMode, Device};
use tallow_sim::{Settings, Sim, Work};

use crate::support::{GIB, MIB, Marked, on_card, simulated};

const HAND_OVERS: usize = 8;

/// No work finishes until the host waits for it.
fn with_work_held() -> Settings {
    Settings::new().work(Work::UntilWaited)
}

/// Hands new tensors to a thread that computes on each and waits for its own stream alone. Returns
/// how often that wait covered the producer's kernel.
fn ordered_hand_overs(device: &burn::tensor::Device, sim: Sim) -> usize {
    let (hand_over, handed) = mpsc::channel::<Tensor<1>>();
    let (report, reported) = mpsc::channel();
    thread::scope(|scope| {
        scope.spawn(move || {
            for tensor in handed {
                let _result = tensor.clone() * 2.0;
                device.sync().unwrap();
                report.send(sim.launches_are_over()).unwrap();
            }
        });
        let is_ordered = move |round: &usize| {
            let tensor = Tensor::ones([1000 * round], device);
            device.flush().unwrap();
            assert!(!sim.launches_are_over());
            hand_over.send(tensor).unwrap();
            reported.recv().unwrap()
        };
        (1..=HAND_OVERS).filter(is_ordered).count()
    })
}

#[test]
fn every_consumer_is_ordered_behind_its_producer() {
    for (mode, streams) in [(CubeMode::Tensors, 1), (CubeMode::Pages, 2)] {
        simulated(with_work_held(), |sim| {
            let device = Device::new_cuda_in_mode(0, mode)?;
            assert_eq!(ordered_hand_overs(&device, sim), HAND_OVERS);
            let report = cube_client().memory_report(cubecl::MemoryScope::Device);
            assert_eq!(report.streams.len(), streams);
            Ok(())
        });
    }
}

/// This is why [`CubeMode::Tensors`] has one stream, and shows that the test above can fail.
#[test]
#[allow(unsafe_code)]
fn cubecl_loses_waits_if_each_tensor_is_passed_through_on_several_streams() {
    simulated(with_work_held(), |sim| {
        let mut config = CubeClRuntimeConfig::default();
        config.memory.cuda.allocator = CudaAllocator::Async;
        CubeClRuntimeConfig::set(config);
        let client = cube_client();
        client.flush()?;
        // SAFETY: no other mode is open, and no kernel runs that could race.
        unsafe { client.allocation_mode(cubecl::MemoryAllocationMode::Dedicated) };

        assert!(ordered_hand_overs(&burn::tensor::Device::cuda(0), sim) < HAND_OVERS);
        sim.take_violations();
        Ok(())
    });
}

fn cube_client() -> cubecl::client::Client {
    cubecl::Device::Cuda(Default::default()).client()
}

#[test]
fn threads_that_allocate_side_by_side_keep_their_values() {
    on_card(GIB, |device| {
        let churn = |thread: i32| {
            let mut kept = Marked::new(thread, MIB, &device);
            for round in 1..12 {
                let next = Marked::new(round * 4 + thread, round as u64 * 300_000, &device);
                kept.assert_unchanged();
                kept = next;
            }
            kept
        };
        let kept = thread::scope(|scope| {
            let threads = [0, 1, 2, 3].map(|thread| scope.spawn(move || churn(thread)));
            threads.map(|thread| thread.join().unwrap())
        });
        kept.iter().for_each(Marked::assert_unchanged);
        Ok(())
    });
}
