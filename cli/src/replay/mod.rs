//! Plays a trace through the real allocator on a simulated card.
//!
//! The allocator and the driver exist once in a process, so each replay is a [`Job`] for a fresh
//! copy of this program. Memory and calls are counted by the driver, not by the allocator.

mod card;
mod player;
mod program;
pub mod worker;

use std::collections::BTreeMap;
use std::fs::File;
use std::io::BufWriter;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};

use crate::output::Output;
use crate::trace::{self, Trace};
pub use program::Program;

/// A card on which nothing pushes the allocator to give memory back.
pub const ROOMY: u64 = 1 << 40;

/// The driver deals in pages of this size, so capacities in between make no difference.
const CAPACITY_STEP: u64 = 2 << 20;

/// One replay.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Job {
    pub capacity: u64,
    /// Queue a kernel on each block, and finish it only when the trace waits for its stream.
    pub holds_work: bool,
    /// Give each stream a thread, which uses its per-thread stream.
    pub uses_threads: bool,
    /// Run the trace again, warm, to time it.
    pub is_timed: bool,
    pub shows_progress: bool,
    /// Where the allocator is to record what it does.
    pub recording: Option<PathBuf>,
}

/// What the driver saw in the first, cold pass.
#[derive(Serialize, Deserialize)]
pub struct Outcome {
    pub refusal: Option<Refusal>,
    /// Overlapping blocks, races, and broken rules of the driver.
    pub violations: Vec<String>,
    pub peak_reserved: u64,
    pub driver_calls: u64,
    pub driver_calls_second_half: u64,
    pub driver_ms: f64,
    pub driver_ms_second_half: f64,
    pub calls: BTreeMap<String, u64>,
    pub pages_moved: u64,
    /// From the warm passes.
    pub ns_per_op: Option<f64>,
}

/// The allocation that ended a replay.
#[derive(Debug, Serialize, Deserialize)]
pub struct Refusal {
    /// Counted from 1, among allocations and frees.
    pub op: u64,
    pub bytes: u64,
}

impl Job {
    pub fn run(&self, program: &Program) -> Result<Outcome> {
        let mut command = Command::new(std::env::current_exe()?);
        let mut worker = crate::supervise::tie_to_this_thread(&mut command)
            .args([worker::COMMAND, "--json", &serde_json::to_string(self)?])
            // Running out is an answer here, and needs no report of its own. With all logging
            // off, tallow would print one.
            .env(
                "RUST_LOG",
                std::env::var_os("RUST_LOG").unwrap_or("error,tallow=off".into()),
            )
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .context("cannot start a process for the replay")?;
        let pipe = worker.stdin.take().expect("standard input is piped");
        let sent = program.write(BufWriter::with_capacity(1 << 16, pipe));
        let finished = worker.wait_with_output()?;
        ensure!(
            finished.status.success(),
            "the replay's process ended with {}",
            finished.status
        );
        sent?;
        Ok(serde_json::from_slice(&finished.stdout)?)
    }

    /// Bisects for the smallest card on which the program finishes, and returns it with the outcome
    /// there. `likely` is a size to start from. A limit in the settings can mean that there is none.
    pub fn min_capacity(
        &self,
        program: &Program,
        peak_live: u64,
        likely: u64,
        output: &Output,
    ) -> Result<Option<(u64, Outcome)>> {
        let mut too_small = peak_live.saturating_sub(1) / CAPACITY_STEP;
        let mut enough = likely.div_ceil(CAPACITY_STEP).max(too_small + 1);
        let progress = output.progress(
            "bisecting",
            Some(u64::from((enough - too_small).ilog2()) + 2),
        );
        let attempt = |steps: u64| {
            let job = Self {
                capacity: steps * CAPACITY_STEP,
                is_timed: false,
                shows_progress: false,
                ..self.clone()
            };
            progress.tick();
            job.run(program).inspect(|_| progress.inc(1))
        };
        let mut best = attempt(enough)?;
        while best.refusal.is_some() {
            if enough * CAPACITY_STEP >= ROOMY.max(2 * peak_live) {
                return Ok(None);
            }
            (too_small, enough) = (enough, 2 * enough);
            best = attempt(enough)?;
        }
        // A violation ends the search, so that it is reported with the capacity that showed it.
        while enough - too_small > 1 && best.violations.is_empty() {
            let middle = too_small.midpoint(enough);
            let outcome = attempt(middle)?;
            if outcome.refusal.is_some() && outcome.violations.is_empty() {
                too_small = middle;
            } else {
                (enough, best) = (middle, outcome);
            }
        }
        Ok(Some((enough * CAPACITY_STEP, best)))
    }
}

/// Lays `trace` out on a simulated card unless it has a layout, and says whether it had to.
pub fn ensure_layout(trace: &mut Trace, output: &Output) -> Result<bool> {
    let lacks_one = !trace.has_layout();
    if lacks_one {
        lay_out(trace, output)?;
    }
    Ok(lacks_one)
}

/// Gives a trace the addresses and pages that tallow would have used for it.
fn lay_out(trace: &mut Trace, output: &Output) -> Result<()> {
    crate::driver::settings()?;
    let folder = tempfile::tempdir()?;
    let recording = folder.path().join("layout.csv");
    let job = Job {
        capacity: ROOMY,
        shows_progress: true,
        recording: Some(recording.clone()),
        ..Job::default()
    };
    let outcome = job.run(&Program::compile(trace))?;
    if let Some(Refusal { op, bytes }) = outcome.refusal {
        bail!(
            "the trace cannot be laid out: on a simulated card of 1 TiB, operation {op} is refused its {bytes} bytes"
        );
    }
    if let Some(violation) = outcome.violations.first() {
        bail!("the trace cannot be laid out: {violation}");
    }
    let file = File::open(recording)?;
    let progress = output.progress("laying out", Some(file.metadata()?.len()));
    trace::read(progress.wrap_read(file), None)
        .and_then(|replayed| trace.adopt_layout(&replayed))
        .context("the trace cannot be laid out")
}
