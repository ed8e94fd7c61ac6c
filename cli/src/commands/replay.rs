//! `tallow replay`.

use std::fmt;

use anyhow::ensure;
use serde::Serialize;
use tallow::Bytes;

use super::Status;
use crate::driver;
use crate::output::{BAD, Output};
use crate::replay::{Job, Outcome, Program, ROOMY, Refusal};
use crate::trace::Action;
use crate::trace_file::TraceFile;

const EXAMPLES: &str = "\
Examples:
  tallow replay run.csv
  tallow replay snapshot.pickle --capacity 24GiB
  zcat run.csv.gz | TALLOW_CONF=slack:10% tallow replay - --min-capacity --json";

const MAX_THREADS: usize = 1024;

/// Play a trace through the allocator on a simulated card
///
/// The allocator is the real one, with the settings in TALLOW_CONF. The card holds nothing but the
/// trace's blocks: a real one also needs room for its context and its libraries.
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    #[command(flatten)]
    trace: TraceFile,

    /// The card's size [default: 1TiB]
    #[arg(long, value_name = "SIZE", value_parser = tallow::parse_size)]
    capacity: Option<u64>,

    /// Also find the smallest card on which the trace fits, to 2 MiB
    #[arg(long)]
    min_capacity: bool,

    /// Run a kernel on every block, hold it until the trace waits for its stream, and check for races
    #[arg(long)]
    hold_work: bool,

    /// Play each stream on a thread of its own, on the per-thread stream as candle does
    #[arg(long)]
    threads: bool,
}

#[derive(Serialize)]
struct Summary {
    /// The trace ran to its end.
    finished: bool,
    ops: u64,
    peak_live: u64,
    capacity: u64,
    #[serde(flatten)]
    outcome: Outcome,
    min_capacity: Option<u64>,
    at_min_capacity: Option<Outcome>,
}

pub fn run(args: Args, output: &Output) -> anyhow::Result<Status> {
    // A bad setting is found before a long trace is read.
    driver::settings()?;
    let capacity = args.capacity.unwrap_or(ROOMY);
    ensure!(capacity > 0, "--capacity must be more than 0");

    let trace = args.trace.read(output)?;
    ensure!(
        !args.threads || trace.streams <= MAX_THREADS,
        "--threads takes at most {MAX_THREADS} streams, and the trace has {}",
        trace.streams
    );
    if trace
        .events
        .iter()
        .any(|event| matches!(event.action, Action::OutOfMemory { .. }))
    {
        output.warning(
            "the recorded program ran out of memory; the requests that failed are not replayed",
        );
    }
    let (ops, peak_live) = (trace.ops(), trace.peak().level.live);
    let program = Program::compile(&trace);
    drop(trace);

    let job = Job {
        capacity,
        holds_work: args.hold_work,
        uses_threads: args.threads,
        is_timed: !args.hold_work && !args.threads,
        shows_progress: true,
        recording: None,
    };
    let outcome = job.run(&program)?;
    let smallest = match args.min_capacity && outcome.violations.is_empty() {
        true => job.min_capacity(&program, peak_live, outcome.peak_reserved, output)?,
        false => None,
    };
    let (min_capacity, at_min_capacity) = smallest.unzip();
    let finished = outcome.refusal.is_none() && outcome.violations.is_empty();
    let summary = Summary {
        finished,
        ops,
        peak_live,
        capacity,
        outcome,
        min_capacity,
        at_min_capacity,
    };
    output.result(&summary, &summary)?;
    Ok(if finished && summary.violations().next().is_none() {
        Status::Done
    } else {
        Status::Failed
    })
}

impl Summary {
    fn violations(&self) -> impl Iterator<Item = &String> {
        let outcomes = std::iter::once(&self.outcome).chain(&self.at_min_capacity);
        outcomes.flat_map(|outcome| &outcome.violations)
    }
}

impl fmt::Display for Summary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { ops, outcome, .. } = self;
        let capacity = Bytes(self.capacity);
        match outcome.refusal {
            Some(Refusal { op, bytes }) => writeln!(
                f,
                "{BAD}Does not fit{BAD:#} a simulated card of {capacity}: operation {op} of {ops} asked for {}.",
                Bytes(bytes)
            )?,
            None => writeln!(
                f,
                "Replayed {ops} operations on a simulated card of {capacity}."
            )?,
        }
        let mut row = |name: &str, value: &dyn fmt::Display, note: &str| {
            writeln!(
                f,
                "{}",
                format!("  {name:<20}{value:>11}   {note}").trim_end()
            )
        };
        row("peak live", &Bytes(self.peak_live), "")?;
        if self.finished {
            let ratio = outcome.peak_reserved as f64 / self.peak_live.max(1) as f64;
            row(
                "peak reserved",
                &Bytes(outcome.peak_reserved),
                &format!("{ratio:.3} x peak live"),
            )?;
            for (name, calls, ms) in [
                ("driver calls", outcome.driver_calls, outcome.driver_ms),
                (
                    "  in the second half",
                    outcome.driver_calls_second_half,
                    outcome.driver_ms_second_half,
                ),
            ] {
                row(name, &calls, &format!("{ms:.1} ms at an H100's prices"))?;
            }
            row("pages moved", &outcome.pages_moved, "")?;
        }
        if let Some(ns) = outcome.ns_per_op {
            row(
                "time per operation",
                &format!("{ns:.1} ns"),
                "warm, on this processor",
            )?;
        }
        if let Some((bytes, outcome)) = self.min_capacity.zip(self.at_min_capacity.as_ref()) {
            row(
                "smallest card",
                &Bytes(bytes),
                &format!("with {} driver calls", outcome.driver_calls),
            )?;
        }
        self.violations()
            .try_for_each(|violation| writeln!(f, "{BAD}violation:{BAD:#} {violation}"))
    }
}
