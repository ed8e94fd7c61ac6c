//! `tallow sim`.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Write};
use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, anyhow, ensure};
use tallow::parse_size;
use tallow_sim::{Model, Settings, Simulation, Work};

use super::Status;
use crate::output::Output;
use crate::sim::burn;
use crate::sim::owners::Recordings;
use crate::sim::toolkit::{self, Toolkit};
use crate::sim::verdict::{Allowance, Verdict};
use crate::supervise;

const EXAMPLES: &str = "\
Kernels are not run, so whatever a program computes on a simulated card is meaningless.

Examples:
  tallow sim --gpu rtx4090 -- cargo run --features cuda
  tallow sim --gpu 80GiB --gpu 80GiB --report report.json -- cargo test --features cuda";

/// Run a program on simulated cards, with no GPU or CUDA toolkit, and say whether it fits
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// A card, as a model such as rtx4090, a100-40gb, h100 or t4, or as a size; repeat it for
    /// several cards
    #[arg(long = "gpu", value_name = "CARD", default_value = "80GiB", value_parser = card)]
    cards: Vec<(u64, Option<Model>)>,

    /// How long each kernel takes, as in 50us, so that a server's requests pile up
    /// [default: no time]
    #[arg(long, value_name = "TIME", value_parser = pace)]
    pace: Option<Duration>,

    /// Fail unless this much of each card is left for what the simulation cannot see
    /// [default: warn below 1GiB]
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    allowance: Option<u64>,

    /// Write the verdict, the driver's calls and any broken rules to this file, as JSON
    #[arg(long, value_name = "FILE")]
    report: Option<PathBuf>,

    /// Forget what is copied to a card, so that real weights take no host memory
    #[arg(long)]
    sizes_only: bool,

    /// Record no trace, and so name no owners; a long run is quicker and needs no disk
    #[arg(long)]
    no_owners: bool,

    /// When queued work finishes
    #[arg(long, value_enum, default_value = "late")]
    work: WorkOrder,

    /// Picks the order in which late work finishes
    #[arg(long, default_value_t = 0)]
    seed: u64,

    /// Where cargo builds [default: tallow-sim, inside the usual target directory]
    #[arg(long, value_name = "DIRECTORY")]
    target_dir: Option<PathBuf>,

    /// The program and its arguments
    #[arg(last = true, required = true)]
    command: Vec<OsString>,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum WorkOrder {
    /// As soon as it is queued
    Immediate,
    /// Some time later, in an order that the seed picks
    Late,
    /// Only when the host waits for it
    UntilWaited,
}

impl Args {
    fn settings(&self) -> anyhow::Result<Settings> {
        let settings = Settings::new()
            .cards(self.cards.iter().map(|&(bytes, _)| bytes))
            .models(self.cards.iter().map(|&(_, model)| model))
            .shared(true)
            .harmless(true)
            .pace(self.pace.unwrap_or_default())
            .contents(!self.sizes_only)
            .seed(self.seed)
            .work(match self.work {
                WorkOrder::Immediate => Work::Immediate,
                WorkOrder::Late => Work::Late,
                WorkOrder::UntilWaited => Work::UntilWaited,
            });
        Ok((toolkit::chosen_capability()?.into_iter()).fold(settings, Settings::capability))
    }
}

fn pace(text: &str) -> anyhow::Result<Duration> {
    let pace = humantime::parse_duration(text)?;
    ensure!(pace.as_secs() < 60, "a kernel may take less than a minute");
    Ok(pace)
}

fn card(text: &str) -> anyhow::Result<(u64, Option<Model>)> {
    if let Some(model) = Model::find(text) {
        return Ok((model.bytes, Some(model)));
    }
    let models = Model::ALL.map(|model| model.key).join(", ");
    let bytes = parse_size(text).map_err(|error| anyhow!("{error}. The models are {models}"))?;
    ensure!(
        bytes >= 2 << 20,
        "a card has at least 2MiB; give a unit, as in 24GiB"
    );
    Ok((bytes, None))
}

pub fn run(args: Args, output: &Output) -> anyhow::Result<Status> {
    // A bad path is better found now than after the run.
    let report_file = args
        .report
        .as_ref()
        .map(|path| File::create(path).with_context(|| format!("cannot write {}", path.display())));
    let report_file = report_file.transpose()?;

    let settings = args.settings()?;
    let simulation = Simulation::new(&settings)?;
    let cache = tallow_sim::cache_directory()?;
    let toolkit = Toolkit::install(&cache, simulation.libraries())?;
    let target = toolkit::target_directory(args.target_dir.as_deref())?;
    let links = tempfile::tempdir().context("cannot make a temporary folder")?;
    let recordings = (!args.no_owners).then(Recordings::new).transpose()?;

    let mut command = Command::new(&args.command[0]);
    command.args(&args.command[1..]);
    command.envs(toolkit.environment(&target, settings.capability_of(0))?);
    // It speaks of this machine's real cards.
    command.env_remove("CUDA_VISIBLE_DEVICES");
    command.envs(burn::environment(links.path())?);
    command.envs(recordings.iter().map(Recordings::variable));
    simulation.apply(&mut command);
    if output.is_json() {
        command.stdout(io::stderr());
    }
    output.note("tallow sim: kernels are not run, so computed values and times mean nothing.");
    let ending = supervise::run(&mut command)
        .with_context(|| format!("cannot run `{}`", command.get_program().display()))?;

    let allowance = args.allowance.map_or(Allowance::USUAL, Allowance::Required);
    let mut verdict = Verdict::new(
        settings.card_sizes(),
        allowance,
        args.pace,
        ending,
        simulation.report()?,
    );
    if let Some(recordings) = &recordings {
        verdict.name_owners(recordings);
    }
    let object = verdict.to_json()?;
    if let Some(mut file) = report_file {
        writeln!(file, "{object:#}").context("cannot write the report")?;
    }
    // Standard output is the program's own, unless JSON was asked for.
    if output.is_json() {
        output.result(&object, "")?;
    } else {
        output.note(&verdict);
    }
    Ok(if verdict.passed() {
        Status::Done
    } else {
        Status::Failed
    })
}
