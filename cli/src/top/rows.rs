//! The table of processes, by card.

use std::collections::BTreeMap;
use std::fmt::Write;

use tallow::__private::printable;
use tallow::Bytes;

use crate::output::table;
use crate::process::{Device, Process, Sample};

pub const HEADER: [&str; 10] = [
    "PID",
    "Program",
    "GPU",
    "Live",
    "Reserved",
    "Cached",
    "Peak live",
    "Peak res.",
    "Hits",
    "Failed",
];
pub const NOBODY: &str = "No process of this user's runs on tallow, or none has used a GPU yet.";

/// One process's use of one card.
#[derive(Clone, Copy)]
pub struct Row<'a> {
    pub process: &'a Process,
    pub device: &'a Device,
}

/// Tells a row from all others, from sample to sample.
pub type Key = (String, usize);

impl Row<'_> {
    pub fn key(&self) -> Key {
        (self.process.instance.clone(), self.device.ordinal)
    }

    pub fn cells(&self) -> [String; HEADER.len()] {
        let (process, device) = (self.process, self.device);
        let size = |bytes| Bytes(bytes).to_string();
        [
            process.pid.to_string(),
            printable(&process.name).into(),
            device.ordinal.to_string(),
            size(device.allocated),
            size(device.reserved),
            size(device.cached),
            size(device.peak_allocated),
            size(device.peak_reserved),
            device.hit_rate(),
            device.failures.to_string(),
        ]
    }
}

/// Each card's heading, and its rows.
pub fn by_card(sample: &Sample) -> Vec<(String, Vec<Row<'_>>)> {
    let mut cards = BTreeMap::<_, Vec<_>>::new();
    for process in &sample.processes {
        for device in &process.devices {
            cards
                .entry(&device.card)
                .or_default()
                .push(Row { process, device });
        }
    }
    let headed = cards.into_values().map(|rows| (heading(&rows), rows));
    headed.collect()
}

fn heading(rows: &[Row<'_>]) -> String {
    let held = (rows.iter().map(|row| row.device.held())).fold(0, u64::saturating_add);
    let Device { name, total, .. } = rows[0].device;
    format!(
        "{}: these hold {} of {}",
        printable(name),
        Bytes(held),
        Bytes(*total)
    )
}

/// A line for each process that gave no answer.
pub fn absences(sample: &Sample) -> impl Iterator<Item = String> {
    (sample.unreachable.iter()).map(|one| format!("Process {}: {}", one.pid, one.reason))
}

pub fn as_text(sample: &Sample) -> String {
    let mut text = String::new();
    for (heading, rows) in by_card(sample) {
        let mut table = table(HEADER, &[0, 2, 3, 4, 5, 6, 7, 8, 9]);
        table.add_rows(rows.iter().map(Row::cells));
        let _ = writeln!(text, "{heading}\n{}\n", table.trim_fmt());
    }
    text.extend(absences(sample).map(|line| line + "\n"));
    if text.is_empty() { NOBODY.into() } else { text }
}
