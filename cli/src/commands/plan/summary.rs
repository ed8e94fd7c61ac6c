//! A plan as people read it.

use std::fmt;

use tallow::Bytes;
use tallow::plan::{Plan, StagePlan, StepPlan};

use crate::output::table;

/// One row for each run of stages that are planned alike, then each tier's peak.
pub struct Summary<'a>(pub &'a Plan);

impl fmt::Display for Summary<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Plan { budgets, peak, .. } = self.0;
        let mut stages = table(["Stage", "Batch", "Keeps", "On", "Device peak"], &[2, 4]);
        let alike =
            |a: &StagePlan, b: &StagePlan| (&a.steps, a.kept, a.tier) == (&b.steps, b.kept, b.tier);
        stages.add_rows(self.0.stages.chunk_by(alike).map(row));
        writeln!(f, "{}\n", stages.trim_fmt())?;

        let mut tiers = table(["Tier", "Peak", "Budget"], &[1, 2]);
        for (tier, peak, budget) in [
            ("device", peak.device, budgets.device),
            ("host", peak.host, budgets.host),
            ("disk", peak.disk, budgets.disk),
        ] {
            let [peak, budget] = [peak, budget].map(|bytes| Bytes(bytes).to_string());
            tiers.add_row([tier, &peak, &budget]);
        }
        writeln!(f, "{}\n", tiers.trim_fmt())?;

        write!(f, "Fits, with a prefetch depth of {}.", self.0.prefetch)?;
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

fn row(run: &[StagePlan]) -> [String; 5] {
    let first = &run[0];
    let names = match run {
        [_, .., last] => format!("{} to {}", printable(&first.name), printable(&last.name)),
        _ => printable(&first.name),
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
    let batches: Vec<_> = first.steps.iter().map(batch).collect();
    let (kept, tier) = match first.kept {
        0 => Default::default(),
        bytes => (Bytes(bytes).to_string(), first.tier.to_string()),
    };
    let peak = run.iter().map(|stage| stage.device_peak).max();
    let peak = Bytes(peak.unwrap_or(0)).to_string();
    [names, batches.join("\n"), kept, tier, peak]
}

/// A name must not be able to move the cursor or start a row.
fn printable(name: &str) -> String {
    name.replace(char::is_control, "\u{fffd}")
}
