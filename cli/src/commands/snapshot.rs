//! `tallow snapshot`.

use std::path::PathBuf;

use super::Status;
use crate::files;
use crate::output::Output;
use crate::process::Pid;

const EXAMPLES: &str = "\
Examples:
  tallow snapshot 4711
  tallow snapshot 4711 -o before.json";

/// Show a running process's figures, pools and owners
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    #[command(flatten)]
    pid: Pid,

    /// Also save it, for `tallow growth --since`
    #[arg(short, long, value_name = "FILE.json")]
    output: Option<PathBuf>,
}

pub fn run(args: Args, output: &Output) -> anyhow::Result<Status> {
    let snapshot = args.pid.find()?.snapshot()?;
    if let Some(path) = &args.output {
        files::write(path, |file| Ok(serde_json::to_writer(file, &snapshot)?))?;
    }
    output.result(&snapshot, &snapshot)?;
    Ok(Status::Done)
}
