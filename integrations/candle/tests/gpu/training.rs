//! Training under a budget.

use candle_core::{DType, Tensor, Var};
use tallow::Size;
use tallow_candle::{Device, Step, Trainer};
use tallow_sim::Settings;

use crate::support::{self, GIB, MIB, Outcome};

/// The tape compares results, and junk would differ.
fn on_card(size: u64, test: impl FnOnce(Device) -> Outcome) {
    if support::has_real_card() {
        return support::on_card(size, test);
    }
    let settings = Settings::new().cards([size]).harmless(true);
    support::simulated(settings, |_| test(Device::new_cuda(0)?));
}

#[test]
fn checkpoints_that_are_larger_than_the_card_wait_on_the_host() {
    on_card(256 * MIB, |device| {
        let (weight, mut trainer) = (
            Var::ones(1, DType::F32, &device)?,
            Trainer::new(&device, None)?,
        );
        let step = trainer.step(
            2,
            1,
            |tape, _| {
                let mut x = Tensor::ones(MIB as usize, DType::F32, &device)?;
                for _ in 0..80 {
                    x = tape.checkpoint(&x, |x| x.broadcast_mul(&weight))?;
                }
                Ok((x.mean_all()?, 1))
            },
            |gradients| {
                assert!(gradients.get(&weight).is_some());
                Ok(())
            },
        )?;
        assert!(step.spilled >= 64 * MIB, "{step}");
        assert_eq!(device.stats().failures, 0);
        Ok(())
    });
}

/// One step of segments that each make a temporary of `bytes` for an item.
fn step(trainer: &mut Trainer, weight: &Var, bytes: u64) -> candle_core::Result<Step> {
    trainer.step(
        16,
        1,
        |tape, part| {
            let (mut x, shape) = (weight.as_tensor().clone(), (part.len(), bytes as usize / 4));
            for _ in 0..4 {
                x = tape.checkpoint(&x, move |x| x.broadcast_as(shape)?.sqr()?.mean_all())?;
            }
            Ok((x, part.len()))
        },
        |_| Ok(()),
    )
}

#[test]
fn a_budget_bounds_the_cache_while_the_trainer_lives() {
    on_card(GIB, |device| {
        let weight = Var::ones((), DType::F32, &device)?;
        let mut trainer = Trainer::new(&device, Some(Size::bytes(200 * MIB)))?;
        for _ in 0..8 {
            assert!(step(&mut trainer, &weight, 5 * MIB)?.parts.len() > 1);
        }
        assert_eq!(device.limit(), Some(200 * MIB));
        assert!(device.stats().reserved.peak <= 200 * MIB);
        drop(trainer);
        assert_eq!(device.limit(), None);
        Ok(())
    });
}

#[test]
fn an_item_that_is_too_large_for_the_card_names_its_segment_and_its_bytes() {
    on_card(256 * MIB, |device| {
        let weight = Var::ones((), DType::F32, &device)?;
        let error = step(&mut Trainer::new(&device, None)?, &weight, 100 * MIB).unwrap_err();
        let error = error.to_string();
        assert!(
            error.contains("segment 4 (") && error.contains("100.00 MiB more"),
            "{error}"
        );
        Ok(())
    });
}
