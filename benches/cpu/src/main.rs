//! Compares tallow's host allocator with glibc's, mimalloc and jemalloc on real models. Linux only.

mod allocators;
mod balloon;
mod gpt2;
mod sample;
mod table;
mod workloads;

use std::env;
use std::num::NonZeroUsize;
use std::process::{Command, ExitCode, Stdio};

use anyhow::{Result, ensure};
use clap::{Parser, ValueEnum};

use sample::Sample;
use table::Row;
use workloads::Workload;

/// Runs each workload under each allocator, in a new process each time, and prints the medians.
/// Exits with 1 if tallow misses a target.
#[derive(Parser)]
struct Args {
    /// Which to run [default: all]
    workloads: Vec<Workload>,
    /// Runs of each workload under each allocator
    #[arg(long, default_value = "3")]
    rounds: NonZeroUsize,
    /// Threads for candle. Idle ones spin, which blurs CPU time on a busy machine
    #[arg(long, default_value = "1")]
    threads: NonZeroUsize,
    /// Keep free memory in use, in a virtual machine whose hypervisor takes it back
    #[arg(long)]
    keep_memory_warm: bool,
    /// Measures this one, in this process
    #[arg(long, hide = true)]
    sample: Option<Workload>,
}

fn main() -> Result<ExitCode> {
    let args = Args::parse();
    if let Some(workload) = args.sample {
        println!("{}", serde_json::to_string(&sample::take(workload)?)?);
        return Ok(ExitCode::SUCCESS);
    }
    let workloads = match &args.workloads[..] {
        [] => Workload::value_variants(),
        chosen => chosen,
    };
    if args.keep_memory_warm {
        balloon::hold_off();
    }
    println!("{}", table::HEADER);
    let mut targets = Vec::new();
    for &workload in workloads {
        let rows = compare(workload, &args)?;
        table::print(workload, &rows);
        targets.extend(table::judge(workload, &rows));
    }
    println!();
    for (target, is_met) in &targets {
        println!("{:<6} {target}", if *is_met { "met" } else { "MISSED" });
    }
    let missed_any = targets.iter().any(|(_, is_met)| !is_met);
    Ok(ExitCode::from(u8::from(missed_any)))
}

fn compare(workload: Workload, args: &Args) -> Result<Vec<Row>> {
    let mut rows = allocators::ALL.map(|(allocator, _)| Row {
        allocator,
        samples: Vec::new(),
    });
    // Each round starts with another allocator, so that a drift in the machine favours none.
    for round in 0..args.rounds.get() {
        for turn in 0..rows.len() {
            let row = &mut rows[(round + turn) % allocators::ALL.len()];
            row.samples
                .push(run(workload, row.allocator, args.threads)?);
        }
    }
    Ok(rows.into())
}

fn run(workload: Workload, allocator: &str, threads: NonZeroUsize) -> Result<Sample> {
    let name = workload.name();
    let output = Command::new(env::current_exe()?)
        .args(["--sample", name])
        .env(allocators::VARIABLE.to_str()?, allocator)
        .env("RAYON_NUM_THREADS", threads.to_string())
        .stderr(Stdio::inherit())
        .output()?;
    ensure!(output.status.success(), "{name} failed under {allocator}");
    let sample: Sample = serde_json::from_slice(&output.stdout)?;
    let is_as_chosen = (sample.pooled > 0) == (allocator == "tallow");
    ensure!(is_as_chosen, "{name} did not run under {allocator}");
    Ok(sample)
}
