//! `tallow limit`.

use tallow::__private::Request;
use tallow::{Size, SizeError};

use super::{Status, trim};
use crate::output::Output;
use crate::process::Pid;

const EXAMPLES: &str = "\
Examples:
  tallow limit 4711 20GiB
  tallow limit 4711 50% --device 1
  tallow limit 4711 none";

/// Set or lift the most that a running process may have of a card
///
/// Idle pages above the limit go back at once. Live tensors stay.
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    #[command(flatten)]
    pid: Pid,

    /// A size, a percentage of the card, or `none`
    #[arg(value_parser = limit)]
    limit: Limit,

    /// The card, as the process numbers them [default: all that it uses]
    #[arg(long, value_name = "ORDINAL")]
    device: Option<usize>,
}

#[derive(Clone, Copy)]
struct Limit(Option<Size>);

fn limit(text: &str) -> Result<Limit, SizeError> {
    Ok(Limit((text != "none").then(|| text.parse()).transpose()?))
}

pub fn run(args: Args, output: &Output) -> anyhow::Result<Status> {
    let (device, Limit(limit)) = (args.device, args.limit);
    trim::send(&args.pid, &Request::Limit { device, limit }, output)
}
