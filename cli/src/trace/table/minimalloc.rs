//! minimalloc's tables, which give each buffer's size and lifetime.

use std::io::BufRead;

use anyhow::{Result, ensure};

use super::header::Header;
use super::rows::Rows;
use crate::trace::OwnerId;
use crate::trace::builder::{Builder, Request, check_count, check_extent};
use crate::trace::owners::StackId;

/// In the order of things that happen at the same time: a lifetime excludes its end.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Edge {
    End,
    Start,
}

pub fn read(header: &Header, rows: Rows<'_, impl BufRead>, builder: &mut Builder) -> Result<()> {
    let [id, lower, upper, size, gaps] =
        ["id", "lower", "upper", "size", "gaps"].map(|name| header.column(name));

    let mut buffers: Vec<(u64, OwnerId)> = Vec::new();
    let mut edges = Vec::new();
    let mut has_gaps = false;
    rows.for_each(builder, |row, builder| {
        if row.bytes(id).eq_ignore_ascii_case(b"total") {
            builder
                .warnings
                .push("the row named Total is taken for a sum and left out".into());
            return Ok(());
        }
        let start = row.signed_number(lower)?;
        // Unlike `upper`, `end` is the last moment of a buffer's life.
        let end = row.signed_number(upper)? + i128::from(upper.name == "end");
        let bytes = row.number(size)?;
        ensure!(start <= end, "`{}` is before `{}`", upper.name, lower.name);
        check_extent(0, bytes)?;
        check_count(edges.len())?;
        has_gaps |= !row.bytes(gaps).is_empty();
        if start < end {
            // A name says something about a buffer; a serial number does not.
            let name = row.text(id)?;
            let label = if name.contains(char::is_alphabetic) {
                name
            } else {
                ""
            };
            edges.extend([
                (start, Edge::Start, buffers.len()),
                (end, Edge::End, buffers.len()),
            ]);
            buffers.push((bytes, builder.owners.add(label, "", StackId::default())));
        }
        Ok(())
    })?;
    if has_gaps {
        builder
            .warnings
            .push("buffers are taken to be live during their `gaps`".into());
    }

    edges.sort_unstable();
    let history = builder.history(0)?;
    for (_, edge, buffer) in edges {
        let (key, (bytes, owner)) = (buffer as u64, buffers[buffer]);
        match edge {
            Edge::Start => history.allocate(Request {
                key,
                bytes,
                owner,
                ..Request::default()
            })?,
            Edge::End => history.free(key, None)?,
        }
    }
    Ok(())
}
