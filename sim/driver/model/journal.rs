//! Writes what a process did, as lines of tab-separated fields that start with its id.
//!
//! Several processes append to one file. Violations and peaks go there at once, so that they
//! outlive a crash or a Ctrl-C.

use std::fmt::{Display, Write as _};
use std::fs::OpenOptions;
use std::io::{Write as _, stderr};
use std::path::PathBuf;
use std::process;

use super::{Driver, thread};
use crate::protocol::Rule;

/// One bug can break a rule millions of times, and the first few times say all there is to say.
const MAX_VIOLATIONS: usize = 100;

pub struct Journal {
    path: Option<PathBuf>,
    violations: Vec<String>,
    /// Oldest first. Only the first is in the file.
    refusals: Vec<Refusal>,
    pub unknown_launches: u64,
}

#[derive(Clone, Copy, PartialEq, Eq)]
struct Refusal {
    /// The card and the bytes.
    request: Option<(usize, u64)>,
    /// The thread that the driver has just refused, whose allocator may yet make that good.
    pending: Option<u64>,
}

impl Refusal {
    fn line(&self) -> String {
        let request = self.request.map(|(card, bytes)| format!("{card}\t{bytes}"));
        format!(
            "{}\trefused\t{}\n",
            process::id(),
            request.as_deref().unwrap_or("\t")
        )
    }
}

impl Journal {
    pub fn new(path: Option<PathBuf>) -> Self {
        Self {
            path,
            violations: Vec::new(),
            refusals: Vec::new(),
            unknown_launches: 0,
        }
    }

    pub fn violation(&mut self, rule: Rule, message: impl Display) {
        if self.violations.len() < MAX_VIOLATIONS {
            let (id, rule) = (process::id(), rule.name());
            let line = format!("{id}\tviolation\t{rule}\t{message}\n");
            let _ = writeln!(stderr(), "simulated driver: {rule}: {message}");
            self.append(&line);
            self.violations.push(line);
        }
    }

    /// Withdraws the violations so far, which a test expected.
    pub fn clear_violations(&mut self) {
        self.violations.clear();
        self.append(&format!("{}\tcleared\n", process::id()));
    }

    pub fn peak(&self, card: usize, bytes: u64) {
        if self.path.is_some() {
            self.append(&format!("{}\tpeak\t{card}\t{bytes}\n", process::id()));
        }
    }

    /// Notes a refusal by the driver, which the thread's allocator may [withdraw](Self::withdraw).
    pub fn refuse(&mut self, card: usize, bytes: u64) {
        self.add_refusal(Some((card, bytes)), Some(thread::id()));
    }

    /// Notes a refusal that an allocator has passed on to the program.
    pub fn confirm(&mut self, request: Option<(usize, u64)>) {
        self.add_refusal(request, None);
    }

    /// Forgets this thread's latest refusal by the driver, which went to an allocator.
    pub fn withdraw(&mut self) {
        let own = |refusal: &Refusal| refusal.pending == Some(thread::id());
        if let Some(index) = self.refusals.iter().position(own) {
            self.refusals.remove(index);
            if index == 0 {
                let next = self.refusals.first().map(Refusal::line).unwrap_or_default();
                self.append(&format!("{}\twithdrawn\n{next}", process::id()));
            }
        }
    }

    fn add_refusal(&mut self, request: Option<(usize, u64)>, pending: Option<u64>) {
        // The thread has gone on, so its earlier refusal can no longer be withdrawn. Once one is final,
        // later ones need not be kept.
        for earlier in &mut self.refusals {
            earlier.pending.take_if(|thread| *thread == thread::id());
        }
        if self
            .refusals
            .iter()
            .all(|earlier| earlier.pending.is_some())
        {
            self.refusals.push(Refusal { request, pending });
            if let [first] = self.refusals[..] {
                self.append(&first.line());
            }
        }
    }

    /// Appends in one write, which keeps the lines of different processes apart.
    pub fn append(&self, lines: &str) {
        let Some(path) = &self.path else { return };
        let file = OpenOptions::new().create(true).append(true).open(path);
        if let Err(error) = file.and_then(|mut file| file.write_all(lines.as_bytes())) {
            let path = path.display();
            let _ = writeln!(stderr(), "simulated driver: cannot write {path}: {error}");
        }
    }
}

impl Driver {
    /// The lines that a process writes when it exits.
    pub fn figures(&self) -> String {
        let id = process::id();
        let mut lines = format!(
            "{id}\tunknown-launches\t{}\n",
            self.journal.unknown_launches
        );
        for card in &self.cards {
            let _ = writeln!(lines, "{id}\tpeak\t{}\t{}", card.number, card.peak);
        }
        for (name, count) in self.calls.counts() {
            let _ = writeln!(lines, "{id}\tcalls\t{name}\t{count}");
        }
        lines
    }

    /// The whole journal that this process would leave if it exited now.
    pub fn snapshot(&self) -> String {
        let refusal = self.journal.refusals.first().map(Refusal::line);
        self.journal.violations.concat() + &self.figures() + &refusal.unwrap_or_default()
    }
}
