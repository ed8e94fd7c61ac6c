//! The formats that are tables of text, as programs write them and as people save them again.

mod columns;
mod header;
mod minimalloc;
mod native;
mod number;
mod rmm;
mod row;
mod rows;

use std::io::BufRead;

use anyhow::Result;

use super::Format;
use super::builder::Builder;
pub use header::Header;

/// Reads the table that `header` was found in, from the start of the file.
pub fn read(header: &Header, input: impl BufRead, builder: &mut Builder) -> Result<Format> {
    builder.warnings.extend(header.unread_columns());
    let rows = rows::Rows::new(header, input);
    match header.format {
        Format::Rmm => rmm::read(header, rows, builder),
        Format::Minimalloc => minimalloc::read(header, rows, builder),
        _ => native::read(header, rows, builder),
    }?;
    Ok(header.format)
}
