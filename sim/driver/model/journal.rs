//! Writes what a process did, as lines of tab-separated fields that start with its id.
//!
//! Several processes append to one file. Violations and peaks go there at once, so that they
//! outlive a crash or a Ctrl-C.

use std::fmt::{Display, Write as _};
use std::fs::OpenOptions;
use std::io::{Write as _, stderr};
use std::path::PathBuf;
use std::process;

use super::Driver;
use crate::protocol::Rule;

/// One bug can break a rule millions of times, and the first few times say all there is to say.
const MAX_VIOLATIONS: usize = 100;

pub struct Journal {
    path: Option<PathBuf>,
    violations: Vec<String>,
    out_of_memory: bool,
    pub unknown_launches: u64,
}

impl Journal {
    pub fn new(path: Option<PathBuf>) -> Self {
        Self {
            path,
            violations: Vec::new(),
            out_of_memory: false,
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

    pub fn out_of_memory(&mut self) {
        if !self.out_of_memory {
            self.out_of_memory = true;
            self.append(&format!("{}\tout-of-memory\n", process::id()));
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
        for (ordinal, card) in self.cards.iter().enumerate() {
            let _ = writeln!(lines, "{id}\tpeak\t{ordinal}\t{}", card.peak);
        }
        for (name, count) in self.calls.counts() {
            let _ = writeln!(lines, "{id}\tcalls\t{name}\t{count}");
        }
        lines
    }

    /// The whole journal that this process would leave if it exited now.
    pub fn snapshot(&self) -> String {
        let mut lines = self.journal.violations.concat() + &self.figures();
        if self.journal.out_of_memory {
            let _ = writeln!(lines, "{}\tout-of-memory", process::id());
        }
        lines
    }
}
