//! The footprint of generated programs, beside PyTorch's expandable segments.

use std::path::Path;

use anyhow::ensure;
use xshell::cmd;

use super::generate::KINDS;
use super::{Contender, measure};
use crate::project::Project;

const HEAD: &str = "| Programs | tallow | Its worst | Past the bound | PyTorch, expandable | Its worst \
                    | Driver ms, second half: median | Worst |\n\
                    |---|--:|--:|--:|--:|--:|--:|--:|\n";

/// A table with a row for `count` programs of each kind.
pub(super) fn table(count: u64, program: &Path, project: &Project) -> anyhow::Result<String> {
    ensure!(count > 0, "there must be at least one program of a kind");
    let (shell, mut table) = (&project.shell, HEAD.to_owned());
    let trace = project.target.join("bench/generated.csv");
    for kind in KINDS {
        eprintln!("replaying {count} {}", kind.name.to_lowercase());
        let [mut own, mut peer] = [kind.name; 2].map(Contender::new);
        for seed in 0..count {
            shell.write_file(&trace, kind.trace(seed))?;
            let replay = cmd!(shell, "{program} replay --json --hold-work {trace}");
            own.figures.push(measure(replay.env_remove("TALLOW_CONF"))?);
            let replay = cmd!(shell, "benches/peers/replay torch-expandable {trace}");
            peer.figures.push(measure(replay)?);
        }
        let runs = || own.figures.iter();
        let past =
            runs().filter(|run| run.reserved * run.live > kind.bound(run.live as u64) as f64);
        let mut times = Vec::from_iter(runs().map(|run| run.driver_ms));
        times.sort_by(f64::total_cmp);
        table += &format!(
            "| {} | {:.3} | {:.3} | {} of {count} | {:.3} | {:.3} | {:.0} | {:.0} |\n",
            kind.name,
            own.mean(|run| run.reserved),
            own.worst_footprint(),
            past.count(),
            peer.mean(|run| run.reserved),
            peer.worst_footprint(),
            times[times.len() / 2],
            times[times.len() - 1],
        );
    }
    Ok(table)
}
