//! `tallow sim-nvcc`, which the `nvcc` of the stand-in toolkit calls.

use super::Status;
use crate::{output::Output, sim::nvcc};

/// Stand in for nvcc
#[derive(clap::Args)]
#[command(hide = true)]
pub struct Args {
    #[arg(last = true)]
    arguments: Vec<String>,
}

pub fn run(args: Args, output: &Output) -> anyhow::Result<Status> {
    let text = nvcc::run(&args.arguments)?;
    if !text.is_empty() {
        output.result(&serde_json::json!({ "text": text }), &text)?;
    }
    Ok(Status::Done)
}
