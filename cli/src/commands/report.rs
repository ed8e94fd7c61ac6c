//! `tallow report`.

use std::fmt::Write;
use std::path::PathBuf;

use serde_json::json;
use tallow::Bytes;

use super::Status;
use crate::files;
use crate::html::Document;
use crate::output::Output;
use crate::replay;
use crate::trace_file::TraceFile;

const EXAMPLES: &str = "\
Examples:
  TALLOW_CONF=trace:run.csv ./my-server
  tallow report run.csv -o run.html
  tallow report snapshot.pickle -o snapshot.html";

const PRINTED_OWNERS: usize = 5;

/// Draw a trace as one self-contained web page
///
/// The page shows live and reserved memory over the run, the address map and the owners at the
/// peak, sizes and reuse. A trace that does not record reserved memory is replayed on a simulated
/// card first, and the page says so.
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    #[command(flatten)]
    trace: TraceFile,

    /// The page to write
    #[arg(short, long, value_name = "FILE.html")]
    output: PathBuf,
}

pub fn run(args: Args, output: &Output) -> anyhow::Result<Status> {
    args.trace.check_destination(&args.output)?;
    let mut trace = args.trace.read(output)?;
    let is_simulated = replay::ensure_layout(&mut trace, output)?;
    let document = Document::new(args.trace.name(), &trace, is_simulated);
    let html = document.to_html()?;
    files::write(&args.output, |file| file.write_all(html.as_bytes()))?;

    let simulated = if is_simulated {
        " on a simulated card"
    } else {
        ""
    };
    let mut text = format!(
        "Peak live {}, peak reserved {}{simulated}. At the peak:\n",
        Bytes(document.peak_live),
        Bytes(document.peak_reserved)
    );
    for owner in document.owners_at_peak.iter().take(PRINTED_OWNERS) {
        writeln!(text, "  {:>10}  {:?}", Bytes(owner.bytes), owner.name)?;
    }
    write!(text, "Wrote {:?}", args.output)?;
    let owners = document
        .owners_at_peak
        .iter()
        .map(|owner| json!({ "name": owner.name, "bytes": owner.bytes, "blocks": owner.blocks }));
    let object = json!({
        "output": args.output.to_string_lossy(),
        "ops": document.ops,
        "peak_live": document.peak_live,
        "peak_reserved": document.peak_reserved,
        "simulated": is_simulated,
        "owners_at_peak": owners.collect::<Vec<_>>(),
    });
    output.result(&object, text)?;
    Ok(Status::Done)
}
