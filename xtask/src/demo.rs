//! `cargo xtask demo`.

use anyhow::Context;
use serde_json::Value;
use xshell::cmd;

use crate::project::{CANDLE, Project, executable, step};

/// The driver's costly calls about memory, by what they do. Each name is a prefix.
const CALLS: [(&str, &[&str]); 3] = [
    ("allocations and frees", &["cuMemAlloc", "cuMemFree"]),
    (
        "events made and destroyed",
        &["cuEventCreate", "cuEventDestroy"],
    ),
    (
        "calls about pages",
        &[
            "cuMemAddress",
            "cuMemCreate",
            "cuMemMap",
            "cuMemSetAccess",
            "cuMemUnmap",
            "cuMemRelease",
        ],
    ),
];

/// Decode with Llama 7B, with tallow off and on, and compare the two
///
/// It runs on the GPU if there is one and a CUDA toolkit, and on the simulated driver if not.
#[derive(clap::Args)]
pub struct Args {
    /// Use the simulated driver even if there is a GPU
    #[arg(long)]
    simulated: bool,
}

pub fn run(args: &Args, project: &Project) -> anyhow::Result<()> {
    let shell = &project.shell;
    let cards = cmd!(shell, "nvidia-smi --list-gpus").ignore_stderr().read();
    if args.simulated || !cards.is_ok_and(|cards| cards.contains("GPU 0")) {
        return on_simulated_card(project);
    }
    if cmd!(shell, "nvcc --version").read().is_err() {
        eprintln!("There is a GPU, but no nvcc on the PATH to build candle's kernels for it.");
        return on_simulated_card(project);
    }
    cmd!(shell, "cargo bench --package=tallow-candle --features=cuda")
        .args(["--bench=card", "--", "llama", "--rounds=1"])
        .run()?;
    Ok(())
}

fn on_simulated_card(project: &Project) -> anyhow::Result<()> {
    let build = project.simulated_cargo()?.arg("build");
    let app = executable(build.args(CANDLE.with_cuda()), "candle-app")?;

    let scratch = project.shell.create_temp_dir()?;
    let report = scratch.path().join("report.json");
    let run = |title, conf| {
        let sim = project
            .sim()?
            .args(["--gpu=24GiB", "--sizes-only", "--report"])
            .arg(&report);
        let sim = sim.arg("--").arg(&app).env("TALLOW_CONF", conf);
        step(title, || Ok(sim.quiet().run()?))?;
        anyhow::Ok(serde_json::from_str(&project.shell.read_file(&report)?)?)
    };
    let reports: [Value; 2] = [
        run("tallow off", "enabled:false")?,
        run("tallow on", "enabled:true")?,
    ];

    let row = |title: &str, [off, on]: [String; 2]| println!("{title:<28}{off:>12}{on:>12}");
    println!("\nLlama 7B decodes 48 tokens on a simulated card, as the driver saw it:\n");
    row("", ["tallow off", "tallow on"].map(String::from));
    for (title, prefixes) in CALLS {
        let counts = reports.each_ref().map(|report| calls(report, prefixes));
        row(title, counts.map(|count| count.to_string()));
    }
    let [off, on] = reports.each_ref().map(peak_in_mib);
    row("peak memory, MiB", [off?, on?]);
    println!("\nNo kernel ran, so this says nothing about speed. docs/performance.md does.");
    Ok(())
}

fn calls(report: &Value, prefixes: &[&str]) -> u64 {
    let calls = report["calls"].as_object().into_iter().flatten();
    calls
        .filter(|(name, _)| prefixes.iter().any(|prefix| name.starts_with(prefix)))
        .filter_map(|(_, count)| count.as_u64())
        .sum()
}

fn peak_in_mib(report: &Value) -> anyhow::Result<String> {
    let peak = report["peak_bytes"][0].as_u64();
    Ok((peak.context("the report has no peak")? >> 20).to_string())
}
