//! Who held each card's memory at its peak, from the traces that the run's processes record.

use std::ffi::OsString;
use std::fs::{self, File};
use std::path::Path;

use anyhow::Context;
use serde::Serialize;
use tempfile::TempDir;

use crate::html::Document;
use crate::trace::{self, Trace};

/// A label, a function of the program's own, a pool, or where there are none, a range of sizes.
#[derive(Serialize)]
pub struct Owner {
    pub name: String,
    pub bytes: u64,
    pub blocks: u64,
}

/// A folder in which each process that uses tallow leaves a trace.
pub struct Recordings(TempDir);

impl Recordings {
    pub fn new() -> anyhow::Result<Self> {
        let folder = tempfile::tempdir().context("cannot make a temporary folder")?;
        Ok(Self(folder))
    }

    /// Asks for the traces. It yields to a trace that the program records for itself.
    pub fn variable(&self) -> (&'static str, OsString) {
        ("TALLOW_SIM_TRACE", self.0.path().join("{pid}.csv").into())
    }

    /// The owners in the process that had most on `card`, largest first.
    pub fn owners_at_peak(&self, card: usize) -> Vec<Owner> {
        let files = fs::read_dir(&self.0).into_iter().flatten().flatten();
        let traces = files.filter_map(|file| read(&file.path(), card));
        let Some(fullest) = traces.max_by_key(|trace| trace.peak().level.live) else {
            return Vec::new();
        };
        let shares = Document::new(String::new(), &fullest, false).owners_at_peak;
        let owners = shares.into_iter().map(|share| Owner {
            name: share.name,
            bytes: share.bytes,
            blocks: share.blocks,
        });
        owners.collect()
    }
}

/// The usual reason for `None` is that the process never used this card.
fn read(path: &Path, card: usize) -> Option<Trace> {
    trace::read(File::open(path).ok()?, Some(card.try_into().ok()?))
        .inspect_err(|error| log::debug!("no owners in {}: {error:#}", path.display()))
        .ok()
}
