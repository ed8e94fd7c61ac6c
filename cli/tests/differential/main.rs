//! Runs random programs on the simulated driver: alone, and then with tallow in each of its ways in.
//! What succeeds, ends and keeps its bytes on the first must do so on the others.
//!
//! `TALLOW_SEEDS=FIRST..END` picks other programs. docs/simulator.md says what they do.

mod child;
mod generate;
mod program;
mod rules;
mod runner;
mod ways;
mod world;

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::{env, iter, thread};

use child::Fault;
use program::Machine;
use runner::Runner;
use ways::Way;

const DEFAULT_SEEDS: &str = "0..200";

#[test]
fn what_is_right_on_the_driver_is_right_on_tallow() {
    if env::var_os(child::VARIABLE).is_some() {
        child::main();
    }
    let runner = Runner::new();
    let (seeds, tally) = (Mutex::new(seeds()), Mutex::new(Tally::default()));
    let next_seed = || seeds.lock().unwrap().next();
    thread::scope(|scope| {
        // More than there are cores, since a program may sit out one of tallow's waits.
        for _ in 0..4 * thread::available_parallelism().map_or(1, usize::from) {
            scope
                .spawn(|| iter::from_fn(next_seed).for_each(|seed| compare(&runner, seed, &tally)));
        }
    });

    let Tally {
        programs,
        actions,
        failures,
        driver_blocks,
    } = tally.into_inner().unwrap();
    println!(
        "{programs} programs of {} steps: {actions:?}",
        actions.values().sum::<u64>()
    );
    let failed: usize = failures.values().map(Vec::len).sum();
    assert!(
        failed == 0,
        "{failed} of {programs} programs fail, by seed: {failures:?}"
    );
    // A way that led past tallow would pass everything.
    for way in Way::WITH_TALLOW.into_iter().filter(|_| programs >= 20) {
        assert!(
            driver_blocks[way as usize] < driver_blocks[Way::Alone as usize] / 2,
            "{way:?}: {driver_blocks:?}"
        );
    }
}

fn seeds() -> impl Iterator<Item = u64> {
    let text = env::var("TALLOW_SEEDS").unwrap_or(DEFAULT_SEEDS.into());
    let number = |text: &str| {
        let number = text.trim().parse::<u64>();
        number.expect("TALLOW_SEEDS is a list of SEED or FIRST..END")
    };
    let range = |part: &str| match part.split_once("..") {
        Some((first, end)) => number(first)..number(end),
        None => number(part)..number(part) + 1,
    };
    Vec::from_iter(text.split(',').flat_map(range)).into_iter()
}

#[derive(Default)]
struct Tally {
    programs: u64,
    actions: BTreeMap<String, u64>,
    /// The seeds that fail, by their first fault. The first of each kind is shrunk and printed.
    failures: BTreeMap<String, Vec<u64>>,
    /// For each way, the asynchronous allocations that reached the driver.
    driver_blocks: [u64; 4],
}

fn compare(runner: &Runner, seed: u64, tally: &Mutex<Tally>) {
    let mut program = generate::program(seed);
    tally.lock().unwrap().programs += 1;
    for way in [Way::Alone].into_iter().chain(Way::WITH_TALLOW) {
        let (verdict, driver_blocks) = runner.run(&program, way);
        let mut tally = tally.lock().unwrap();
        tally.driver_blocks[way as usize] += driver_blocks;
        match verdict {
            Ok(steps) if way == Way::Alone => {
                for step in &steps {
                    *tally.actions.entry(step.action.name()).or_default() += 1;
                }
                program.steps = steps;
            }
            Ok(_) => {}
            Err(fault) => {
                let quirk = Machine::new(seed).quirk.map(|quirk| format!(", {quirk:?}"));
                let kind = format!("{} ({way:?}{})", fault.kind, quirk.unwrap_or_default());
                let alike = tally.failures.entry(kind).or_default();
                alike.push(seed);
                let is_first = alike.len() == 1;
                drop(tally);
                if is_first {
                    let (program, Fault { kind, detail, .. }) = runner.shrink(program, way, fault);
                    println!("TALLOW_SEEDS={seed} ({way:?}): {kind} {detail}\n{program}");
                }
                return;
            }
        }
    }
}
