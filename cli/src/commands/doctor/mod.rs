//! `tallow doctor`.

mod self_test;

use std::fmt;

use anyhow::{Context, Result};
use serde::Serialize;
use tallow::{Bytes, Mode};
use tallow_sim::Sim;
use tallow_sim::cuda::Cuda;

use super::Status;
use crate::driver;
use crate::output::{BAD, GOOD, Output};

const EXAMPLES: &str = "\
Examples:
  tallow doctor
  TALLOW_CONF=limit:90% tallow doctor --json
  tallow sim --gpu 24GiB -- tallow doctor";

// The driver's numbers for a card's attributes.
const COMPUTE_MAJOR: u32 = 75;
const COMPUTE_MINOR: u32 = 76;
const HAS_VIRTUAL_MEMORY: u32 = 102;
const HAS_MEMORY_POOLS: u32 = 115;

/// Check the driver, the cards and the settings, and run a short self-test
///
/// The self-test needs about 100 MiB on each card.
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {}

#[derive(Default, Serialize)]
struct Diagnosis {
    healthy: bool,
    version: &'static str,
    settings: String,
    driver: Option<Driver>,
    devices: Vec<Card>,
    problems: Vec<String>,
}

#[derive(Serialize)]
struct Driver {
    cuda_version: String,
    simulated: bool,
}

#[derive(Serialize)]
struct Card {
    ordinal: usize,
    name: String,
    compute_capability: String,
    total: u64,
    free: u64,
    virtual_memory: bool,
    memory_pools: bool,
    mode: Mode,
    /// What the self-test showed, if it passed.
    self_test: Option<String>,
}

pub fn run(Args {}: Args, output: &Output) -> Result<Status> {
    let mut diagnosis = Diagnosis {
        version: env!("CARGO_PKG_VERSION"),
        settings: driver::settings()?,
        ..Diagnosis::default()
    };
    driver::ignore_settings(&driver::REPORT_SETTINGS);
    if let Err(problem) = diagnosis.examine() {
        diagnosis.problems.push(format!("{problem:#}"));
    }
    diagnosis.healthy = diagnosis.problems.is_empty();
    output.result(&diagnosis, &diagnosis)?;
    Ok(if diagnosis.healthy {
        Status::Done
    } else {
        Status::Failed
    })
}

impl Diagnosis {
    fn examine(&mut self) -> Result<()> {
        tallow::install()?;
        let cuda = driver::hooked(Cuda::open()?);
        let version = cuda.version()?;
        self.driver = Some(Driver {
            cuda_version: format!("{}.{}", version / 1000, version % 1000 / 10),
            simulated: Sim::attach().is_some(),
        });
        let count = tallow::device_count()?;
        anyhow::ensure!(
            count > 0,
            "the driver sees no GPU; check CUDA_VISIBLE_DEVICES, and a container's --gpus"
        );
        for ordinal in 0..count {
            if let Err(problem) = self.examine_card(cuda, ordinal) {
                self.problems.push(format!("GPU {ordinal}: {problem:#}"));
            }
        }
        Ok(())
    }

    fn examine_card(&mut self, cuda: Cuda, ordinal: usize) -> Result<()> {
        cuda.bind(ordinal).context("it cannot be opened")?;
        let device = tallow::device(ordinal)?;
        let info = device.memory_info()?;
        let attribute = |attribute| cuda.attribute(attribute, ordinal);
        let card = self.devices.push_mut(Card {
            ordinal,
            name: cuda.card_name(ordinal)?,
            compute_capability: format!(
                "{}.{}",
                attribute(COMPUTE_MAJOR)?,
                attribute(COMPUTE_MINOR)?
            ),
            total: info.total,
            free: info.free,
            virtual_memory: attribute(HAS_VIRTUAL_MEMORY)? != 0,
            memory_pools: attribute(HAS_MEMORY_POOLS)? != 0,
            mode: device.mode(),
            self_test: None,
        });
        anyhow::ensure!(
            card.memory_pools,
            "it has no stream-ordered allocator, so frameworks make plain allocations, which tallow does not cache"
        );
        card.self_test = Some(self_test::run(cuda, &device).context("the self-test failed")?);
        // Its context would otherwise stay on the card while the others are examined.
        Ok(cuda.release_primary(ordinal)?)
    }
}

impl fmt::Display for Diagnosis {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let yes_or_no = |has| if has { "yes" } else { "no" };
        writeln!(f, "tallow       {}", self.version)?;
        writeln!(
            f,
            "TALLOW_CONF  {}",
            if self.settings.is_empty() {
                "not set"
            } else {
                &self.settings
            }
        )?;
        if let Some(Driver {
            cuda_version,
            simulated,
        }) = &self.driver
        {
            writeln!(
                f,
                "driver       CUDA {cuda_version}{}",
                if *simulated { ", simulated" } else { "" }
            )?;
        }
        for card in &self.devices {
            writeln!(f, "\nGPU {}: {}", card.ordinal, card.name)?;
            writeln!(f, "  compute capability  {}", card.compute_capability)?;
            writeln!(
                f,
                "  memory              {} free of {}",
                Bytes(card.free),
                Bytes(card.total)
            )?;
            writeln!(
                f,
                "  virtual memory      {}",
                yes_or_no(card.virtual_memory)
            )?;
            writeln!(f, "  memory pools        {}", yes_or_no(card.memory_pools))?;
            writeln!(f, "  mode                {}", card.mode)?;
            if let Some(findings) = &card.self_test {
                writeln!(f, "  self-test           passed: {findings}")?;
            }
        }
        writeln!(f)?;
        for problem in &self.problems {
            writeln!(f, "{BAD}problem:{BAD:#} {problem}")?;
        }
        if self.healthy {
            writeln!(f, "{GOOD}No problems found.{GOOD:#}")
        } else {
            Ok(())
        }
    }
}
