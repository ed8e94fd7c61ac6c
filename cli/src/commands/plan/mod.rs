//! `tallow plan`.

mod file;
mod syntax;

use std::num::NonZeroU32;
use std::path::PathBuf;

use anyhow::Context;
use serde::Serialize;
use tallow::plan::{BudgetError, Budgets, Plan, PlanError, Resources};
use tallow::{Device, Size};

use super::Status;
use crate::cards;
use crate::output::{BAD, Output};
use file::PlanFile;

const EXAMPLES: &str = r#"Examples:
  tallow plan job.toml
  tallow plan job.toml --device 24GiB --host 50% --json

A plan file:
  version = 1

  [[stages]]
  name = "layer"
  repeat = 32
  fixed = "400MiB"      # whatever the batch
  per_item = "24MiB"    # for each item of a batch
  items = 512
  kept = "1.5GiB"       # left for later"#;

/// Choose batch sizes, and where a job's data waits, to fit the memory at hand
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// The job, in TOML or JSON; `-` reads standard input
    file: PathBuf,

    /// The budget of each device [default: the file's, else free memory less a margin]
    #[arg(long, value_name = "SIZE", allow_hyphen_values = true)]
    device: Option<Size>,

    /// The host budget [default: the file's, else 90% of the available memory]
    #[arg(long, value_name = "SIZE", allow_hyphen_values = true)]
    host: Option<Size>,

    /// The disk budget [default: the file's, else 95% of the scratch folder's free space]
    #[arg(long, value_name = "SIZE", allow_hyphen_values = true)]
    disk: Option<Size>,

    /// How many devices share the job [default: the file's, else 1]
    #[arg(long, value_name = "COUNT")]
    devices: Option<NonZeroU32>,

    /// The folder for spill files [default: the file's, else TMPDIR or /var/tmp]
    #[arg(long, value_name = "FOLDER")]
    scratch: Option<PathBuf>,
}

#[derive(Serialize)]
struct Answer<'a> {
    version: u64,
    fits: bool,
    #[serde(flatten)]
    outcome: Outcome<'a>,
}

#[derive(Serialize)]
#[serde(untagged)]
enum Outcome<'a> {
    Fits(&'a Plan),
    DoesNotFit {
        error: String,
        shortfall: &'a PlanError,
        budgets: &'a Budgets,
    },
}

pub fn run(args: Args, output: &Output) -> anyhow::Result<Status> {
    let in_file = || format!("cannot use the plan file {:?}", args.file);
    let mut file = PlanFile::read(&args.file).with_context(in_file)?;
    let given = std::mem::take(&mut file.budgets);
    let job = file.into_job().with_context(in_file)?;
    let budgets = budgets(&resources(args, given))?;

    let answer = |fits, outcome| Answer {
        version: file::VERSION,
        fits,
        outcome,
    };
    let plan = job.plan(&budgets);
    match &plan {
        Ok(plan) => {
            output.result(&answer(true, Outcome::Fits(plan)), plan)?;
            Ok(Status::Done)
        }
        Err(shortfall) => {
            let outcome = Outcome::DoesNotFit {
                error: shortfall.to_string(),
                shortfall,
                budgets: &budgets,
            };
            let text = format_args!("{BAD}Does not fit:{BAD:#} {shortfall}");
            output.result(&answer(false, outcome), text)?;
            Ok(Status::Failed)
        }
    }
}

/// Starts the driver only if there is no doing without it.
fn budgets(resources: &Resources) -> anyhow::Result<Budgets> {
    let unmeasured = match resources.budgets(&[]) {
        Err(error @ BudgetError::NoCard) => error,
        budgets => return Ok(budgets?),
    };
    let cards = cards::all().and_then(|all| all.iter().map(Device::as_card).collect());
    let cards: Vec<_> = cards.context(unmeasured)?;
    Ok(resources.budgets(&cards)?)
}

/// Options win over the file.
fn resources(args: Args, file: file::GivenBudgets) -> Resources {
    let devices = args.devices.or(file.devices);
    let mut resources = Resources::new().devices(devices.unwrap_or(NonZeroU32::MIN));
    if let Some(size) = args.device.or(file.device) {
        resources = resources.device(size);
    }
    if let Some(size) = args.host.or(file.host) {
        resources = resources.host(size);
    }
    if let Some(size) = args.disk.or(file.disk) {
        resources = resources.disk(size);
    }
    if let Some(folder) = args.scratch.or(file.scratch) {
        resources = resources.scratch(folder);
    }
    if let Some(unified) = file.unified {
        resources = resources.unified(unified);
    }
    resources
}
