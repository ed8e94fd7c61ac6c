//! Trains a transformer on batches of varying shape, with autodiff, fusion and autotune.
//!
//! ```sh
//! tallow sim -- cargo run -p tallow-burn --features cuda --example transformer
//! ```
//!
//! With `TALLOW_CONF=enabled:false` it runs on Burn's own pools. The simulated driver runs no
//! kernel, so its losses mean nothing.

mod model;

use clap::Parser;
use tallow_burn::{CubeMode, Device};

use model::Sizes;

const LARGE: Sizes = Sizes {
    layers: 4,
    width: 512,
    vocabulary: 8192,
    sequences: 32,
    length: 512,
};

/// Train a transformer on tallow
#[derive(Parser)]
struct Args {
    /// How many batches to train on
    #[arg(long, default_value_t = 20)]
    steps: usize,

    /// Train a model that needs megabytes, not gigabytes
    #[arg(long)]
    small: bool,

    /// Keep CubeCL's streams and pools, and have tallow serve their pages
    #[arg(long)]
    pages: bool,

    /// Flush Burn's queues after each step
    #[arg(long)]
    flush: bool,

    /// Use Burn's own gradient checkpointing
    #[arg(long)]
    checkpoint: bool,
}

fn main() -> anyhow::Result<()> {
    env_logger::init();
    let args = Args::parse();
    let sizes = if args.small { Sizes::SMALL } else { LARGE };

    let device = match args.pages {
        false => Device::new_cuda(0)?,
        true => Device::new_cuda_in_mode(0, CubeMode::Pages)?,
    };
    let mut autodiff = device.clone().into_inner().autodiff();
    if args.checkpoint {
        autodiff = autodiff.gradient_checkpointing();
    }

    for (step, (batch, loss)) in model::train(sizes, &autodiff).take(args.steps).enumerate() {
        println!("step {step:2}  batch {batch:3?}  loss {loss}");
        if args.flush {
            device.flush()?;
        }
    }

    let stats = device.stats();
    println!("{stats}");
    println!("peak of live bytes: {}", stats.requested.peak);
    Ok(())
}
