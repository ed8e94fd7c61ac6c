//! A plan as people read it.

use std::fmt;

use super::{Plan, StagePlan, StepPlan};
use crate::Bytes;
use crate::report::printable;

/// One row for each run of stages that are planned alike, then each tier's peak.
impl fmt::Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { budgets, peak, .. } = self;
        let alike =
            |a: &StagePlan, b: &StagePlan| (&a.steps, a.kept, a.tier) == (&b.steps, b.kept, b.tier);
        let stages = self.stages.chunk_by(alike).flat_map(rows);
        write_table(
            f,
            ["Stage", "Batch", "Keeps", "On", "Device peak"],
            [2, 4],
            stages,
        )?;

        let tiers = [
            ("device", peak.device, budgets.device),
            ("host", peak.host, budgets.host),
            ("disk", peak.disk, budgets.disk),
        ];
        let tiers = tiers.map(|(tier, peak, budget)| {
            [
                tier.to_owned(),
                Bytes(peak).to_string(),
                Bytes(budget).to_string(),
            ]
        });
        write_table(f, ["Tier", "Peak", "Budget"], [1, 2], tiers)?;

        write!(f, "Fits, with a prefetch depth of {}.", self.prefetch)?;
        if budgets.devices.get() > 1 {
            let devices = budgets.devices;
            write!(
                f,
                " Stage and device figures are for each of {devices} devices."
            )?;
        }
        if budgets.unified {
            write!(
                f,
                " Memory is unified: the host budget covers the devices too."
            )?;
        }
        Ok(())
    }
}

/// Each step after the first has a row of its own.
fn rows(run: &[StagePlan]) -> Vec<[String; 5]> {
    let first = &run[0];
    let names = match run {
        [_, .., last] => format!("{} to {}", printable(&first.name), printable(&last.name)),
        _ => printable(&first.name).into(),
    };
    let batch = |step: &StepPlan| match first.steps.len() {
        1 => format!("{} of {}", step.batch, step.items),
        _ => format!(
            "{}: {} of {}",
            printable(&step.name),
            step.batch,
            step.items
        ),
    };
    let mut batches = first.steps.iter().map(batch);
    let (kept, tier) = match first.kept {
        0 => Default::default(),
        bytes => (Bytes(bytes).to_string(), first.tier.to_string()),
    };
    let peak = run.iter().map(|stage| stage.device_peak).max();
    let peak = Bytes(peak.unwrap_or(0)).to_string();
    let mut rows = vec![[names, batches.next().unwrap_or_default(), kept, tier, peak]];
    rows.extend(batches.map(|batch| ["", &batch, "", "", ""].map(String::from)));
    rows
}

/// The columns that are `figures` are set to the right. A blank line follows.
fn write_table<const N: usize>(
    f: &mut fmt::Formatter<'_>,
    header: [&str; N],
    figures: [usize; 2],
    rows: impl IntoIterator<Item = [String; N]>,
) -> fmt::Result {
    let rows = Vec::from_iter([header.map(String::from)].into_iter().chain(rows));
    let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max();
    let widths: [_; N] = std::array::from_fn(|column| width(column).unwrap_or(0));
    for row in &rows {
        let cell = |column: usize| match figures.contains(&column) {
            true => format!("{:>1$}", row[column], widths[column]),
            false => format!("{:<1$}", row[column], widths[column]),
        };
        writeln!(
            f,
            "{}",
            Vec::from_iter((0..N).map(cell)).join("  ").trim_end()
        )?;
    }
    writeln!(f)
}
