//! Runs a model on tallow, and prints what became of the card's memory.
//!
//! ```text
//! cargo run --release -p tallow-candle --features cuda --example models -- bert
//! ```
//!
//! On a machine with no card, put `tallow sim --` in front and leave out `--release`.

mod workloads;

use clap::Parser;

use workloads::Model;

/// Run a candle model, with random weights, on tallow
#[derive(Parser)]
struct Args {
    model: Model,

    /// How many tokens to decode, or batches to serve or train on
    #[arg(long, default_value_t = 32)]
    steps: usize,
}

fn main() -> anyhow::Result<()> {
    env_logger::init();
    let args = Args::parse();

    // The one line that differs from a program without tallow.
    let device = tallow_candle::Device::new_cuda(0)?;

    let mut workload = args.model.load(&device)?;
    let (mut tokens, mut values) = (0, 0);
    for _ in 0..args.steps {
        let step = workload.step()?;
        tokens += step.tokens;
        values += step.output.len();
    }
    println!("{tokens} tokens in, {values} values out\n");
    println!("{}", device.stats());
    Ok(())
}
