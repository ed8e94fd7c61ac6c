//! `tallow stacks`.

use anyhow::{Result, anyhow};
use serde::Deserialize;
use serde_json::json;
use tallow::__private::{Request, parse_backtraces};
use tallow::Backtraces;

use super::Status;
use crate::output::Output;
use crate::process::{Pid, Target, stacks_text};

const EXAMPLES: &str = "\
Examples:
  tallow stacks 4711 on
  tallow stacks 4711 off";

/// Switch a running process's call stacks on or off
///
/// The blocks that it allocates from then on are owned by the program's own functions. They keep
/// their stacks until they are freed.
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    #[command(flatten)]
    pid: Pid,

    /// `on` samples as many as cost next to nothing, a size such as 1MiB samples once in so many
    /// bytes, `all` is exact and slow, and `off` ends it
    #[arg(value_parser = parse)]
    which: Backtraces,
}

pub fn run(args: Args, output: &Output) -> Result<Status> {
    let target = args.pid.find()?;
    let (before, now) = (set(&target, args.which)?, args.which.to_string());
    let (pid, were, are) = (target.pid(), stacks_text(&before), stacks_text(&now));
    output.result(
        &json!({ "pid": pid, "backtraces": now, "backtraces_before": before }),
        format_args!("Call stacks in process {pid} were {were}, and are now {are}."),
    )?;
    Ok(Status::Done)
}

/// Returns the setting that it had before.
pub fn set(target: &Target, which: Backtraces) -> Result<String> {
    #[derive(Deserialize)]
    struct Answer {
        before: String,
    }
    Ok(target.ask::<Answer>(&Request::Backtraces(which))?.before)
}

pub fn parse(text: &str) -> Result<Backtraces> {
    match text {
        "on" => Ok(Backtraces::Sampled),
        "all" => Ok(Backtraces::All),
        "off" => Ok(Backtraces::Off),
        _ => parse_backtraces(text).map_err(|_| anyhow!("give on, all, off, or a size above 0")),
    }
}
