//! The trace that a command reads.

use std::fs::{self, File};
use std::io::{self, IsTerminal};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use crate::files::folder_of;
use crate::output::Output;
use crate::trace::{self, Trace};

/// The arguments that name a trace.
#[derive(clap::Args)]
pub struct TraceFile {
    /// A tallow recording, plain trace, PyTorch snapshot, RMM log or minimalloc table, gzipped or
    /// not; `-` is standard input
    #[arg(value_name = "TRACE")]
    path: PathBuf,

    /// The card to take from a file that covers several [default: one that ran out of memory, or
    /// else the busiest]
    #[arg(long, value_name = "ORDINAL")]
    device: Option<u32>,
}

impl TraceFile {
    pub fn read(&self, output: &Output) -> Result<Trace> {
        let trace = self
            .parse(output)
            .with_context(|| format!("cannot read {}", self.description()))?;
        for warning in &trace.warnings {
            output.warning(warning);
        }
        Ok(trace)
    }

    fn parse(&self, output: &Output) -> Result<Trace> {
        if self.is_standard_input() {
            ensure!(
                !io::stdin().is_terminal(),
                "it is a terminal; pipe a trace in, or name a file"
            );
            let progress = output.progress("reading", None);
            return trace::read(progress.wrap_read(io::stdin().lock()), self.device);
        }
        let file = File::open(&self.path)?;
        let length = Some(file.metadata()?.len()).filter(|&length| length > 0);
        trace::read(
            output.progress("reading", length).wrap_read(file),
            self.device,
        )
    }

    fn is_standard_input(&self) -> bool {
        self.path == Path::new("-")
    }

    fn description(&self) -> String {
        if self.is_standard_input() {
            self.name()
        } else {
            format!("{:?}", self.path)
        }
    }

    /// The file's name without its folders.
    pub fn name(&self) -> String {
        match self.path.file_name() {
            Some(name) if !self.is_standard_input() => name.to_string_lossy().into_owned(),
            _ => "standard input".into(),
        }
    }

    /// Refuses a destination that is the trace itself, or that lies in no folder.
    pub fn check_destination(&self, destination: &Path) -> Result<()> {
        let both = fs::canonicalize(&self.path)
            .ok()
            .zip(fs::canonicalize(destination).ok());
        ensure!(
            both.is_none_or(|(trace, destination)| trace != destination),
            "cannot write {destination:?}: it is the trace being read"
        );
        let folder = folder_of(destination);
        ensure!(
            folder.is_dir(),
            "cannot write {destination:?}: there is no folder {folder:?}"
        );
        Ok(())
    }
}
