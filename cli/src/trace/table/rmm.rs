//! The log of RMM's logging resource adaptor.

use std::io::BufRead;

use anyhow::{Context, Result, bail, ensure};
use foldhash::HashSet;

use super::columns::Column;
use super::header::Header;
use super::row::Row;
use super::rows::Rows;
use crate::trace::OwnerId;
use crate::trace::builder::{Builder, Request};

const DAY_US: u64 = 24 * 3600 * 1_000_000;

pub fn read(header: &Header, rows: Rows<'_, impl BufRead>, builder: &mut Builder) -> Result<()> {
    let [time, action, pointer, size, stream] =
        ["time", "action", "pointer", "size", "stream"].map(|name| header.column(name));
    let mut clock = Clock::default();
    let mut seen = HashSet::default();
    rows.for_each(builder, |row, builder| {
        let history = builder.history(0)?;
        if let Some(time_us) = row.text(time).ok().and_then(|text| clock.read(text)) {
            history.set_time(time_us);
        }
        let address = handle(row, pointer)?;
        let request = Request {
            key: address,
            bytes: row.number(size)?,
            address,
            stream: stream.index.map_or(Ok(0), |_| handle(row, stream))?,
            owner: OwnerId::default(),
        };
        match &*row.text(action)?.to_ascii_lowercase() {
            "allocate failure" => history.out_of_memory(request.bytes, 0, request.owner),
            // RMM answers a request for no bytes with null, which names no block.
            "allocate" | "free" | "deallocate" if address == 0 => Ok(()),
            "allocate" => {
                ensure!(
                    !history.is_live(address),
                    "{address:#x} is allocated again while it is still live"
                );
                seen.insert(address);
                history.allocate(request)
            }
            "free" | "deallocate" => {
                if seen.insert(address) {
                    history.predate(request)?;
                }
                ensure!(history.is_live(address), "{address:#x} is freed twice");
                history.free(address, Some(request.stream))
            }
            _ => bail!(
                "`action` is {}, which is none of allocate, free, deallocate and allocate failure",
                row.quoted(action)
            ),
        }
    })
}

/// A pointer or a stream: hexadecimal, with or without `0x`.
fn handle(row: &Row<'_>, column: Column) -> Result<u64> {
    let text = row.text(column)?.to_ascii_lowercase();
    // A spreadsheet may take the default stream's 0 for a fraction.
    if text == "(nil)" || text == "0.0" {
        return Ok(0);
    }
    u64::from_str_radix(text.trim_start_matches("0x"), 16)
        .ok()
        .with_context(|| {
            format!(
                "`{}` is {}, which is not hexadecimal",
                column.name,
                row.quoted(column)
            )
        })
}

/// The log has times of day and no dates, so a long step back is a midnight.
#[derive(Default)]
struct Clock {
    days: u64,
    previous_us: u64,
}

impl Clock {
    /// Nothing depends on the time, so one that a spreadsheet has mangled is ignored.
    fn read(&mut self, text: &str) -> Option<u64> {
        let mut parts = text.splitn(3, ':');
        let hours: u8 = parts.next()?.parse().ok()?;
        let minutes: u8 = parts.next()?.parse().ok()?;
        let seconds: f64 = parts.next()?.replace(',', ".").parse().ok()?;
        let seconds = f64::from(hours) * 3600.0 + f64::from(minutes) * 60.0 + seconds;
        let time_us = Some((seconds * 1e6).round() as u64).filter(|&time_us| time_us < DAY_US)?;
        self.days += u64::from(time_us + DAY_US / 2 < self.previous_us);
        self.previous_us = time_us;
        Some(self.days * DAY_US + time_us)
    }
}
