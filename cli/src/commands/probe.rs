//! `tallow probe`.

use serde_json::json;
use tallow::Bytes;

use super::Status;
use crate::cards;
use crate::driver;
use crate::output::Output;

const EXAMPLES: &str = "\
For a moment this takes all of the card's free memory, which other programs may miss.

Examples:
  tallow probe
  TALLOW_CONF=limit:50% tallow probe --device 1 --json";

/// Find the largest block that a card can give now, by allocating it
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// The card's ordinal
    #[arg(long, value_name = "N", default_value_t = 0)]
    device: usize,
}

pub fn run(Args { device }: Args, output: &Output) -> anyhow::Result<Status> {
    driver::ignore_settings(&driver::REPORT_SETTINGS);
    let largest = match tallow::device(device).and_then(|device| device.largest_block()) {
        Ok(bytes) => bytes,
        Err(error) => return cards::fail(error, output),
    };
    let short = Bytes(largest);
    output.result(
        &json!({ "device": device, "largest_block": largest }),
        format_args!("GPU {device} can give one block of {short} ({largest} bytes)."),
    )?;
    Ok(Status::Done)
}
