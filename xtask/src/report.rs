//! What the simulated driver saw of a run.

use std::ffi::OsStr;
use std::fs;

use anyhow::ensure;
use serde_json::Value;
use xshell::{Cmd, Shell};

/// The report of `tallow sim` on a run in which no rule was broken and every launch was readable.
pub struct Report(Value);

impl Report {
    /// Adds `command` to a `tallow sim` command line and runs it. Also returns what it printed.
    pub fn of(
        sim: Cmd,
        command: impl IntoIterator<Item = impl AsRef<OsStr>>,
    ) -> anyhow::Result<(Self, String)> {
        let scratch = Shell::new()?.create_temp_dir()?;
        let file = scratch.path().join("report.json");
        let sim = sim.arg("--report").arg(&file).arg("--");
        let printed = sim.args(command).read()?;
        let report: Value = serde_json::from_str(&fs::read_to_string(file)?)?;
        ensure!(
            report["violations"].as_array().is_some_and(Vec::is_empty)
                && report["unknown_launches"] == 0,
            "the run was not clean: {report}"
        );
        Ok((Self(report), printed))
    }

    pub fn calls(&self, name: &str) -> u64 {
        self.0["calls"][name].as_u64().unwrap_or(0)
    }

    /// The allocations that the driver served, whether plain or stream-ordered.
    pub fn allocations(&self) -> u64 {
        self.calls("cuMemAlloc_v2") + self.calls("cuMemAllocAsync")
    }

    /// The most memory that was in use on the first card.
    pub fn peak_bytes(&self) -> u64 {
        self.0["peak_bytes"][0].as_u64().unwrap_or(0)
    }
}
