//! `tallow run`.

use std::env;
use std::ffi::OsString;
use std::hash::{BuildHasher, RandomState};
use std::os::unix::process::CommandExt;
use std::process::Command;

use anyhow::Context;
use serde_json::json;
use tallow::__private::RUN_VARIABLE;

use super::Status;
use crate::output::Output;
use crate::preload;

const EXAMPLES: &str = "\
The program takes this process's place, so its output, signals and exit status are its own.
Settings come from TALLOW_CONF.

Examples:
  tallow run -- ./server --port 8080
  tallow sim -- tallow run -- ./server
  tallow run --library";

/// Run a program on tallow without rebuilding it
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// Print the path of the preload library, which PyTorch takes as a pluggable allocator
    #[arg(long, conflicts_with = "program")]
    library: bool,

    /// The program and its arguments
    #[arg(required_unless_present = "library", trailing_var_arg = true)]
    program: Vec<OsString>,
}

pub fn run(args: Args, output: &Output) -> anyhow::Result<Status> {
    let Some((program, arguments)) = args.program.split_first() else {
        let library = preload::library()?;
        output.result(&json!({ "library": library }), library.display())?;
        return Ok(Status::Done);
    };
    // The library would find out only when the program first uses CUDA.
    tallow::__private::check_settings()?;
    let mut command = Command::new(program);
    command.args(arguments).env("LD_PRELOAD", preload::list()?);
    if env::var_os(RUN_VARIABLE).is_none() {
        command.env(RUN_VARIABLE, RandomState::new().hash_one(()).to_string());
    }
    Err(command.exec()).with_context(|| format!("cannot run `{}`", program.display()))
}
