//! `tallow export`.

use std::path::PathBuf;

use serde_json::json;

use super::Status;
use crate::files;
use crate::output::Output;
use crate::replay;
use crate::trace::{perfetto, pytorch};
use crate::trace_file::TraceFile;

const EXAMPLES: &str = "\
Examples:
  tallow export run.csv --format pytorch -o run.pickle
  tallow export run.csv --format perfetto -o run.json";

/// Convert a trace for PyTorch's memory viewer or for Perfetto
///
/// A trace that does not record reserved memory is replayed on a simulated card first, which gives
/// its blocks their addresses.
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    #[command(flatten)]
    trace: TraceFile,

    /// The kind of file to write
    #[arg(short, long)]
    format: Format,

    /// The file to write
    #[arg(short, long, value_name = "FILE")]
    output: PathBuf,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Format {
    /// A PyTorch memory snapshot: a pickle, or JSON if the file's name ends in .json
    Pytorch,
    /// The same snapshot as JSON, whatever the file's name
    PytorchJson,
    /// Chrome trace events, for Perfetto
    Perfetto,
}

pub fn run(args: Args, output: &Output) -> anyhow::Result<Status> {
    args.trace.check_destination(&args.output)?;
    let mut trace = args.trace.read(output)?;
    let is_simulated = replay::ensure_layout(&mut trace, output)?;
    let is_named_json = args
        .output
        .extension()
        .is_some_and(|extension| extension.eq_ignore_ascii_case("json"));
    files::write(&args.output, |file| match args.format {
        Format::Pytorch if !is_named_json => pytorch::write_pickle(&trace, file),
        Format::Pytorch | Format::PytorchJson => pytorch::write_json(&trace, file),
        Format::Perfetto => perfetto::write(&trace, file),
    })?;

    let viewer = match args.format {
        Format::Pytorch | Format::PytorchJson => "https://pytorch.org/memory_viz",
        Format::Perfetto => "https://ui.perfetto.dev",
    };
    let caveat = if is_simulated {
        "Addresses and reserved memory are from a replay on a simulated card.\n"
    } else {
        ""
    };
    let object = json!({
        "output": args.output.to_string_lossy(),
        "ops": trace.ops(),
        "peak_live": trace.peak().level.live,
        "simulated": is_simulated,
    });
    output.result(
        &object,
        format_args!("{caveat}Wrote {:?}; open it at {viewer}", args.output),
    )?;
    Ok(Status::Done)
}
