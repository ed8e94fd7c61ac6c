//! `tallow record`.

use std::num::NonZeroUsize;
use std::path::{self, Path, PathBuf};

use anyhow::{Context, Result};
use serde_json::json;
use tallow::__private::Request;
use tallow::{Backtraces, parse_size};

use super::Status;
use crate::output::Output;
use crate::process::{Pid, Process, Recording, Target};

const EXAMPLES: &str = "\
Examples:
  tallow record 4711 start run.csv
  tallow record 4711 stop
  tallow report run.csv --from 10s --to 50s";

/// Record a trace of a running process
///
/// The trace begins with the pages and blocks that the process has already, so its totals are right.
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    #[command(flatten)]
    pid: Pid,

    #[command(subcommand)]
    action: Action,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Begin a recording
    Start {
        /// The file, which the process itself writes
        #[arg(value_name = "FILE.csv")]
        path: PathBuf,

        /// End the recording before the file grows past this
        #[arg(long, value_name = "SIZE", default_value = "1GiB", value_parser = parse_size)]
        max_size: u64,

        /// Keep only so many of the latest events, and write them when an allocation fails or on request
        #[arg(long, value_name = "EVENTS", conflicts_with = "max_size")]
        ring: Option<NonZeroUsize>,
    },
    /// End the recording that `start` began, and complete its file
    Stop,
    /// Write out each ring, and flush each other recording, those of TALLOW_CONF included
    Write,
}

pub fn run(args: Args, output: &Output) -> Result<Status> {
    let target = args.pid.find()?;
    let pid = target.pid();
    let (done, recordings): (_, Vec<Recording>) = match args.action {
        Action::Start {
            path,
            max_size,
            ring,
        } => {
            let request = Request::StartRecording {
                max_bytes: max_size,
                ring,
                path: for_another_process(&path)?,
            };
            let recording = target.ask(&request)?;
            if samples_by_time(&target) {
                output.warning(format_args!(
                    "call stacks are sampled, so few blocks of the trace will have one. \
                     `tallow stacks {pid} 1MiB` keeps the stack of every block of that size or more"
                ));
            }
            ("begun", vec![recording])
        }
        Action::Stop => ("finished", vec![target.ask(&Request::StopRecording)?]),
        Action::Write => ("written", target.ask(&Request::WriteRecordings)?),
    };
    let line = |recording| format!("Process {pid} has {done} {recording}.\n");
    let text: String = recordings.iter().map(line).collect();
    output.result(&json!({ "pid": pid, "recordings": recordings }), text)?;
    Ok(Status::Done)
}

/// A process estimates the other blocks' owners from such samples, but a trace's readers cannot.
fn samples_by_time(target: &Target) -> bool {
    let process = target.ask::<Process>(&Request::Status);
    process.is_ok_and(|process| process.backtraces == Backtraces::Sampled.to_string())
}

/// It has a working directory of its own.
fn for_another_process(path: &Path) -> Result<String> {
    const MAX_BYTES: usize = libc::PATH_MAX as usize;
    let absolute = path::absolute(path)?.into_os_string().into_string().ok();
    (absolute.filter(|text| !text.contains('\n') && text.len() < MAX_BYTES)).with_context(|| {
        format!("the path {path:?} must be one line of UTF-8, of under {MAX_BYTES} bytes")
    })
}
