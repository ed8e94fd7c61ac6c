//! Finding out where a model's memory went.

use anyhow::Context;
use candle_core::Tensor;
use tallow::{Cause, with_label};

use crate::support::{GIB, MIB, on_card, zeros};
use crate::workloads::Model;

#[test]
fn the_guilty_label_comes_first_when_a_model_runs_out_of_memory() {
    on_card(2 * GIB, |device| {
        let mut model = with_label("weights", || Model::Bert.load(&device))?;
        // The bug: a little is kept from every request.
        let mut history = Vec::new();
        let mut serve = || -> anyhow::Result<()> {
            with_label("forward", || model.step()).context("the request failed")?;
            history.push(with_label("history", || zeros(64 * MIB, &device))?);
            Ok(())
        };
        let error = std::iter::repeat_with(&mut serve)
            .find_map(Result::err)
            .unwrap();

        let report = device
            .explain(&error)
            .context("the error was not recognised")?;
        println!("{report}");
        assert_eq!(report.owners[0].label.as_deref(), Some("history"));
        assert_eq!(report.owners[0].bytes, history.len() as u64 * 64 * MIB);
        assert_eq!(report.cause, Cause::LiveBlocks);

        let small = zeros(8, &device)?;
        assert_eq!(
            device.explain(&Tensor::matmul(&small, &small).unwrap_err()),
            None
        );
        Ok(())
    });
}
