//! Replays traces through tallow, PyTorch and RMM, and writes the tables and charts of the docs.

mod charts;
mod footprint;
mod generate;
mod tables;

use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use serde_json::Value;
use xshell::{Cmd, cmd};

use crate::project::{Project, executable};

/// Each one's name for `benches/peers/replay`, and for readers.
const PEERS: [(&str, &str); 4] = [
    ("torch", "PyTorch"),
    ("torch-expandable", "PyTorch, expandable"),
    ("rmm-pool", "RMM pool"),
    ("rmm-pool-fixed", "RMM fixed pool"),
];
const SLACKS: [&str; 6] = ["0%", "1%", "2%", "5%", "10%", "20%"];
/// The contenders take turns this often, since a busy neighbour can slow any one run twofold.
const ROUNDS: usize = 5;

/// Compare tallow with PyTorch's and RMM's allocators on allocation traces. Needs no GPU
#[derive(clap::Args)]
pub struct Args {
    /// A folder of traces (.csv or .csv.gz) to use in place of the project's own
    traces: Option<PathBuf>,

    /// Compare only footprints, on this many generated programs of each kind
    #[arg(long, value_name = "COUNT", conflicts_with = "traces")]
    generated: Option<u64>,

    /// Write the tables and charts into README.md and docs/, instead of target/bench
    #[arg(long, conflicts_with = "traces")]
    publish: bool,
}

/// What one allocator made of one trace.
#[derive(Clone, Copy)]
struct Figures {
    live: f64,
    /// On a roomy card, as a multiple of `live`.
    reserved: f64,
    /// The smallest card that fits, as a multiple of `live`.
    smallest: f64,
    nanoseconds: f64,
    /// Modelled, in the trace's second half. Only tallow gives it.
    driver_ms: f64,
}

impl Figures {
    fn keep_better_time(&mut self, again: Self) {
        self.nanoseconds = self.nanoseconds.min(again.nanoseconds);
    }
}

/// An allocator's figures for each trace.
struct Contender {
    name: &'static str,
    figures: Vec<Figures>,
}

impl Contender {
    fn new(name: &'static str) -> Self {
        Self {
            name,
            figures: Vec::new(),
        }
    }

    fn worst_footprint(&self) -> f64 {
        let all = self.figures.iter().map(|figures| figures.reserved);
        all.fold(0.0, f64::max)
    }

    /// Geometric.
    fn mean(&self, figure: impl Fn(&Figures) -> f64) -> f64 {
        let logarithms = self.figures.iter().map(|figures| figure(figures).ln());
        (logarithms.sum::<f64>() / self.figures.len() as f64).exp()
    }
}

pub fn run(args: &Args, project: &Project) -> anyhow::Result<()> {
    let shell = &project.shell;
    let folder = match &args.traces {
        Some(folder) => std::path::absolute(folder)?,
        None => "benches/traces".into(),
    };
    let mut traces = shell.read_dir(&folder)?;
    traces.retain(|trace| name(trace).is_some());
    ensure!(
        !traces.is_empty(),
        "{} has no .csv or .csv.gz file",
        folder.display()
    );
    let program = executable(
        cmd!(shell, "cargo build --release --package=tallow-cli"),
        "tallow",
    )?;

    if let Some(count) = args.generated {
        let table = footprint::table(count, &program, project)?;
        println!("{table}");
        if args.publish {
            tables::publish(shell, "docs/performance.md", "generated", &table)?;
        }
        return Ok(());
    }

    let mut tallow = Contender::new("tallow");
    let mut peers = PEERS.map(|(_, name)| Contender::new(name));
    let mut slacks = SLACKS.map(Contender::new);
    // Trace by trace, so that all contenders meet the same noise.
    for trace in &traces {
        eprintln!("replaying {}", trace.display());
        let replay = || cmd!(shell, "{program} replay --json {trace}").env_remove("TALLOW_CONF");
        let replay_peer = |key: &str| cmd!(shell, "benches/peers/replay {key} {trace}");
        let mut own = measure(replay().arg("--min-capacity"))?;
        let mut theirs = Vec::new();
        for (key, _) in PEERS {
            theirs.push(measure(replay_peer(key))?);
        }
        for _ in 1..ROUNDS {
            own.keep_better_time(measure(replay())?);
            for (figures, (key, _)) in theirs.iter_mut().zip(PEERS) {
                figures.keep_better_time(measure(replay_peer(key))?);
            }
        }
        tallow.figures.push(own);
        for (peer, figures) in peers.iter_mut().zip(theirs) {
            peer.figures.push(figures);
        }
        for slack in &mut slacks {
            let setting = format!("slack:{}", slack.name);
            slack
                .figures
                .push(measure(replay().env("TALLOW_CONF", setting))?);
        }
    }

    let everybody: Vec<_> = std::iter::once(&tallow).chain(&peers).collect();
    let names: Vec<_> = traces.iter().filter_map(|trace| name(trace)).collect();
    let (summary, details) = (
        tables::summary(&everybody),
        tables::by_trace(&names, &tallow, &peers),
    );
    println!("{summary}\n{details}");
    let charts = if args.publish {
        "docs/images".into()
    } else {
        project.target.join("bench")
    };
    shell.write_file(charts.join("peers.svg"), charts::peers(&everybody)?)?;
    shell.write_file(charts.join("slack.svg"), charts::slack(&slacks)?)?;
    if args.publish {
        tables::publish(shell, "README.md", "summary", &summary)?;
        tables::publish(shell, "docs/performance.md", "summary", &summary)?;
        tables::publish(shell, "docs/performance.md", "traces", &details)?;
    } else {
        shell.write_file(charts.join("tables.md"), format!("{summary}\n{details}"))?;
    }
    eprintln!("the charts are in {}", charts.display());
    Ok(())
}

fn name(trace: &Path) -> Option<&str> {
    let name = trace.file_name()?.to_str()?;
    name.strip_suffix(".gz")
        .unwrap_or(name)
        .strip_suffix(".csv")
}

fn measure(replay: Cmd) -> anyhow::Result<Figures> {
    let report: Value = serde_json::from_str(&replay.quiet().read()?)?;
    let optional = |key: &str| report[key].as_f64();
    let required = |key| optional(key).with_context(|| format!("a replay gave no {key}"));
    let live = required("peak_live")?;
    Ok(Figures {
        live,
        reserved: required("peak_reserved")? / live,
        smallest: optional("min_capacity").unwrap_or(f64::NAN) / live,
        nanoseconds: optional("ns_per_op").unwrap_or(f64::NAN),
        driver_ms: optional("driver_ms_second_half").unwrap_or(f64::NAN),
    })
}
