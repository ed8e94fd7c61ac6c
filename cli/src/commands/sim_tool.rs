//! `tallow sim-tool`, which the programs of the stand-in toolkit call.

use super::Status;
use crate::output::Output;
use crate::sim::{nvcc, smi};

/// Stand in for a program of the CUDA toolkit
#[derive(clap::Args)]
#[command(hide = true)]
pub struct Args {
    tool: Tool,
    #[arg(last = true)]
    arguments: Vec<String>,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Tool {
    Nvcc,
    NvidiaSmi,
}

pub fn run(args: Args, output: &Output) -> anyhow::Result<Status> {
    let text = match args.tool {
        Tool::Nvcc => nvcc::run(&args.arguments)?,
        Tool::NvidiaSmi => smi::run(&args.arguments)?,
    };
    if !text.is_empty() {
        output.result(&serde_json::json!({ "text": text }), &text)?;
    }
    Ok(Status::Done)
}
