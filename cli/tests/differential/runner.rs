//! Gives each run of a program a process of its own, and shrinks programs that fail.

use std::io::{Seek, Write};
use std::process::Command;
use std::time::{Duration, Instant};
use std::{env, thread};

use tallow_sim::{Settings, Simulation};

use crate::child::{self, Fault, Task, VERDICT, Verdict};
use crate::program::{Machine, Program};
use crate::ways::Way;

/// Only a hung step waits this out. It leaves tallow time to give up its own waits for stuck work.
const PATIENCE: Duration = Duration::from_secs(30);
/// A program that hangs is shrunk with less patience, and the result is checked with all of it.
const HASTE: Duration = Duration::from_millis(500);
const SHRINKING_TIME: Duration = Duration::from_secs(45);

/// Starts this test again, as a child that runs one program.
pub struct Runner {
    test: String,
    preload: String,
}

impl Runner {
    pub fn new() -> Self {
        let mut ask = Command::new(env!("CARGO_BIN_EXE_tallow"));
        ask.args(["run", "--", "printenv", "LD_PRELOAD"]);
        let simulation = Simulation::new(&Settings::new()).unwrap();
        let answer = simulation.apply(&mut ask).output().unwrap();
        assert!(answer.status.success(), "{answer:?}");
        Self {
            test: thread::current().name().unwrap().to_owned(),
            preload: String::from_utf8(answer.stdout).unwrap().trim().to_owned(),
        }
    }

    /// Also returns the number of asynchronous allocations that reached the driver.
    pub fn run(&self, program: &Program, way: Way) -> (Verdict, u64) {
        self.run_with(program, way, PATIENCE)
    }

    /// Takes out ever shorter runs of steps, for as long as the program fails in the same way.
    pub fn shrink(&self, mut original: Program, way: Way, fault: Fault) -> (Program, Fault) {
        if way != Way::Alone {
            original.steps.truncate(fault.steps);
        }
        let same_fault = |program: &mut Program, patience| {
            // The run on the driver alone drops the steps that have lost their meaning.
            if way != Way::Alone {
                program.steps = self.run(program, Way::Alone).0.ok()?;
            }
            let new = self.run_with(program, way, patience).0.err();
            new.filter(|new| new.kind == fault.kind)
        };
        let patience = if fault.kind.ends_with("hangs") {
            HASTE
        } else {
            PATIENCE
        };
        let (mut program, began) = (original.clone(), Instant::now());
        let mut run_length = program.steps.len();
        while run_length > 0 {
            let before = program.steps.len();
            let starts = (0..before).step_by(run_length).rev();
            for start in starts.take_while(|_| began.elapsed() < SHRINKING_TIME) {
                let (mut shorter, length) = (program.clone(), program.steps.len());
                shorter
                    .steps
                    .drain(start.min(length)..length.min(start + run_length));
                if same_fault(&mut shorter, patience).is_some() {
                    program = shorter;
                }
            }
            if run_length > 1 || program.steps.len() == before {
                run_length /= 2;
            }
        }
        match same_fault(&mut program, PATIENCE) {
            Some(same) => (program, same),
            None => (original, fault),
        }
    }

    fn run_with(&self, program: &Program, way: Way, patience: Duration) -> (Verdict, u64) {
        let task = Task {
            program: program.clone(),
            way,
            patience,
        };
        let mut input = tempfile::tempfile().unwrap();
        input
            .write_all(&serde_json::to_vec(&task).unwrap())
            .unwrap();
        input.rewind().unwrap();
        let mut command = Command::new(env::current_exe().unwrap());
        command.args([&self.test, "--exact", "--nocapture"]);
        command.env(child::VARIABLE, "1").stdin(input);
        if way == Way::Preload {
            command.env("LD_PRELOAD", &self.preload);
        }
        let simulation =
            Simulation::new(&Machine::new(program.seed).settings(program.seed)).unwrap();
        let output = simulation.apply(&mut command).output().unwrap();
        let report = simulation.report().unwrap();

        let [text, errors] =
            [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
        let line = text.lines().find_map(|line| line.split_once(VERDICT));
        let verdict = line.map(|(_, json)| serde_json::from_str::<Verdict>(json).unwrap());
        let verdict = match (verdict, report.violations.first()) {
            (Some(Err(fault)), _) => {
                let lines = [&*fault.detail].into_iter().chain(errors.lines().take(10));
                let detail = Vec::from_iter(lines).join("\n");
                Err(Fault { detail, ..fault })
            }
            (_, Some(violation)) => Err(Fault {
                kind: format!("the exit breaks {}", violation.rule.name()),
                detail: violation.message.clone(),
                steps: program.steps.len(),
            }),
            (Some(Ok(steps)), None) if output.status.success() && !errors.contains("panicked") => {
                Ok(steps)
            }
            _ => Err(Fault {
                kind: format!("the process panics or dies ({})", output.status),
                detail: errors.into(),
                steps: program.steps.len(),
            }),
        };
        (verdict, report.calls_of("cuMemAllocAsync"))
    }
}
