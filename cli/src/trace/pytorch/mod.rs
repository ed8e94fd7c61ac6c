//! PyTorch's memory snapshots, as pickles and as JSON.

mod document;
mod export;
mod import;
mod json;
mod pickle;
mod profiler;
mod unpickle;

use std::io::{self, BufRead, Write};

use anyhow::Result;

use super::Trace;
use super::builder::Builder;

pub(super) fn read_pickle(input: impl BufRead, builder: &mut Builder) -> Result<()> {
    let (document, root) = unpickle::read(input)?;
    import::import(document.at(root), builder)
}

pub(super) fn read_json(mut input: impl BufRead, builder: &mut Builder) -> Result<()> {
    profiler::refuse_by_start(input.fill_buf()?)?;
    let (document, root) = json::read(input)?;
    profiler::refuse(document.at(root))?;
    import::import(document.at(root), builder)
}

/// Writes a snapshot as PyTorch does. The trace must have a layout.
pub fn write_pickle(trace: &Trace, output: impl Write) -> io::Result<()> {
    let (document, root) = export::export(trace);
    pickle::write(document.at(root), output)
}

/// Writes the same snapshot as JSON.
pub fn write_json(trace: &Trace, output: impl Write) -> io::Result<()> {
    let (document, root) = export::export(trace);
    Ok(serde_json::to_writer(output, &document.at(root))?)
}
