//! `tallow info`.

use serde::Serialize;
use serde_json::json;
use tallow::{Bytes, Error};

use super::Status;
use crate::cards;
use crate::output::{Output, table};

const EXAMPLES: &str = "\
Examples:
  tallow info
  tallow sim --gpu 24GiB -- tallow info --json";

/// List the cards and their memory
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {}

#[derive(Serialize)]
struct Entry {
    ordinal: usize,
    name: String,
    total: u64,
    free: u64,
    /// What a program with these settings could allocate.
    available: u64,
    integrated: bool,
}

pub fn run(Args {}: Args, output: &Output) -> anyhow::Result<Status> {
    let entries = cards::all().and_then(|cards| cards.iter().enumerate().map(entry).collect());
    let entries: Vec<_> = match entries {
        Ok(entries) => entries,
        Err(error) => return cards::fail(error, output),
    };
    let mut cards = table(["GPU", "Name", "Total", "Free", "Available"], &[2, 3, 4]);
    for entry in &entries {
        let shared = if entry.integrated {
            " (integrated)"
        } else {
            ""
        };
        let names = [entry.ordinal.to_string(), format!("{}{shared}", entry.name)];
        let sizes = [entry.total, entry.free, entry.available].map(|n| Bytes(n).to_string());
        cards.add_row(names.into_iter().chain(sizes));
    }
    let text = match entries.len() {
        0 => "The driver sees no GPU.".to_owned(),
        _ => cards.trim_fmt(),
    };
    output.result(&json!({ "devices": entries }), text)?;
    Ok(Status::Done)
}

fn entry((ordinal, device): (usize, &tallow::Device)) -> Result<Entry, Error> {
    let memory = device.memory_info()?;
    Ok(Entry {
        ordinal,
        name: device.gpu_name()?,
        total: memory.total,
        free: memory.free,
        available: memory.available,
        integrated: device.as_card()?.integrated,
    })
}
