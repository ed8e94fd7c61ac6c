//! Gives a test a process of its own, since a process has only one driver and one allocator.

use std::cell::Cell;
use std::process::{self, Child, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use crate::{Settings, Sim, Simulation};

/// Tells the child which of its test's calls to run.
const TURN_VARIABLE: &str = "TALLOW_SIM_TURN";
const TIMEOUT_VARIABLE: &str = "TALLOW_SIM_TIMEOUT";
const DEFAULT_TIMEOUT_SECONDS: u64 = 120;
/// The child prints this, so that a test that it never reached does not pass.
const FINISHED: &str = "the isolated test finished";

thread_local! {
    static CALLS: Cell<u64> = const { Cell::new(0) };
}

/// Runs `body` in a new process on the simulated driver.
///
/// Call it on the thread of a `#[test]`, as often as needed. The child runs that same test up to
/// this call, so what comes before must be cheap and repeatable. Its `libcuda.so.1` is the
/// simulated one whether it links that or opens it.
///
/// # Panics
/// If the child panics, crashes, leaves a violation that it has not
/// [taken](Sim::take_violations), or runs longer than `TALLOW_SIM_TIMEOUT` seconds (120).
pub fn isolated(settings: Settings, body: impl FnOnce(Sim)) {
    isolated_with(settings, |_| {}, body);
}

/// As [`isolated`], but lets `prepare` change the child's command, such as its environment.
pub fn isolated_with(
    settings: Settings,
    prepare: impl FnOnce(&mut Command),
    body: impl FnOnce(Sim),
) {
    take_turn(
        |turn| run_simulated_child(&settings, turn, prepare),
        || body(Sim::attach().expect("the child's libcuda.so.1 is the simulated one")),
    );
}

/// As [`isolated`], but on the driver that the test itself would find, for suites that also run on
/// a real card.
pub fn isolated_on_card(body: impl FnOnce()) {
    take_turn(|turn| run_child(turn, |_| {}).expect_success(""), body);
}

fn take_turn(in_parent: impl FnOnce(&str), in_child: impl FnOnce()) {
    let turn = CALLS.replace(CALLS.get() + 1).to_string();
    match env::var(TURN_VARIABLE) {
        Err(_) => in_parent(&turn),
        Ok(wanted) if wanted == turn => {
            in_child();
            println!("{FINISHED}");
            process::exit(0);
        }
        Ok(_) => {}
    }
}

fn run_simulated_child(settings: &Settings, turn: &str, prepare: impl FnOnce(&mut Command)) {
    let simulation = Simulation::new(settings).expect("the simulation is set up");
    let ending = run_child(turn, |command| {
        prepare(command);
        simulation.apply(command);
    });
    let report = simulation.report().expect("the journal is readable");
    let violations = report.violations;
    assert!(violations.is_empty(), "{violations:#?}\nwith {settings:?}");
    ending.expect_success(&format!(", with {settings:?}"));
}

struct Ending {
    /// `None` if the child timed out.
    status: Option<ExitStatus>,
    finished: bool,
}

impl Ending {
    fn expect_success(self, circumstances: &str) {
        let Some(status) = self.status else {
            panic!("the child timed out{circumstances}");
        };
        assert!(
            status.success(),
            "the child failed ({status}){circumstances}"
        );
        assert!(self.finished, "the child did not reach the end of its test");
    }
}

fn run_child(turn: &str, prepare: impl FnOnce(&mut Command)) -> Ending {
    let thread = thread::current();
    let test = thread.name().expect("a test's thread bears its name");
    let log = tempfile::NamedTempFile::new().expect("a temporary file is made");
    let output = || log.as_file().try_clone().expect("the log is open");

    let mut command = Command::new(env::current_exe().expect("the test has a path"));
    command
        .args([test, "--exact", "--include-ignored", "--nocapture"])
        .env(TURN_VARIABLE, turn)
        .stdin(Stdio::null())
        .stdout(output())
        .stderr(output());
    prepare(&mut command);
    let child = command.spawn().expect("the test starts again");
    let status = wait(child, timeout(&command));

    let log = fs::read(log.path()).expect("the log is readable");
    let log = String::from_utf8_lossy(&log);
    println!("{log}");
    let finished = log.contains(FINISHED);
    Ending { status, finished }
}

fn timeout(command: &Command) -> Duration {
    let own = command
        .get_envs()
        .find(|(name, _)| *name == TIMEOUT_VARIABLE);
    let text = own.map_or_else(|| env::var_os(TIMEOUT_VARIABLE), |(_, v)| v.map(Into::into));
    Duration::from_secs(text.map_or(DEFAULT_TIMEOUT_SECONDS, |text| {
        let seconds = text.to_str().and_then(|text| text.parse().ok());
        seconds.unwrap_or_else(|| panic!("{TIMEOUT_VARIABLE} is {text:?}, not a number of seconds"))
    }))
}

/// Returns `None` if the child had to be killed.
fn wait(mut child: Child, timeout: Duration) -> Option<ExitStatus> {
    let start = Instant::now();
    while start.elapsed() < timeout {
        if let Some(status) = child.try_wait().expect("the child is ours") {
            return Some(status);
        }
        thread::sleep(
            (start.elapsed() / 8).clamp(Duration::from_millis(1), Duration::from_millis(50)),
        );
    }
    child.kill().expect("the child is ours");
    child.wait().expect("the child is ours");
    None
}
