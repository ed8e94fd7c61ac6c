//! The `tallow` program.

use clap::Parser;

/// Inspect, simulate and plan GPU memory use.
#[derive(Parser)]
#[command(name = "tallow", version)]
struct Cli {}

fn main() {
    env_logger::init();
    Cli::parse();
}
