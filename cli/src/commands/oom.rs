//! `tallow oom`.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};
use tallow::__private::{Request, printable};
use tallow::Owner;

use super::Status;
use crate::output::Output;
use crate::process::{Pid, named_owners};

const EXAMPLES: &str = "\
Examples:
  tallow oom 4711";

/// Show a running process's last out-of-memory report
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    #[command(flatten)]
    pid: Pid,
}

#[derive(Deserialize, Serialize)]
struct Report {
    seconds_ago: u64,
    text: String,
    #[serde(serialize_with = "named_owners")]
    owners: Vec<Owner>,
    #[serde(flatten)]
    figures: Map<String, Value>,
}

pub fn run(args: Args, output: &Output) -> anyhow::Result<Status> {
    let target = args.pid.find()?;
    let (pid, report) = (
        target.pid(),
        target.ask::<Option<Report>>(&Request::LastOutOfMemory)?,
    );
    let text = match &report {
        None => format!("No allocation has failed in process {pid}."),
        Some(report) => {
            let age = humantime::format_duration(Duration::from_secs(report.seconds_ago));
            let lines = Vec::from_iter(report.text.lines().map(printable));
            format!("In process {pid}, {age} ago:\n{}", lines.join("\n"))
        }
    };
    output.result(&json!({ "pid": pid, "report": report }), text)?;
    Ok(Status::Done)
}
