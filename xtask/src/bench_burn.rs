//! `cargo xtask bench-burn`.

use std::path::Path;
use std::thread;

use anyhow::{Context, ensure};
use xshell::{Shell, cmd};

use crate::project::{BURN, Project, executable};
use crate::report::Report;

/// The most that the driver's peak may be, as a multiple of the peak of live bytes.
const TARGET: f64 = 1.05;

/// Each run's name, `TALLOW_CONF` and option. The first also measures the live bytes.
const RUNS: [(&str, &str, Option<&str>); 5] = [
    ("tallow", "", None),
    ("tallow, serving CubeCL's pages", "", Some("--pages")),
    (
        "tallow, with Burn's checkpointing",
        "",
        Some("--checkpoint"),
    ),
    ("Burn alone", "enabled:false", None),
    (
        "Burn alone, flush() each step",
        "enabled:false",
        Some("--flush"),
    ),
];

/// Compare the memory that Burn's transformer takes with and without tallow, on a simulated card
#[derive(clap::Args)]
pub struct Args {}

pub fn run(_: &Args, project: &Project) -> anyhow::Result<()> {
    let build = project.simulated_cargo()?;
    let build = build.args(["build", "--example=transformer"]);
    let program = executable(build.args(BURN.with_cuda()), "transformer")?;

    // Each run spends minutes compiling kernels, and no figure here is a time.
    let (tallow, program) = (project.program()?, program.as_path());
    let runs = thread::scope(|scope| {
        let start =
            |(_, settings, option)| scope.spawn(move || train(tallow, program, settings, option));
        RUNS.map(start)
            .map(|run| run.join().expect("no run panics"))
    });
    let runs = runs.into_iter().collect::<anyhow::Result<Vec<_>>>()?;
    let peaks: Vec<_> = runs.iter().map(|(report, _)| report.peak_bytes()).collect();

    let last_word = runs[0].1.split_whitespace().last().unwrap_or_default();
    let live: u64 = last_word
        .parse()
        .context("the example did not print its live bytes")?;
    let ratio = |peak: u64| peak as f64 / live as f64;
    println!("Peak of live bytes: {} MiB\n", live >> 20);
    println!("| Allocator | Driver's peak, MiB | Of live |\n|---|---|---|");
    for ((name, ..), &peak) in RUNS.iter().zip(&peaks) {
        println!("| {name} | {} | {:.3} |", peak >> 20, ratio(peak));
    }
    ensure!(
        ratio(peaks[0]) <= TARGET,
        "tallow's peak is over {TARGET} x live"
    );
    Ok(())
}

fn train(
    tallow: &Path,
    program: &Path,
    settings: &str,
    option: Option<&str>,
) -> anyhow::Result<(Report, String)> {
    let shell = Shell::new()?;
    let sim = cmd!(shell, "{tallow} sim --sizes-only").env("TALLOW_CONF", settings);
    Report::of(sim, [program].into_iter().chain(option.map(Path::new)))
}
