//! Runs one program in this process, each step on its own thread's turn.

use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::thread::{self, JoinHandle};
use std::time::Duration;
use std::{io, process};

use serde::{Deserialize, Serialize};
use tallow_sim::Code;

use crate::program::{Action, Machine, Program, Step, THREADS};
use crate::rules::State;
use crate::ways::{Callers, Way};
use crate::world::World;

/// Is set in a child.
pub const VARIABLE: &str = "TALLOW_DIFFERENTIAL_CHILD";
/// Comes before the child's [`Verdict`] on its standard output.
pub const VERDICT: &str = "verdict: ";
const LIFETIME_SECONDS: u32 = 300;

#[derive(Serialize, Deserialize)]
pub struct Task {
    pub program: Program,
    pub way: Way,
    /// How long a step may take before it counts as hung.
    pub patience: Duration,
}

/// The steps that were made, with what they showed.
pub type Verdict = Result<Vec<Step>, Fault>;

#[derive(Serialize, Deserialize)]
pub struct Fault {
    /// What must stay the same while a program is shrunk.
    pub kind: String,
    pub detail: String,
    /// The number of steps up to the one that failed.
    pub steps: usize,
}

/// Reads a [`Task`] from standard input, and prints its verdict.
pub fn main() -> ! {
    let task: Task = serde_json::from_reader(io::stdin().lock()).unwrap();
    // SAFETY: it takes only a number. It ends a process that hangs at its start or its exit.
    #[allow(unsafe_code)]
    unsafe {
        libc::alarm(LIFETIME_SECONDS)
    };
    let verdict = run(&task);
    println!("{VERDICT}{}", serde_json::to_string(&verdict).unwrap());
    if verdict.is_err() {
        // A hung thread may hold what an exit handler needs.
        // SAFETY: it takes only a number.
        #[allow(unsafe_code)]
        unsafe {
            libc::_exit(0)
        }
    }
    process::exit(0)
}

/// On the driver alone, steps that the rules refuse or that find no memory are left out. With
/// tallow, each step must succeed and show what it showed there.
fn run(task: &Task) -> Verdict {
    let machine = Machine::new(task.program.seed);
    let (sim, callers) = Callers::start(task.way);
    let mut world = World::new(sim, callers, machine);
    let mut state = State::new(machine);
    let mut workers: [Option<Worker>; THREADS] = Default::default();
    let mut made = Vec::new();
    let is_alone = task.way == Way::Alone;
    for step in &task.program.steps {
        let Some(next) = state.after(std::slice::from_ref(step)) else {
            continue;
        };
        let fault = |what: &str, detail: String| Fault {
            kind: format!("{} {what}", step.action.name()),
            detail: format!("at step {}{detail}", made.len()),
            steps: made.len() + 1,
        };
        let worker = workers[step.thread].get_or_insert_with(Worker::new);
        let ended = worker.perform(world, step, task.patience);
        let outcome;
        (world, outcome) = ended.ok_or_else(|| fault("hangs", String::new()))?;
        let seen = match outcome {
            Err(Code::OUT_OF_MEMORY) if is_alone => continue,
            Err(code) => return Err(fault(&format!("gives {code:?}"), String::new())),
            Ok(seen) => seen,
        };
        if !is_alone && seen != step.seen {
            return Err(fault("differs", format!(": {seen:?} for {:?}", step.seen)));
        }
        if let Some(violation) = sim.violations().first() {
            let what = format!("breaks {}", violation.rule.name());
            return Err(fault(&what, format!(": {}", violation.message)));
        }
        if let Some(worker) = workers[step.thread].take_if(|_| step.action == Action::EndThread) {
            worker.end();
        }
        made.push(Step {
            seen,
            ..step.clone()
        });
        state = next;
    }
    world.end().expect("a wait ends when its work does");
    Ok(made)
}

type Ended = (World, Result<Vec<u64>, Code>);

/// One of the program's threads.
struct Worker {
    steps: Sender<(World, Step)>,
    endings: Receiver<Ended>,
    thread: JoinHandle<()>,
}

impl Worker {
    fn new() -> Self {
        let ((steps, inbox), (outbox, endings)) =
            (mpsc::channel::<(World, Step)>(), mpsc::channel());
        let thread = thread::spawn(move || {
            for (mut world, step) in inbox {
                let outcome = world.perform(&step);
                _ = outbox.send((world, outcome));
            }
        });
        Self {
            steps,
            endings,
            thread,
        }
    }

    /// Returns `None` if the step hangs.
    fn perform(&self, world: World, step: &Step, patience: Duration) -> Option<Ended> {
        self.steps.send((world, step.clone())).unwrap();
        match self.endings.recv_timeout(patience) {
            Err(RecvTimeoutError::Disconnected) => panic!("a step has panicked"),
            ended => ended.ok(),
        }
    }

    fn end(self) {
        drop(self.steps);
        self.thread.join().unwrap();
    }
}
