//! The simulated driver catches a real Burn program once a safety rule of tallow's is off.

use std::process::Command;

use burn::prelude::Tensor;
use tallow_burn::Device;
use tallow_sim::{Rule, Settings, Work};

use crate::support::simulated_with;

#[test]
fn emptying_the_cache_pulls_pages_from_under_a_kernel_unless_it_waits_for_a_fence() {
    for (without, expected) in [("", None), ("FenceBeforeUnmap", Some(Rule::UnmapUnderWork))] {
        let prepare = |child: &mut Command| _ = child.env("TALLOW_TEST_WITHOUT", without);
        simulated_with(Settings::new().work(Work::UntilWaited), prepare, |sim| {
            let device = Device::new_cuda(0)?;
            let tensor = Tensor::<1>::ones([4 << 20], &device);
            device.flush()?;
            drop(tensor);
            assert!(device.empty_cache()? >= 16 << 20);
            let violations = sim.take_violations();
            assert_eq!(violations.first().map(|first| first.rule), expected);
            Ok(())
        });
    }
}
