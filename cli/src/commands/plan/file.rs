//! The schema of plan files, and its limits.

use std::fs::File;
use std::io::{self, Read};
use std::num::{NonZeroU32, NonZeroU64};
use std::path::{Path, PathBuf};

use anyhow::{Context, bail, ensure};
use encoding_rs_io::DecodeReaderBytes;
use serde::Deserialize;
use serde::de::IgnoredAny;
use tallow::plan::{Job, Stage, Step};
use tallow::{Bytes, Size};

use super::syntax::{ByteCount, count, deserialize};

/// The format of plan files, and of the JSON that the command prints.
pub const VERSION: u64 = 1;

const MAX_FILE_BYTES: u64 = 16 << 20;
const MAX_STEPS: u64 = 1_000_000;
const MAX_NAME_BYTES: usize = 200;

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a plan file")]
pub struct PlanFile {
    #[serde(default, rename = "version")]
    _version: IgnoredAny,
    #[serde(default, deserialize_with = "count")]
    prefetch: Option<usize>,
    #[serde(default, deserialize_with = "count")]
    batch_multiple: Option<NonZeroU64>,
    #[serde(default)]
    pub budgets: GivenBudgets,
    #[serde(default)]
    stages: Vec<StageEntry>,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table of budgets")]
pub struct GivenBudgets {
    pub device: Option<Size>,
    pub host: Option<Size>,
    pub disk: Option<Size>,
    #[serde(default, deserialize_with = "count")]
    pub devices: Option<NonZeroU32>,
    pub unified: Option<bool>,
    pub scratch: Option<PathBuf>,
}

/// A stage with one step may give that step's keys itself. `serde(flatten)` would say so more
/// briefly, but it loses the line numbers of errors and lets unknown keys through.
#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a stage")]
struct StageEntry {
    name: Option<String>,
    #[serde(default, deserialize_with = "count")]
    repeat: Option<NonZeroU32>,
    kept: Option<ByteCount>,
    #[serde(default)]
    steps: Vec<StepEntry>,
    fixed: Option<ByteCount>,
    per_item: Option<ByteCount>,
    #[serde(default, deserialize_with = "count")]
    items: Option<usize>,
    split: Option<bool>,
}

#[derive(Default, PartialEq, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a step")]
struct StepEntry {
    name: Option<String>,
    fixed: Option<ByteCount>,
    per_item: Option<ByteCount>,
    #[serde(default, deserialize_with = "count")]
    items: Option<usize>,
    split: Option<bool>,
}

impl PlanFile {
    pub fn read(path: &Path) -> anyhow::Result<Self> {
        let source: Box<dyn Read> = if path == "-" {
            Box::new(io::stdin())
        } else {
            Box::new(File::open(path)?)
        };
        let mut text = String::new();
        let mut decoded = DecodeReaderBytes::new(source).take(MAX_FILE_BYTES + 1);
        decoded.read_to_string(&mut text)?;
        ensure!(
            text.len() as u64 <= MAX_FILE_BYTES,
            "it is larger than {}; `repeat` shortens a run of like stages",
            Bytes(MAX_FILE_BYTES)
        );
        let mut file = Self::parse(&text.replace("\r\n", "\n").replace('\r', "\n"))?;
        if let (Some(scratch), Some(folder)) = (&mut file.budgets.scratch, path.parent()) {
            *scratch = folder.join(&scratch);
        }
        Ok(file)
    }

    /// The version is read first, so that a newer file is not blamed for keys that are new.
    fn parse(text: &str) -> anyhow::Result<Self> {
        #[derive(Deserialize)]
        #[serde(expecting = "a plan file")]
        struct Header {
            #[serde(default, deserialize_with = "count")]
            version: Option<u64>,
        }
        match deserialize::<Header>(text)?.version.unwrap_or(VERSION) {
            VERSION => deserialize(text),
            other => bail!("it has format version {other}, and this tallow reads {VERSION}"),
        }
    }

    pub fn into_job(self) -> anyhow::Result<Job> {
        ensure!(!self.stages.is_empty(), "it has no `stages`");
        let steps = |stage: &StageEntry| stage.copies() * stage.steps.len().max(1) as u64;
        let steps: u64 = self.stages.iter().map(steps).sum();
        ensure!(
            steps <= MAX_STEPS,
            "it has {steps} steps, and the limit is {MAX_STEPS}"
        );

        let mut stages = Vec::new();
        for (entry, position) in self.stages.into_iter().zip(1..) {
            let expanded = entry.expand_into(&mut stages);
            expanded.with_context(|| format!("stage {position}"))?;
        }
        let mut job = Job::new(stages);
        if let Some(depth) = self.prefetch {
            job = job.prefetch(depth);
        }
        if let Some(multiple) = self.batch_multiple {
            job = job.batch_multiple(multiple);
        }
        Ok(job)
    }
}

impl StageEntry {
    fn copies(&self) -> u64 {
        self.repeat.map_or(1, |copies| copies.get().into())
    }

    fn expand_into(mut self, stages: &mut Vec<Stage>) -> anyhow::Result<()> {
        let copies = self.copies();
        let own_step = StepEntry {
            name: None,
            fixed: self.fixed,
            per_item: self.per_item,
            items: self.items,
            split: self.split,
        };
        if own_step != StepEntry::default() {
            ensure!(
                self.steps.is_empty(),
                "it has `steps`, so `fixed`, `per_item`, `items` and `split` belong in those"
            );
            self.steps.push(own_step);
        }
        let entries = self.steps.into_iter().zip(1..);
        let steps = entries.map(|(entry, position)| entry.into_step(position));
        let steps = steps.collect::<anyhow::Result<Vec<_>>>()?;

        let name = checked(self.name)?;
        for copy in 1..=copies {
            let stage = Stage::new(match &name {
                Some(name) if copies == 1 => name.clone(),
                Some(name) => format!("{name} {copy}"),
                None => format!("stage {}", stages.len() + 1),
            });
            let stage = stage.keeps(self.kept.unwrap_or_default().0);
            stages.push(steps.iter().cloned().fold(stage, Stage::step));
        }
        Ok(())
    }
}

impl StepEntry {
    fn into_step(self, position: u32) -> anyhow::Result<Step> {
        ensure!(
            self.items.is_some() || self.per_item.is_none(),
            "step {position} gives `per_item`, so it needs `items`: how many there are"
        );
        let name = checked(self.name)?.unwrap_or_else(|| format!("step {position}"));
        Ok(Step::new(name)
            .fixed(self.fixed.unwrap_or_default().0)
            .per_item(self.per_item.unwrap_or_default().0)
            .items(self.items.unwrap_or(1))
            .split(self.split.unwrap_or(true)))
    }
}

/// A blank name is no name.
fn checked(name: Option<String>) -> anyhow::Result<Option<String>> {
    let name = name.as_deref().unwrap_or_default().trim();
    ensure!(
        name.len() <= MAX_NAME_BYTES,
        "a name is longer than {MAX_NAME_BYTES} bytes"
    );
    Ok((!name.is_empty()).then(|| name.to_owned()))
}
