//! The ways to get a device, and the errors on the way.

use candle_core::DeviceLocation;
use tallow_candle::Device;
use tallow_sim::Settings;

use crate::support::{GIB, MIB, Marked, on_card, simulated, simulated_with, zeros};

#[test]
fn devices_with_streams_of_their_own_share_the_card() {
    on_card(GIB, |device| {
        let other = Device::new_cuda_with_stream(0)?;
        for (mark, device) in (0..).zip([&device, &other, &device, &other]) {
            drop(zeros(600 * MIB, device)?);
            Marked::new(mark, 5 * MIB, device)?.assert_unchanged();
        }
        assert_eq!(other.stats(), device.stats());
        Ok(())
    });
}

#[test]
fn a_wrapped_device_keeps_its_older_tensors() {
    simulated(Settings::new(), |sim| {
        let plain = candle_core::Device::new_cuda(0)?;
        let older = candle_core::Tensor::new(&[1u8, 2, 3], &plain)?;
        let device = Device::wrap(plain.clone())?;
        assert!(device.same_device(&plain));

        // The plain device is the same card, so its tensors come from tallow too.
        let _newer = candle_core::Tensor::new(&[4u8], &plain)?;
        assert_eq!(device.stats().requested.current, 1);
        assert_eq!(older.to_vec1::<u8>()?, [1, 2, 3]);
        drop(older);
        assert_eq!(sim.calls("cuMemAllocAsync"), 1);
        assert_eq!(sim.calls("cuMemFreeAsync"), 1);
        Ok(())
    });
}

#[test]
fn each_card_has_its_own_figures() {
    simulated(Settings::new().cards([GIB, 2 * GIB]), |_| {
        let [first, second] = [Device::new_cuda(0)?, Device::cuda_if_available(1)?];
        assert_eq!(second.location(), DeviceLocation::Cuda { gpu_id: 1 });
        let _tensor = zeros(1500 * MIB, &second)?;
        assert_eq!(first.stats().allocated.current, 0);
        assert_eq!(second.stats().allocated.current, 1500 * MIB);
        assert_eq!(second.memory_info()?.total, 2 * GIB);
        Ok(())
    });
}

#[test]
fn a_missing_card_is_an_error() {
    for cards in [vec![], vec![GIB]] {
        simulated(Settings::new().cards(cards), |_| {
            let Err(candle_core::Error::Cuda(error)) = Device::new_cuda(1) else {
                panic!("not an error of tallow's");
            };
            assert!(error.to_string().contains("there is no GPU 1"), "{error}");
            assert!(error.is::<tallow::Error>());
            Ok(())
        });
    }
}

#[test]
fn with_no_card_the_cpu_is_what_is_available() {
    simulated(Settings::new().cards([]), |_| {
        assert!(Device::cuda_if_available(0)?.is_cpu());
        Ok(())
    });
}

#[test]
fn a_bad_setting_is_an_error_that_names_it() {
    simulated_with(Settings::new(), "enabeld:false", |_| {
        let error = Device::new_cuda(0).unwrap_err().to_string();
        assert!(
            error.contains("enabeld") && error.contains("enabled"),
            "{error}"
        );
        Ok(())
    });
}

#[test]
fn switched_off_it_leaves_everything_to_the_driver() {
    simulated_with(Settings::new(), "enabled:false", |sim| {
        let device = Device::new_cuda(0)?;
        Marked::new(1, MIB, &device)?.assert_unchanged();
        assert_eq!(device.stats().allocations, 0);
        assert!(sim.calls("cuMemAllocAsync") > 0);
        assert_eq!(sim.calls("cuMemCreate"), 0);
        Ok(())
    });
}
