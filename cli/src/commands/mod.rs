//! The commands. Each is a module with an `Args` type, whose help ends in an example, and a `run`
//! function. An `Err` from `run` means bad input, or a process that does not answer; every other
//! outcome is a [`Status`].

mod completions;
mod doctor;
mod export;
mod growth;
mod info;
mod limit;
mod oom;
mod plan;
mod probe;
mod record;
mod replay;
mod report;
mod run;
mod sim;
mod sim_tool;
mod snapshot;
mod stacks;
mod top;
mod trim;

use crate::output::{Output, Status};
use crate::replay::worker;

/// What the program was asked to do.
#[derive(clap::Subcommand)]
pub enum Command {
    Sim(sim::Args),
    SimTool(sim_tool::Args),
    Run(run::Args),
    Top(top::Args),
    Snapshot(snapshot::Args),
    Growth(growth::Args),
    Oom(oom::Args),
    Stacks(stacks::Args),
    Record(record::Args),
    Trim(trim::Args),
    Limit(limit::Args),
    Info(info::Args),
    Probe(probe::Args),
    Plan(plan::Args),
    Replay(replay::Args),
    #[command(hide = true)]
    ReplayWorker(worker::Args),
    Report(report::Args),
    Export(export::Args),
    Doctor(doctor::Args),
    Completions(completions::Args),
}

impl Command {
    pub fn run(self, output: &Output) -> anyhow::Result<Status> {
        match self {
            Self::Sim(args) => sim::run(args, output),
            Self::SimTool(args) => sim_tool::run(args, output),
            Self::Run(args) => run::run(args, output),
            Self::Top(args) => top::run(args, output),
            Self::Snapshot(args) => snapshot::run(args, output),
            Self::Growth(args) => growth::run(args, output),
            Self::Oom(args) => oom::run(args, output),
            Self::Stacks(args) => stacks::run(args, output),
            Self::Record(args) => record::run(args, output),
            Self::Trim(args) => trim::run(args, output),
            Self::Limit(args) => limit::run(args, output),
            Self::Info(args) => info::run(args, output),
            Self::Probe(args) => probe::run(args, output),
            Self::Plan(args) => plan::run(args, output),
            Self::Replay(args) => replay::run(args, output),
            Self::ReplayWorker(args) => worker::run(args, output),
            Self::Report(args) => report::run(args, output),
            Self::Export(args) => export::run(args, output),
            Self::Doctor(args) => doctor::run(args, output),
            Self::Completions(args) => completions::run(args, output),
        }
    }
}
