//! Prints one workload's figures, and judges them.

use tallow::Bytes;

use crate::sample::Sample;
use crate::workloads::Workload;

const MINILM_SPEED_UP: f64 = 1.5;
const MAX_MEMORY_RATIO: f64 = 1.10;

pub const HEADER: &str = "\
| Workload | Allocator | CPU seconds (range) | Speed | Page faults | Peak resident | Memory |
|---|---|---|---|---|---|---|";

/// One allocator's samples.
pub struct Row {
    pub allocator: &'static str,
    pub samples: Vec<Sample>,
}

impl Row {
    fn sorted(&self, figure: fn(&Sample) -> f64) -> Vec<f64> {
        let mut figures: Vec<_> = self.samples.iter().map(figure).collect();
        figures.sort_by(f64::total_cmp);
        figures
    }

    fn median(&self, figure: fn(&Sample) -> f64) -> f64 {
        let figures = self.sorted(figure);
        f64::midpoint(figures[(figures.len() - 1) / 2], figures[figures.len() / 2])
    }

    fn seconds(&self) -> f64 {
        self.median(|sample| sample.seconds)
    }

    fn memory(&self) -> f64 {
        self.median(|sample| sample.peak_resident as f64)
    }
}

/// Ratios are to the first row.
pub fn print(workload: Workload, rows: &[Row]) {
    for row in rows {
        let times = row.sorted(|sample| sample.seconds);
        println!(
            "| {} | {} | {:.2} ({:.2} to {:.2}) | {:.2}x | {:.0} | {} | {:.2}x |",
            workload.name(),
            row.allocator,
            row.seconds(),
            times[0],
            times[times.len() - 1],
            rows[0].seconds() / row.seconds(),
            row.median(|sample| sample.faults as f64),
            Bytes(row.memory() as u64),
            row.memory() / rows[0].memory(),
        );
    }
}

/// Each target, and whether it was met. glibc's row is the first and tallow's the last.
pub fn judge(workload: Workload, rows: &[Row]) -> Vec<(String, bool)> {
    let (tallow, rivals) = rows.split_last().expect("a row for each allocator");
    let glibc = &rivals[0];
    let mut samples = rows.iter().flat_map(|row| &row.samples);
    let same_bits = samples.all(|sample| sample.digest == glibc.samples[0].digest);
    let fastest = rivals.iter().map(Row::seconds).fold(f64::MAX, f64::min);
    let mut targets = vec![
        ("the same bits under every allocator".to_owned(), same_bits),
        (
            "no slower than the fastest rival".to_owned(),
            tallow.seconds() <= fastest,
        ),
        (
            format!("at most {MAX_MEMORY_RATIO:.2}x glibc's memory"),
            tallow.memory() <= MAX_MEMORY_RATIO * glibc.memory(),
        ),
    ];
    if workload == Workload::Minilm {
        targets.push((
            format!("at least {MINILM_SPEED_UP}x glibc's speed"),
            glibc.seconds() >= MINILM_SPEED_UP * tallow.seconds(),
        ));
    }
    for (target, _) in &mut targets {
        *target = format!("{}: {target}", workload.name());
    }
    targets
}
