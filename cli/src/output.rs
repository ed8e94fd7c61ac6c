//! The one way to print. Results go to standard output and all else to standard error. Styles are
//! dropped unless the stream is a terminal and `NO_COLOR` is unset, and a closed pipe is no error.

use std::fmt::Display;
use std::io::{self, Write};
use std::process::ExitCode;

use anstyle::{AnsiColor, Style};
use anyhow::Context;
use comfy_table::{CellAlignment, Table, presets};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use serde::Serialize;
use serde_json::json;

/// For a bad verdict, as in `format!("{BAD}does not fit{BAD:#}")`.
pub const BAD: Style = AnsiColor::Red.on_default().bold();

/// For a good verdict.
pub const GOOD: Style = AnsiColor::Green.on_default().bold();

const WARNING: Style = AnsiColor::Yellow.on_default().bold();

/// The program's exit status.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Status {
    /// The command did its job.
    Done = 0,
    /// The work did not fit, a check failed, or a process did not answer.
    Failed = 1,
    /// An argument or a file could not be used.
    BadInput = 2,
}

impl From<Status> for ExitCode {
    fn from(status: Status) -> Self {
        Self::from(status as u8)
    }
}

/// Prints for people, or for programs under `--json`.
pub struct Output {
    json: bool,
}

impl Output {
    pub fn new(json: bool) -> Self {
        Self { json }
    }

    /// Whether standard output must be kept for the one JSON object.
    pub fn is_json(&self) -> bool {
        self.json
    }

    /// Prints a command's result: `object` under `--json`, else `text`. Call it once.
    pub fn result(&self, object: &impl Serialize, text: impl Display) -> anyhow::Result<()> {
        let text = if self.json {
            serde_json::to_string(object)?
        } else {
            text.to_string()
        };
        let mut stdout = anstream::stdout().lock();
        match writeln!(stdout, "{}", text.trim_end()).and_then(|()| stdout.flush()) {
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
            result => result.context("cannot write to standard output"),
        }
    }

    /// Tells the user something that is not part of the result.
    pub fn note(&self, text: impl Display) {
        // A failure of standard error cannot be reported anywhere.
        let _ = writeln!(anstream::stderr(), "{text}");
    }

    /// Tells the user of something that was left out or assumed.
    pub fn warning(&self, text: impl Display) {
        self.note(format_args!("{WARNING}warning:{WARNING:#} {text}"));
    }

    /// A progress bar, drawn only on a terminal and wiped when it is dropped.
    pub fn progress(&self, task: &'static str, length: Option<u64>) -> ProgressBar {
        let (bar, template) = match length {
            Some(length) => (ProgressBar::new(length), "{msg:>10} {bar:40} {percent:>3}%"),
            None => (ProgressBar::no_length(), "{msg:>10} {spinner}"),
        };
        let style = ProgressStyle::with_template(template).expect("the templates are valid");
        bar.with_style(style)
            .with_message(task)
            .with_finish(ProgressFinish::AndClear)
    }

    /// Prints the error that ended a command, with its causes.
    pub fn error(&self, error: &anyhow::Error) {
        let message = format!("{error:#}");
        self.note(format_args!("{BAD}error:{BAD:#} {message}"));
        self.error_object(&message);
    }

    /// Keeps the promise of one JSON object when there is no result.
    pub fn error_object(&self, message: &str) {
        if self.json {
            // The message has gone to standard error already.
            let _ = self.result(&json!({ "error": message }), "");
        }
    }
}

/// A table without lines, whose columns at the indices `figures` are set to the right.
pub fn table<const N: usize>(header: [&str; N], figures: &[usize]) -> Table {
    let mut table = Table::new();
    table.load_style(presets::NOTHING).set_header(header);
    for (index, column) in table.column_iter_mut().enumerate() {
        column.set_padding((0, 2));
        if figures.contains(&index) {
            column.set_cell_alignment(CellAlignment::Right);
        }
    }
    table
}
