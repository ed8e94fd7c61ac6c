//! `tallow trim`.

use std::fmt;

use serde::{Deserialize, Serialize};
use serde_json::json;
use tallow::__private::Request;
use tallow::{Bytes, parse_size};

use super::Status;
use crate::output::Output;
use crate::process::Pid;

const EXAMPLES: &str = "\
Examples:
  tallow trim 4711
  tallow trim 4711 --keep 10GiB --device 1";

/// Have a running process give its idle pages back to the driver
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    #[command(flatten)]
    pid: Pid,

    /// Stop once it reserves no more than this
    #[arg(long, value_name = "SIZE", default_value = "0", value_parser = parse_size)]
    keep: u64,

    /// The card, as the process numbers them [default: all that it uses]
    #[arg(long, value_name = "ORDINAL")]
    device: Option<usize>,
}

/// A card after a trim or a new limit.
#[derive(Deserialize, Serialize)]
struct Trimmed {
    ordinal: usize,
    released: u64,
    reserved: u64,
    direct: u64,
    limit: Option<u64>,
}

pub fn run(Args { pid, keep, device }: Args, output: &Output) -> anyhow::Result<Status> {
    send(&pid, &Request::Trim { device, keep }, output)
}

/// For any request that trims.
pub fn send(pid: &Pid, request: &Request, output: &Output) -> anyhow::Result<Status> {
    let target = pid.find()?;
    let cards: Vec<Trimmed> = target.ask(request)?;
    let text: String = cards.iter().map(|card| format!("{card}\n")).collect();
    output.result(&json!({ "pid": target.pid(), "devices": cards }), text)?;
    for card in cards {
        let held = card.reserved.saturating_add(card.direct);
        if card.limit.is_some_and(|limit| held > limit) {
            output.warning(format_args!(
                "{} is still in use on GPU {}, so requests that need more pages will fail",
                Bytes(held),
                card.ordinal
            ));
        }
    }
    Ok(Status::Done)
}

impl fmt::Display for Trimmed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (released, reserved) = (Bytes(self.released), Bytes(self.reserved));
        write!(
            f,
            "GPU {}: released {released}; {reserved} is reserved",
            self.ordinal
        )?;
        match self.limit {
            Some(limit) => write!(f, ", and the limit is {}.", Bytes(limit)),
            None => write!(f, ", with no limit."),
        }
    }
}
