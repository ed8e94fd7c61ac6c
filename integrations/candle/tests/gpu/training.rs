//! Training under a budget.

use candle_core::{DType, Tensor, Var};
use tallow_candle::Trainer;

use crate::support::{MIB, on_card};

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
