//! `tallow growth`.

use std::fmt;
use std::fs::File;
use std::io::{BufReader, Read};
use std::path::{Path, PathBuf};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use encoding_rs_io::DecodeReaderBytesBuilder;
use serde::Serialize;
use tallow::__private::{OwnerTable, diff_of_owners, parse_backtraces};
use tallow::{Backtraces, Bytes, Owner};

use super::{Status, stacks};
use crate::interrupt::Interrupt;
use crate::output::Output;
use crate::process::{Device, Pid, Process, Target, named_owners};

const EXAMPLES: &str = "\
Examples:
  tallow growth 4711
  tallow growth 4711 --over 10s --stacks all
  tallow growth 4711 --since before.json";

const MAX_FILE_BYTES: u64 = 256 << 20;
const TICK: Duration = Duration::from_millis(50);

/// Show who in a running process holds more than before
///
/// It watches for a minute, or until Ctrl-C. Call stacks are sampled meanwhile, so that what grows
/// is named by the program's own functions.
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    #[command(flatten)]
    pid: Pid,

    /// How long to watch
    #[arg(long, value_name = "TIME", default_value = "1min", value_parser = humantime::parse_duration)]
    over: Duration,

    /// Which call stacks to keep meanwhile, as for `tallow stacks` [default: on, unless the process
    /// keeps some already]
    #[arg(long, value_name = "WHICH", value_parser = stacks::parse)]
    stacks: Option<Backtraces>,

    /// Do not watch, but compare with what `tallow snapshot -o` has saved
    #[arg(long, value_name = "FILE.json", conflicts_with_all = ["over", "stacks"])]
    since: Option<PathBuf>,
}

#[derive(Serialize)]
struct Growth {
    pid: u32,
    /// `None` for a saved snapshot.
    seconds: Option<f64>,
    devices: Vec<Change>,
}

#[derive(Serialize)]
struct Change {
    ordinal: usize,
    allocated_before: u64,
    allocated: u64,
    #[serde(serialize_with = "named_owners")]
    grown: Vec<Owner>,
    #[serde(serialize_with = "named_owners")]
    shrunk: Vec<Owner>,
}

pub fn run(args: Args, output: &Output) -> Result<Status> {
    let target = args.pid.find()?;
    let (growth, advice) = match &args.since {
        Some(path) => {
            let before = read(path).with_context(|| format!("cannot read {path:?}"))?;
            let now = target.snapshot()?;
            ensure!(
                before.instance == now.instance,
                "{path:?} is a snapshot of another process, {}",
                before.title()
            );
            (Growth::new(&before, &now, None), "leave out --since")
        }
        None => (watch(&target, &args, output)?, "add `--stacks all`"),
    };
    output.result(&growth, &growth)?;
    let mut largest = growth
        .devices
        .iter()
        .filter_map(|change| change.grown.first());
    let is_nameless = |owner: &Owner| owner.label.is_none() && owner.function.is_none();
    if largest.any(is_nameless) {
        output.note(match args.stacks {
            Some(Backtraces::All) => "No function is named: the program is stripped of its symbols, or allocates on a thread of its framework's.".into(),
            _ => format!("To have functions named, {advice}."),
        });
    }
    Ok(Status::Done)
}

fn watch(target: &Target, args: &Args, output: &Output) -> Result<Growth> {
    let interrupt = Interrupt::catch()?;
    let before = target.snapshot()?;
    let own = parse_backtraces(&before.backtraces).unwrap_or(Backtraces::Off);
    let chosen = args
        .stacks
        .or((own == Backtraces::Off).then_some(Backtraces::Sampled));
    let switch = |to: Option<_>| to.map(|to| stacks::set(target, to)).transpose();
    switch(chosen)?;
    let (title, time) = (before.title(), humantime::format_duration(args.over));
    output.note(format_args!(
        "Watching process {title} for {time}. Ctrl-C ends it sooner."
    ));
    let start = Instant::now();
    while start.elapsed() < args.over && !interrupt.has_come() {
        thread::sleep(TICK.min(args.over.saturating_sub(start.elapsed())));
    }
    let (time, now) = (start.elapsed(), target.snapshot());
    switch(chosen.map(|_| own))?;
    Ok(Growth::new(&before, &now?, Some(time)))
}

fn read(path: &Path) -> Result<Process> {
    let file = File::open(path)?;
    ensure!(
        file.metadata()?.len() <= MAX_FILE_BYTES,
        "it is past the limit of {}",
        Bytes(MAX_FILE_BYTES)
    );
    let text = (DecodeReaderBytesBuilder::new().strip_bom(true)).build(file.take(MAX_FILE_BYTES));
    serde_json::from_reader(BufReader::new(text)).context("it is not from `tallow snapshot -o`")
}

impl Growth {
    fn new(before: &Process, now: &Process, time: Option<Duration>) -> Self {
        let change = |now: &Device| {
            let before = before.devices.iter().find(|old| old.ordinal == now.ordinal);
            let diff = diff_of_owners(before.map_or(&[], |old| &old.owners), &now.owners);
            Change {
                ordinal: now.ordinal,
                allocated_before: before.map_or(0, |old| old.allocated),
                allocated: now.allocated,
                grown: diff.grown,
                shrunk: diff.shrunk,
            }
        };
        Self {
            pid: now.pid,
            seconds: time.map(|time| time.as_secs_f64()),
            devices: now.devices.iter().map(change).collect(),
        }
    }
}

impl fmt::Display for Growth {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let time = (self.seconds).map_or(String::new(), |seconds| format!(" in {seconds:.1} s"));
        for change in &self.devices {
            let (from, to) = (Bytes(change.allocated_before), Bytes(change.allocated));
            writeln!(
                f,
                "GPU {}: live memory went from {from} to {to}{time}.",
                change.ordinal
            )?;
            for (heading, owners) in [("Grown", &change.grown), ("Shrunk", &change.shrunk)] {
                if !owners.is_empty() {
                    writeln!(f, "{heading} by:{}", OwnerTable(owners))?;
                }
            }
        }
        Ok(())
    }
}
