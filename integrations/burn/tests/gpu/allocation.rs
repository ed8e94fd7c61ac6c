//! Sizes, reuse, fragmentation and the figures that describe them.

use burn::prelude::Tensor;
use tallow_burn::{CubeMode, Device};
use tallow_sim::Settings;

use crate::support::{GIB, MIB, Marked, fill_card, live_bytes, on_card, simulated, zeros};

#[test]
fn tensors_of_many_sizes_keep_their_values() {
    on_card(GIB, |device| {
        let sizes = [
            4,
            508,
            512,
            516,
            40_000,
            MIB,
            MIB + 4,
            2 * MIB,
            21 * MIB + 4,
        ];
        let tensors: Vec<_> = (1..)
            .zip(sizes)
            .map(|(mark, bytes)| Marked::new(mark, bytes, &device))
            .collect();

        // CubeCL rounds to 512 bytes before it asks.
        let rounded = sizes.map(|bytes| bytes.next_multiple_of(512));
        assert_eq!(live_bytes(&device), rounded.iter().sum::<u64>());
        tensors.iter().for_each(Marked::assert_unchanged);
        Ok(())
    });
}

#[test]
fn a_dropped_tensor_is_gone_from_the_figures_at_once() {
    on_card(GIB, |device| {
        let before = device.memory_info()?;
        let tensor = Tensor::<1>::ones([16 * MIB as usize], &device);
        let during = device.memory_info()?;
        assert_eq!(during.allocated.current, 64 * MIB);
        assert!(during.free <= before.free - 60 * MIB, "{during:?}");

        drop(tensor);
        let after = device.memory_info()?;
        assert_eq!(after.allocated.current, 0);
        assert_eq!(after.cached.current, during.reserved.current);

        assert_eq!(device.empty_cache()?, after.reserved.current);
        assert_eq!(device.stats().reserved.current, 0);
        Ok(())
    });
}

#[test]
fn a_dropped_weight_is_gone_too() {
    on_card(GIB, |device| {
        let layer = burn::nn::LinearConfig::new(512, 512).init(&device);
        // Weights are made at their first use, in a pool that CubeCL is slower to empty.
        drop(layer.weight.val());
        assert!(live_bytes(&device) >= MIB);
        drop(layer);
        assert_eq!(live_bytes(&device), 0);
        Ok(())
    });
}

#[test]
fn a_loop_reuses_its_memory() {
    on_card(GIB, |device| {
        let round = || (1..=5).try_for_each(|size| zeros(size * 3 * MIB, &device).map(drop));
        (0..3).try_for_each(|_| round())?;
        let warm = device.stats();
        (0..20).try_for_each(|_| round())?;

        let after = device.stats();
        assert!(after.reuse.hits >= warm.reuse.hits + 100, "{after}");
        assert_eq!(after.reuse.driver_calls, warm.reuse.driver_calls);
        assert_eq!(after.reserved, warm.reserved);
        assert_eq!(after.allocations, after.frees);
        Ok(())
    });
}

#[test]
fn holes_of_8_mib_make_a_tensor_of_400() {
    on_card(GIB, |device| {
        let kept = Marked::new(1, 5 * MIB, &device);
        let tensors = fill_card(8 * MIB, &device);
        assert!(tensors.len() >= 120, "only {} fitted", tensors.len());
        let _every_other: Vec<_> = tensors.into_iter().step_by(2).collect();

        zeros(400 * MIB, &device)?;
        // Pages whose work has ended may be cut anew instead of moved.
        let reuse = device.stats().reuse;
        assert!(reuse.pages_moved + reuse.pages_released > 0);
        kept.assert_unchanged();
        Ok(())
    });
}

#[test]
fn the_driver_allocates_nothing_in_either_mode_and_gets_all_back() {
    for mode in [CubeMode::Tensors, CubeMode::Pages] {
        simulated(Settings::new().cards([GIB]), |sim| {
            let device = Device::new_cuda_in_mode(0, mode)?;
            (1..=20).try_for_each(|size| zeros(size * MIB, &device).map(drop))?;
            assert!(sim.used_bytes(0) >= 20 * MIB);
            assert_eq!(sim.calls("cuMemAlloc") + sim.calls("cuMemAllocAsync"), 0);

            device.empty_cache()?;
            assert_eq!(sim.used_bytes(0), 0);
            Ok(())
        });
    }
}
