//! The benchmark for a real card: each model under stock candle, tuned stock candle and tallow.
//!
//! ```text
//! cargo bench -p tallow-candle --features cuda --bench card
//! ```
//!
//! Every measurement is a process of its own, and the allocators take turns within each round.

mod layers;
mod measure;
mod table;
#[path = "../../examples/models/workloads/mod.rs"]
mod workloads;

use std::env;
use std::process::{Command, Stdio};

use anyhow::ensure;
use clap::{Parser, ValueEnum};

use measure::{Allocator, Measurement};
use workloads::Model;

/// Compare stock candle, tuned stock candle and tallow on this machine's first card
#[derive(Parser)]
struct Args {
    /// What to run [default: everything]
    models: Vec<Model>,

    /// How many times to run each model under each allocator
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u32).range(1..))]
    rounds: u32,

    /// Timed steps in a run [default: a few seconds' worth on an H100]
    #[arg(long, value_parser = clap::value_parser!(u32).range(1..))]
    steps: Option<u32>,

    /// Run only the comparison of layers that stream, which otherwise follows everything
    #[arg(long, conflicts_with = "models")]
    layers: bool,

    /// Make one run in this process, and print it as JSON
    #[arg(long, value_name = "ALLOCATOR", requires = "models")]
    only: Option<Allocator>,

    /// Passed by `cargo bench`
    #[arg(long, hide = true)]
    bench: bool,
}

impl Args {
    fn steps(&self, model: Model) -> u32 {
        self.steps.unwrap_or(match model {
            Model::Llama => 256,
            Model::Bert => 128,
            Model::Training => 64,
            Model::Small => 512,
            Model::Minilm => 2048,
            Model::Threads => 128,
        })
    }
}

fn main() -> anyhow::Result<()> {
    env_logger::init();
    let args = Args::parse();
    let models = match args.models.as_slice() {
        [] => Model::value_variants(),
        chosen => chosen,
    };
    if let Some(allocator) = args.only {
        let measurement = measure::run(models[0], allocator, args.steps(models[0]))?;
        println!("{}", serde_json::to_string(&measurement)?);
        return Ok(());
    }

    if args.layers {
        return layers::run(args.steps);
    }

    table::print_heading(&measure::card_name()?);
    for &model in models {
        // The driver compiles each kernel once and caches it on disk, at the first run's expense.
        run_apart(model, Allocator::Stock, 1)?;
        let mut runs = Vec::new();
        for _ in 0..args.rounds {
            for &allocator in Allocator::value_variants() {
                runs.push(run_apart(model, allocator, args.steps(model))?);
            }
        }
        table::print_rows(model, &runs);
        ensure!(
            runs.iter().all(|run| run.digest == runs[0].digest),
            "{model:?} did not give the same outputs in every run"
        );
    }
    println!("\nEach model gave the same outputs, bit for bit, in all its runs.");
    if args.models.is_empty() {
        layers::run(args.steps)?;
    }
    Ok(())
}

fn run_apart(model: Model, allocator: Allocator, steps: u32) -> anyhow::Result<Measurement> {
    let arguments = format!("{model:?} --only={allocator:?} --steps={steps}").to_lowercase();
    let mut command = Command::new(env::current_exe()?);
    command.args(arguments.split(' ')).stderr(Stdio::inherit());
    let output = command.output()?;
    ensure!(output.status.success(), "the run `{arguments}` failed");
    Ok(serde_json::from_slice(&output.stdout)?)
}
