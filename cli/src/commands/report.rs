//! `tallow report`.

use std::fmt::Write;
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::ensure;
use serde_json::{Value, json};
use tallow::Bytes;

use super::Status;
use crate::files;
use crate::html::{self, Document, Share};
use crate::output::Output;
use crate::replay;
use crate::trace::Trace;
use crate::trace_file::TraceFile;

const EXAMPLES: &str = "\
Examples:
  TALLOW_CONF=trace:run.csv ./my-server
  tallow report run.csv -o run.html
  tallow report run.csv --from 10s --to 50s
  tallow report snapshot.pickle -o snapshot.html";

const PRINTED_OWNERS: usize = 5;

/// Sum a trace up, and draw it as one self-contained web page
///
/// It prints the owners at the peak, and of what is still live at the end. The page shows live
/// and reserved memory over the run, the address map and the owners at the peak,
/// sizes and reuse. A trace that does not record reserved memory is replayed on a simulated
/// card first, and the page says so.
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    #[command(flatten)]
    trace: TraceFile,

    /// The page to write
    #[arg(short, long, value_name = "FILE.html")]
    output: Option<PathBuf>,

    /// Of what is still live at the end, list only what was allocated this long after the start, or
    /// later
    #[arg(long, value_name = "TIME", value_parser = humantime::parse_duration)]
    from: Option<Duration>,

    /// And only what was allocated up to this long after the start
    #[arg(long, value_name = "TIME", value_parser = humantime::parse_duration)]
    to: Option<Duration>,
}

pub fn run(args: Args, output: &Output) -> anyhow::Result<Status> {
    (args.output.iter()).try_for_each(|page| args.trace.check_destination(page))?;
    let mut trace = args.trace.read(output)?;
    let stretch = args.stretch(&trace)?;
    let is_simulated = replay::ensure_layout(&mut trace, output)?;
    let document = Document::new(args.trace.name(), &trace, is_simulated);
    let survivors = trace.survivors_from(&stretch);
    let live_at_end = survivors.iter().map(|block| block.bytes).sum();
    let owners_at_end = html::shares(&trace, &survivors);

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
    text += &rows(&document.owners_at_peak);
    let [from, to] = [stretch.start(), stretch.end()].map(|&time| Duration::from_micros(time));
    let part = match args.from.or(args.to) {
        Some(_) => format!(", of what was allocated from {from:.2?} to {to:.2?}"),
        None => String::new(),
    };
    writeln!(text, "Still live at the end{part}: {}", Bytes(live_at_end))?;
    text += &rows(&owners_at_end);
    if let Some(page) = &args.output {
        let html = document.to_html()?;
        files::write(page, |file| file.write_all(html.as_bytes()))?;
        write!(text, "Wrote {page:?}")?;
    }
    let object = json!({
        "output": args.output.as_ref().map(|page| page.to_string_lossy()),
        "ops": document.ops,
        "peak_live": document.peak_live,
        "peak_reserved": document.peak_reserved,
        "simulated": is_simulated,
        "owners_at_peak": objects(&document.owners_at_peak),
        "duration_us": trace.duration_us(),
        "from_us": stretch.start(),
        "to_us": stretch.end(),
        "live_at_end": live_at_end,
        "owners_at_end": objects(&owners_at_end),
    });
    output.result(&object, text)?;
    Ok(Status::Done)
}

impl Args {
    /// In microseconds from the trace's start.
    fn stretch(&self, trace: &Trace) -> anyhow::Result<RangeInclusive<u64>> {
        let length = Duration::from_micros(trace.duration_us());
        let (from, to) = (self.from.unwrap_or_default(), self.to.unwrap_or(length));
        ensure!(
            self.from.or(self.to).is_none() || !length.is_zero(),
            "--from and --to need a trace with times, and this one has none"
        );
        ensure!(
            from <= length,
            "--from is past the trace's end, which is at {length:.2?}"
        );
        ensure!(from <= to, "--from is later than --to");
        Ok(from.as_micros() as u64..=to.min(length).as_micros() as u64)
    }
}

fn rows(owners: &[Share]) -> String {
    let row = |owner: &Share| format!("  {:>10}  {:?}\n", Bytes(owner.bytes), owner.name);
    owners.iter().take(PRINTED_OWNERS).map(row).collect()
}

fn objects(owners: &[Share]) -> Value {
    let object =
        |owner: &Share| json!({ "name": owner.name, "bytes": owner.bytes, "blocks": owner.blocks });
    owners.iter().map(object).collect()
}
