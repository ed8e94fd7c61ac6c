//! The edge of the card.

use candle_core::{DType, Tensor};
use tallow_candle::Device;
use tallow_sim::Settings;

use crate::support::{GIB, MIB, Marked, Outcome, fill_card, has_real_card, is_out_of_memory};
use crate::support::{on_card, simulated, zeros};

#[test]
fn growing_tensors_reach_the_size_of_the_card() {
    on_card(2 * GIB, |device| {
        let mut largest = 0;
        let error = loop {
            match zeros(largest + 50 * MIB, &device) {
                Ok(_) => largest += 50 * MIB,
                Err(error) => break error,
            }
        };
        assert!(is_out_of_memory(&error), "{error}");
        assert_eq!(largest, 2000 * MIB);
        Ok(())
    });
}

#[test]
fn a_refused_tensor_changes_nothing() {
    on_card(GIB, |device| {
        let kept = [
            Marked::new(1, 100, &device)?,
            Marked::new(2, 5 * MIB, &device)?,
        ];
        let before = device.stats();
        let absurd = [GIB, 1 << 40, 1 << 62, u64::MAX - 511, u64::MAX];
        for bytes in absurd {
            let error = zeros(bytes, &device).unwrap_err();
            assert!(is_out_of_memory(&error), "{bytes} bytes: {error}");
        }

        let after = device.stats();
        assert!(after.failures > before.failures);
        assert_eq!(after.allocated, before.allocated);
        kept.iter().for_each(Marked::assert_unchanged);
        zeros(900 * MIB, &device)?;
        Ok(())
    });
}

/// The verdict of `tallow sim` rests on this.
#[test]
fn the_simulated_driver_learns_of_a_refusal_that_was_tallows() {
    simulated(Settings::new().cards([GIB]), |sim| {
        let device = Device::new_cuda(0)?;
        assert!(!sim.report().out_of_memory);
        assert!(zeros(2 * GIB, &device).is_err());
        assert!(sim.report().out_of_memory);
        Ok(())
    });
}

/// cuBLAS and the kernels' code take their memory from the driver, unseen by tallow.
#[test]
fn a_first_product_succeeds_on_a_card_full_of_idle_cache() {
    fn test(device: Device) -> Outcome {
        drop(fill_card(8 * MIB, &device));
        let stats = device.stats();
        assert!(stats.cached.current > stats.reserved.peak / 2, "{stats}");
        let ones = Tensor::ones((512, 512), DType::F32, &device)?;
        let product = ones.matmul(&ones)?.flatten_all()?.to_vec1::<f32>()?;
        if has_real_card() {
            assert!(product.iter().all(|&sum| sum == 512.0));
        }
        Ok(())
    }
    if has_real_card() {
        on_card(8 * GIB, test);
    } else {
        let settings = Settings::new().cards([8 * GIB]).charges(true);
        simulated(settings, |_| test(Device::new_cuda(0)?));
    }
}
