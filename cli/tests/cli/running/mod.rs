//! Processes that are asked while they run, and that share a card. Each is a C program under
//! `tallow run`.

#![allow(unsafe_code)]

mod asking;
mod safety;
mod sharing;

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Write};
use std::path::PathBuf;
use std::process::{Child, ChildStdout, Stdio};
use std::sync::LazyLock;
use std::thread;
use std::time::{Duration, Instant};

use serde_json::Value;
use tallow_sim::{GIB, Settings, Simulation};
use tempfile::NamedTempFile;

use crate::run::{compile, under_tallow};
use crate::support::{Run, tallow};

const OUT_OF_MEMORY: i64 = 2;

/// It has symbols, and no line tables.
static SERVER: LazyLock<PathBuf> = LazyLock::new(|| compile("server.c", "server", &["-lcuda"]));

/// Two shared cards of 1 GiB. No rule of the driver's may have been broken when it is dropped.
struct Machine(Simulation);

struct Server {
    child: Child,
    answers: BufReader<ChildStdout>,
    errors: NamedTempFile,
}

impl Machine {
    fn new() -> Self {
        let settings = Settings::new().cards([GIB; 2]).contents(false);
        Self(Simulation::new(&settings.shared(true)).unwrap())
    }

    /// One that has not touched a card yet.
    fn spawn(&self, variables: &[(&str, &str)]) -> Server {
        let (mut command, errors) = (under_tallow(&SERVER), NamedTempFile::new().unwrap());
        command.envs(variables.iter().copied());
        command.stdin(Stdio::piped()).stdout(Stdio::piped());
        command.stderr(File::create(&errors).unwrap());
        let mut child = self.0.apply(&mut command).spawn().unwrap();
        let answers = BufReader::new(child.stdout.take().unwrap());
        Server {
            child,
            answers,
            errors,
        }
    }

    /// One that has loaded 128 MiB of weights, and listens.
    fn server(&self) -> Server {
        self.server_with(&[])
    }

    fn server_with(&self, variables: &[(&str, &str)]) -> Server {
        let mut server = self.spawn(variables).started();
        server.wait_until_it_listens();
        server
    }
}

impl Drop for Machine {
    fn drop(&mut self) {
        if !thread::panicking() {
            let violations = self.0.report().unwrap().violations;
            assert!(violations.is_empty(), "{violations:#?}");
        }
    }
}

impl Server {
    fn started(mut self) -> Self {
        self.must("start", 0);
        self.must("load", 128);
        self
    }

    fn pid(&self) -> u32 {
        self.child.id()
    }

    #[track_caller]
    fn send(&mut self, command: &str, number: i64) -> i64 {
        writeln!(self.child.stdin.as_ref().unwrap(), "{command} {number}").unwrap();
        let mut answer = String::new();
        self.answers.read_line(&mut answer).unwrap();
        (answer.trim().parse()).unwrap_or_else(|_| panic!("it ended: {}", self.errors()))
    }

    #[track_caller]
    fn must(&mut self, command: &str, number: i64) {
        assert_eq!(self.send(command, number), 0, "{}", self.errors());
    }

    fn errors(&self) -> String {
        fs::read_to_string(&self.errors).unwrap()
    }

    /// The name of its socket, without the `@`.
    fn socket(&self) -> Option<String> {
        socket_of(self.pid())
    }

    fn wait_until_it_listens(&mut self) {
        wait_until(|| self.socket().is_some());
    }

    fn signal(&self, signal: i32) {
        // SAFETY: the process is a child that has not been waited for.
        unsafe { libc::kill(self.pid() as i32, signal) };
    }

    /// Returns once all its threads have stopped.
    fn stop(&self) {
        self.signal(libc::SIGSTOP);
        // SAFETY: the status may be null.
        unsafe { libc::waitpid(self.pid() as i32, std::ptr::null_mut(), libc::WUNTRACED) };
    }

    /// Runs `tallow COMMAND PID ARGUMENTS`.
    fn ask(&self, command: &str, arguments: &[&str]) -> Run {
        Run::of(tallow([command, &self.pid().to_string()]).args(arguments))
    }

    #[track_caller]
    fn json(&self, command: &str, arguments: &[&str]) -> Value {
        let arguments = [arguments, &["--json"]].concat();
        self.ask(command, &arguments).expect_status(0).json()
    }

    /// A figure of its first card, in MiB.
    #[track_caller]
    fn mib(&self, figure: &str) -> u64 {
        self.json("snapshot", &[])["devices"][0][figure]
            .as_u64()
            .unwrap()
            >> 20
    }

    /// Ends its input, and waits for it to exit.
    fn finish(&mut self) {
        assert!(self.child.wait().unwrap().success(), "{}", self.errors());
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

fn socket_of(pid: u32) -> Option<String> {
    let sockets = fs::read("/proc/net/unix").unwrap();
    // SAFETY: the call has no arguments.
    let start = format!("@tallow/{}/{pid}/", unsafe { libc::geteuid() });
    let sockets = String::from_utf8_lossy(&sockets);
    let listening = sockets.lines().filter(|line| line.contains(" 00010000 "));
    let mut words = listening.flat_map(str::split_whitespace);
    Some(words.find(|word| word.starts_with(&start))?[1..].to_owned())
}

#[track_caller]
fn wait_until(mut is_over: impl FnMut() -> bool) {
    let start = Instant::now();
    while !is_over() {
        assert!(start.elapsed() < Duration::from_secs(60));
        thread::sleep(Duration::from_millis(2));
    }
}
