//! `tallow top`.

use std::io::{self, IsTerminal};
use std::time::Duration;

use anyhow::ensure;

use super::Status;
use crate::output::Output;
use crate::process::Sample;
use crate::top;

const EXAMPLES: &str = "\
With --json, or when the output is no terminal, it prints one sample and ends.

Examples:
  tallow top
  tallow top --json";

/// Watch this user's processes that run on tallow, by card
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// Show only these processes
    #[arg(value_name = "PID")]
    pids: Vec<u32>,

    /// The time between samples
    #[arg(long, value_name = "TIME", default_value = "1s", value_parser = interval)]
    every: Duration,
}

fn interval(text: &str) -> anyhow::Result<Duration> {
    let interval = humantime::parse_duration(text)?;
    ensure!(
        (Duration::from_millis(100)..=Duration::from_secs(3600)).contains(&interval),
        "give a time from 100ms to 1h"
    );
    Ok(interval)
}

pub fn run(args: Args, output: &Output) -> anyhow::Result<Status> {
    if output.is_json() || !io::stdout().is_terminal() {
        let sample = Sample::take(&args.pids)?;
        output.result(&sample, top::as_text(&sample))?;
    } else {
        top::show(args.pids, args.every)?;
    }
    Ok(Status::Done)
}
