//! The process that carries out one [`Job`]. It reads the program from standard input.

use std::io::{self, BufReader};
use std::sync::Mutex;
use std::thread;
use std::time::Duration;

use anyhow::Result;
use indicatif::ProgressBar;
use tallow_sim::Code;
use tallow_sim::cuda::{Cuda, Stream};

use super::card::{Card, thread_time};
use super::player::{Crew, Player, Stop};
use super::program::{Kind, Program, Step};
use super::{Job, Outcome, Refusal};
use crate::output::{Output, Status};

pub const COMMAND: &str = "replay-worker";

const SAMPLES: usize = 5;
/// A long trace evens out its own noise, so it gets only as many samples as fit in this.
const MAX_TIMED_OPS: usize = 20_000_000;
/// A short trace is repeated until a sample has about this many operations.
const OPS_PER_SAMPLE: usize = 100_000;
/// Or for this long, which only one that calls the driver in every pass will reach.
const MAX_SAMPLE_TIME: Duration = Duration::from_millis(100);
const STEPS_PER_TICK: usize = 1 << 14;
const REPORTED_VIOLATIONS: usize = 10;

/// Carry out one replay for `tallow replay`
#[derive(clap::Args)]
pub struct Args {
    job: String,
}

pub fn run(args: Args, output: &Output) -> Result<Status> {
    let job: Job = serde_json::from_str(&args.job)?;
    let mut program = Program::read(BufReader::with_capacity(1 << 16, io::stdin()))?;
    let progress = |task, length| match job.shows_progress {
        true => output.progress(task, Some(length)),
        false => ProgressBar::hidden(),
    };

    let card = Card::open(&job)?;
    let new_stream = |_| {
        if job.uses_threads {
            Ok(Stream::PER_THREAD)
        } else {
            card.cuda.create_stream()
        }
    };
    let streams = (0..program.streams())
        .map(new_stream)
        .collect::<Result<_, _>>()?;
    let player = Mutex::new(Player::new(card, streams, program.slots(), job.holds_work));
    let mut outcome = cold_pass(
        &job,
        card,
        &program,
        &player,
        progress("replaying", program.steps.len() as u64),
    )?;

    if job.is_timed && outcome.refusal.is_none() && outcome.violations.is_empty() {
        let Player {
            streams,
            mut addresses,
            ..
        } = player.into_inner().expect("no turn panics");
        program.steps.retain(|step| step.kind != Kind::Wait);
        let play = |steps: &[Step]| play_quickly(&card.cuda, steps, &streams, &mut addresses);
        // On a tight card a warm pass can run out where the cold one did not, and has no time.
        outcome.ns_per_op = time(&program, play, progress("timing", SAMPLES as u64)).ok();
    }
    output.result(&outcome, "")?;
    Ok(Status::Done)
}

fn cold_pass(
    job: &Job,
    card: Card,
    program: &Program,
    player: &Mutex<Player>,
    progress: ProgressBar,
) -> Result<Outcome> {
    let sim = card.sim;
    let (first_half, second_half) = program.steps.split_at(program.steps.len() / 2);
    let mut halfway = None;
    let result = thread::scope(|scope| {
        let crew = job
            .uses_threads
            .then(|| Crew::start(scope, card, player, program.streams()));
        for half in [first_half, second_half] {
            for steps in half.chunks(STEPS_PER_TICK) {
                match &crew {
                    Some(crew) => crew.play(steps)?,
                    None => player.lock().expect("no turn panics").play(steps)?,
                }
                progress.inc(steps.len() as u64);
            }
            halfway.get_or_insert((sim.memory_calls(), sim.driver_time()));
        }
        Ok(())
    });
    // Work that is still queued may yet meet an address that is gone.
    sim.finish();

    let (calls, time) = (sim.memory_calls(), sim.driver_time());
    let (calls_halfway, time_halfway) = halfway.unwrap_or((calls, time));
    let violations = sim.take_violations();
    let mut outcome = Outcome {
        refusal: None,
        violations: violations
            .iter()
            .take(REPORTED_VIOLATIONS)
            .map(ToString::to_string)
            .collect(),
        peak_reserved: sim.peak_bytes(0),
        driver_calls: calls,
        driver_calls_second_half: calls - calls_halfway,
        driver_ms: milliseconds(time),
        driver_ms_second_half: milliseconds(time - time_halfway),
        calls: sim.report().calls,
        pages_moved: tallow::device(0)?.stats().reuse.pages_moved,
        ns_per_op: None,
    };
    let (taken, rest) = program
        .steps
        .split_at(player.lock().expect("no turn panics").taken);
    let op = taken.iter().filter(|step| step.kind != Kind::Wait).count() as u64 + 1;
    match result {
        Ok(()) => {}
        Err(Stop::OutOfMemory) => {
            outcome.refusal = Some(Refusal {
                op,
                bytes: rest[0].bytes,
            })
        }
        Err(Stop::Violation(message)) => outcome
            .violations
            .push(format!("operation {op}: {message}")),
    }
    Ok(outcome)
}

fn milliseconds(time: Duration) -> f64 {
    time.as_micros() as f64 / 1e3
}

/// The best of several samples, in nanoseconds for an allocation or a free.
fn time(
    program: &Program,
    mut play: impl FnMut(&[Step]) -> Result<(), Code>,
    progress: ProgressBar,
) -> Result<f64, Code> {
    let passes = (OPS_PER_SAMPLE / program.steps.len()).max(1);
    let samples = (MAX_TIMED_OPS / program.steps.len()).clamp(1, SAMPLES);
    progress.set_length(samples as u64);
    let mut best = f64::INFINITY;
    for _ in 0..samples {
        let (mut spent, mut ops) = (Duration::ZERO, 0);
        let deadline = thread_time() + MAX_SAMPLE_TIME;
        for _ in 0..passes {
            play(&program.cleanup)?;
            let start = thread_time();
            play(&program.steps)?;
            let end = thread_time();
            spent += end - start;
            ops += program.steps.len();
            if end > deadline {
                break;
            }
        }
        best = best.min(spent.as_nanos() as f64 / ops as f64);
        progress.inc(1);
    }
    Ok((best * 10.0).round() / 10.0)
}

/// The loop that is timed: allocations and frees, and no checks.
#[inline(never)]
fn play_quickly(
    cuda: &Cuda,
    steps: &[Step],
    streams: &[Stream],
    addresses: &mut [u64],
) -> Result<(), Code> {
    for step in steps {
        let (stream, address) = (
            streams[usize::from(step.stream)],
            &mut addresses[step.slot as usize],
        );
        match step.kind {
            Kind::Allocate | Kind::AllocateShared => {
                *address = cuda.alloc_async(step.bytes, stream)?
            }
            Kind::Free => cuda.free_async(*address, stream)?,
            Kind::AllocatePlainly => *address = cuda.alloc(step.bytes)?,
            Kind::FreePlainly => cuda.free(*address)?,
            Kind::Wait => {}
        }
    }
    Ok(())
}
