//! `cargo xtask demo`.

use std::path::Path;

use anyhow::{Context, ensure};
use serde_json::Value;

use crate::project::{CANDLE, Project, executable};

const EXAMPLE: &str = "larger_than_card";

/// What each is called, the example's name for it, and its card.
const JOBS: [(&str, &str, &str); 3] = [
    ("Decode 32 tokens", "decode", "4GiB"),
    ("The same with candle's own model", "unedited", "4GiB"),
    ("A LoRA step on 512 tokens", "lora", "8GiB"),
];

/// Run jobs with Llama 2 7B on small simulated cards, with tallow off and on
#[derive(clap::Args)]
pub struct Args {}

pub fn run(_: &Args, project: &Project) -> anyhow::Result<()> {
    let build = project
        .simulated_cargo()?
        .args(["build", "--example", EXAMPLE]);
    let example = executable(build.args(CANDLE.with_cuda()), EXAMPLE)?;

    let row = |[job, card, off, on]: [&str; 4]| println!("{job:<35}{card:<7}{off:<16}{on}");
    println!("\nLlama 2 7B in F16, which has 12.6 GiB of weights:\n");
    row(["", "Card", "Stock candle", "With tallow"]);
    for (title, job, card) in JOBS {
        let [off, on] = [false, true].map(|enabled| outcome(project, &example, job, card, enabled));
        row([title, card, &off?, &on?]);
    }
    println!("\nThe cards are simulated. No kernel ran, so this says nothing about speed.");
    println!("docs/larger-than-the-card.md has the lines to add, and what they cost.");
    Ok(())
}

fn outcome(
    project: &Project,
    example: &Path,
    job: &str,
    card: &str,
    enabled: bool,
) -> anyhow::Result<String> {
    let scratch = project.shell.create_temp_dir()?;
    let report = scratch.path().join("report.json");
    let sim = project
        .sim()?
        .args(["--gpu", card, "--sizes-only", "--report"]);
    // The simulated driver takes no host memory for the weights, so this machine need not have it.
    let sim = sim
        .arg(&report)
        .arg("--")
        .arg(example)
        .args([job, "--host-budget=16GiB"]);
    let sim = sim.env("TALLOW_CONF", format!("enabled:{enabled}"));
    let run = sim.quiet().ignore_status().output()?;

    let report: Value = serde_json::from_str(&project.shell.read_file(&report)?)?;
    if report["out_of_memory"] == true {
        return Ok("out of memory".into());
    }
    let said = String::from_utf8_lossy(&run.stderr);
    ensure!(run.status.success(), "the job `{job}` failed:\n{said}");
    let peak = report["peak_bytes"][0]
        .as_u64()
        .context("the report has no peak")?;
    Ok(format!(
        "runs, in {:.1} GiB",
        peak as f64 / f64::from(1 << 30)
    ))
}
