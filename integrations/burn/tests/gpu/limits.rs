//! The edge of the card, and of a limit.

use burn::prelude::Tensor;
use tallow_burn::Device;
use tallow_sim::Settings;

use crate::support::{
    GIB, MIB, Marked, fill_card, has_real_card, live_bytes, on_card, simulated, zeros,
};

#[test]
fn growing_tensors_reach_the_size_of_the_card() {
    on_card(GIB, |device| {
        let kept = Marked::new(1, MIB, &device);
        let sizes = (1..).map(|step| step * 100 * MIB);
        let fitting = sizes.take_while(|&bytes| zeros(bytes, &device).is_ok());
        assert_eq!(fitting.last(), Some(1000 * MIB));

        assert!(device.stats().failures > 0);
        assert_eq!(live_bytes(&device), MIB);
        kept.assert_unchanged();
        Ok(zeros(900 * MIB, &device).map(drop)?)
    });
}

/// CubeCL answers a refusal by asking again with `cuMemAlloc`, which the driver serves.
#[test]
fn a_limit_holds_against_burn_s_second_try() {
    simulated(Settings::new().cards([GIB]), |sim| {
        let device = Device::new_cuda(0)?;
        device.set_limit(Some((100 * MIB).into()))?;
        let tensors = fill_card(16 * MIB, &device);
        assert_eq!(tensors.len(), 6);
        assert!(sim.peak_bytes(0) <= 100 * MIB);

        device.set_limit(None)?;
        Ok(zeros(500 * MIB, &device).map(drop)?)
    });
}

#[test]
fn a_late_error_is_explained_with_its_labels() {
    on_card(GIB, |device| {
        let load = || Tensor::<1>::ones([150 * MIB as usize], &device);
        let _weights = device.with_label("weights", load)?;
        let error = zeros(600 * MIB, &device).unwrap_err();
        let report = device.explain(&error).expect("a shortage").to_string();
        assert!(
            report.contains("weights") && report.contains("600.00 MiB"),
            "{report}"
        );
        assert!(device.explain("another error").is_none());
        Ok(())
    });
}

#[test]
fn the_largest_block_can_be_had_and_no_more() {
    on_card(GIB, |device| {
        let _held = zeros(300 * MIB, &device)?;
        let largest = device.largest_block()?;
        assert!(largest > 700 * MIB, "{largest}");
        assert!(zeros(largest + 2 * MIB, &device).is_err());
        // The kernel's arguments take a little room too.
        Ok(zeros(largest - 2 * MIB, &device).map(drop)?)
    });
}

#[test]
fn the_probed_batch_runs_and_the_next_does_not() {
    on_card(GIB, |device| {
        let kept = Marked::new(1, 100 * MIB, &device);
        let step = |batch: usize| {
            let input = Tensor::<2>::ones([batch, 5 * MIB as usize], &device);
            (input.clone().exp(), input)
        };
        let read = |batch| {
            let (output, _input) = step(batch);
            device.flush()?;
            output.slice([0..1, 0..1]).try_into_data()
        };

        // A real card gives memory to the kernels at their first launch.
        read(1)?;
        device.empty_cache()?;
        let before = device.stats();

        // Burn tells of the shortage by an error, by a panic, or not at all until a later read.
        let found = [
            device.largest_batch(1000, read)??,
            device.largest_batch(1000, |batch| anyhow::Ok(read(batch).unwrap()))??,
            device.largest_batch(1000, |batch| anyhow::Ok(step(batch)))??,
        ];
        let most = found[0];
        assert!(most == 23 || (has_real_card() && most == 22), "{most}");
        assert_eq!(found, [most; 3]);
        let after = device.stats();
        assert_eq!(after.allocated, before.allocated);
        assert_eq!(after.reserved, before.reserved);

        kept.assert_unchanged();
        assert!(read(most).is_ok() && read(most + 1).is_err());
        Ok(())
    });
}

#[test]
fn work_is_tried_again_once_room_is_made() {
    on_card(GIB, |device| {
        let mut cache = fill_card(200 * MIB, &device);
        let work = || zeros(500 * MIB, &device);
        device.retry_on_out_of_memory(work, || cache.pop().is_some())?;
        assert_eq!(cache.len(), 2);

        // The usual way to read a tensor panics.
        let work = || anyhow::Ok(zeros(700 * MIB, &device).unwrap());
        device.retry_on_out_of_memory(work, || cache.pop().is_some())?;
        assert_eq!(cache.len(), 1);

        let other_failure = || Err::<(), _>("no shortage");
        let outcome = device.retry_on_out_of_memory(other_failure, || unreachable!());
        assert_eq!(outcome, Err("no shortage"));

        let hopeless = || zeros(2 * GIB, &device);
        let outcome = device.retry_on_out_of_memory(hopeless, || cache.pop().is_some());
        assert!(outcome.is_err() && cache.is_empty());
        Ok(())
    });
}

#[test]
#[allow(unsafe_code)]
fn code_that_calls_the_cuda_runtime_gets_the_idle_pages() {
    unsafe extern "C" {
        fn cudaMalloc(address: *mut u64, bytes: usize) -> u32;
    }
    simulated(Settings::new().cards([GIB]), |_| {
        let device = Device::new_cuda(0)?;
        drop(zeros(800 * MIB, &device)?);
        // Reading the figures has CubeCL free what was dropped.
        assert!(device.stats().cached.current > 700 * MIB);
        let mut address = 0;
        // SAFETY: it writes only to `address`.
        let status = unsafe { cudaMalloc(&raw mut address, 800 << 20) };
        assert_eq!(status, 0);
        Ok(())
    });
}
