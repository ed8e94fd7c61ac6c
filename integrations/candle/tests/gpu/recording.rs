//! A model's recording, through the `tallow` program. Only `tallow sim` says where that is, so the
//! pack for a real card leaves these out.

use std::path::Path;
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, ensure};
use tallow_candle::Device;
use tallow_sim::Settings;

use crate::support::{Outcome, simulated_with};
use crate::workloads::Model;

fn peak_live(arguments: &[&str]) -> anyhow::Result<u64> {
    let program = env::var_os("TALLOW_SIM_PROGRAM").context("run this under `tallow sim`")?;
    let run = Command::new(program)
        .args(arguments)
        .arg("--json")
        .output()?;
    ensure!(run.status.success(), "{run:?}");
    let figures: serde_json::Value = serde_json::from_slice(&run.stdout)?;
    figures["peak_live"]
        .as_u64()
        .context("there is no peak_live")
}

#[test]
fn record_export_and_replay_agree_on_the_peak() -> Outcome {
    let in_scratch = |name| format!("{}/bert.{name}", env!("CARGO_TARGET_TMPDIR"));
    let [trace, pickle, peak] = ["csv", "pickle", "peak"].map(in_scratch);
    simulated_with(
        Settings::new().contents(false),
        &format!("trace:{trace}"),
        |_| {
            let device = Device::new_cuda(0)?;
            let mut model = Model::Bert.load(&device)?;
            (0..3).try_for_each(|_| model.step().map(drop))?;
            Ok(fs::write(
                Path::new(&peak),
                device.stats().requested.peak.to_string(),
            )?)
        },
    );

    let expected: u64 = fs::read_to_string(peak)?.parse()?;
    assert_eq!(peak_live(&["replay", &trace])?, expected);
    assert_eq!(
        peak_live(&["export", &trace, "--format", "pytorch", "-o", &pickle])?,
        expected
    );
    assert_eq!(peak_live(&["replay", &pickle])?, expected);
    Ok(())
}
