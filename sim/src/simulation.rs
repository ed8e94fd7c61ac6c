//! Runs commands on the simulated driver.

use std::env;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::Command;

use tempfile::TempDir;

use crate::{Error, Report, Settings, libraries};

const SEARCH_PATH: &str = "LD_LIBRARY_PATH";
const JOURNAL: &str = "journal";

/// The libraries, settings and journal of one run, which may have many processes.
///
/// Each process gets cards of its own, unless they are [shared](Settings::shared).
#[derive(Debug)]
pub struct Simulation {
    settings: Settings,
    libraries: PathBuf,
    /// Holds the journal, and what lies beside it.
    folder: TempDir,
}

impl Simulation {
    /// Writes the libraries if need be, and starts a journal in place of any that `settings` name.
    ///
    /// # Errors
    /// If the settings are impossible, or the files cannot be written.
    pub fn new(settings: &Settings) -> Result<Self, Error> {
        settings.check().map_err(Error::Settings)?;
        let folder = TempDir::new().map_err(Error::file(&env::temp_dir()))?;
        Ok(Self {
            settings: settings.clone().journal(folder.path().join(JOURNAL)),
            libraries: libraries()?,
            folder,
        })
    }

    /// The folder with `libcuda.so.1` and the stand-ins.
    pub fn libraries(&self) -> &Path {
        &self.libraries
    }

    /// Gives a command the settings, and puts the libraries first in its `LD_LIBRARY_PATH`.
    pub fn apply<'a>(&self, command: &'a mut Command) -> &'a mut Command {
        let rest = match command.get_envs().find(|(name, _)| *name == SEARCH_PATH) {
            Some((_, own)) => own.map(OsString::from),
            None => env::var_os(SEARCH_PATH),
        };
        let mut path = OsString::from(&self.libraries);
        if let Some(rest) = rest.filter(|rest| !rest.is_empty()) {
            path.push(":");
            path.push(rest);
        }
        command.env(SEARCH_PATH, path).envs(self.settings.env())
    }

    /// What the driver saw in the processes that have ended.
    ///
    /// # Errors
    /// If the journal cannot be read.
    pub fn report(&self) -> Result<Report, Error> {
        let mut report = Report::read(&self.folder.path().join(JOURNAL))?;
        let cards = self.settings.cards.len().max(report.peak_bytes.len());
        report.peak_bytes.resize(cards, 0);
        Ok(report)
    }
}
