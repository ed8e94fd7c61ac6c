//! `tallow sim`.

mod toolkit;
mod verdict;

use std::fs;
use std::os::unix::process::CommandExt;
use std::process::Command;

use tempfile::TempDir;

use crate::support::tallow;

/// A folder to work in, with a cache of its own.
struct Folder(TempDir);

impl Folder {
    fn with(files: &[(&str, &str)]) -> Self {
        let folder = tempfile::Builder::new().prefix("a folder ").tempdir();
        let folder = folder.unwrap();
        for (name, text) in files {
            fs::write(folder.path().join(name), text).unwrap();
        }
        Self(folder)
    }

    /// `tallow sim OPTIONS -- sh -c SCRIPT`, in a process group of its own.
    fn sim(&self, options: &str, script: &str) -> Command {
        let mut command = tallow(["sim"]);
        command.args(options.split_whitespace());
        command.args(["--", "sh", "-ec", script]);
        command.env("XDG_CACHE_HOME", self.0.path().join("cache"));
        command.current_dir(&self.0).process_group(0);
        command
    }

    fn read(&self, name: &str) -> String {
        fs::read_to_string(self.0.path().join(name)).unwrap()
    }
}
