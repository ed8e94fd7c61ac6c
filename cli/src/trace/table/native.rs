//! Plain traces, and tallow's recordings, which add columns and kinds of row to them.

use std::io::BufRead;

use anyhow::{Result, bail};
use foldhash::HashMap;

use super::columns::Column;
use super::header::Header;
use super::row::Row;
use super::rows::Rows;
use crate::trace::builder::{Builder, Request};
use crate::trace::owners::{Frame, FrameId, StackId};
use crate::trace::{OwnerId, Owners, limits};

pub fn read(header: &Header, rows: Rows<'_, impl BufRead>, builder: &mut Builder) -> Result<()> {
    let mut reader = Reader {
        op: header.column("op"),
        id: header.column("id"),
        bytes: header.column("bytes"),
        stream: header.column("stream"),
        device: header.column("device"),
        address: header.column("address"),
        time_us: header.column("time_us"),
        available: header.column("available"),
        pool: header.column("pool"),
        stack: header.column("stack"),
        label: header.column("label"),
        stacks: HashMap::default(),
    };
    rows.for_each(builder, |row, builder| reader.take(row, builder))
}

struct Reader {
    op: Column,
    id: Column,
    bytes: Column,
    stream: Column,
    device: Column,
    address: Column,
    time_us: Column,
    available: Column,
    pool: Column,
    stack: Column,
    label: Column,
    stacks: HashMap<u64, Stack>,
}

#[derive(Default)]
struct Stack {
    frames: Vec<FrameId>,
    /// Set at the first use, by which time every frame has been given.
    id: Option<StackId>,
}

impl Reader {
    fn take(&mut self, row: &Row<'_>, builder: &mut Builder) -> Result<()> {
        let is = |op: &str| row.bytes(self.op).eq_ignore_ascii_case(op.as_bytes());
        if is("frame") {
            return self.take_frame(row, &mut builder.owners);
        }
        let mut owner = self.owner(row, &mut builder.owners)?;
        let is = |op: &str| row.bytes(self.op).eq_ignore_ascii_case(op.as_bytes());
        if is("d") {
            owner = builder.owners.by_driver(owner);
        }
        let or_zero = |column| row.optional_number(column).map(Option::unwrap_or_default);
        // Without the column there is one stream; with it, an empty field is a lost value.
        let stream = || self.stream.index.map_or(Ok(0), |_| row.number(self.stream));
        let history = builder.history(or_zero(self.device)?)?;
        if let Some(time_us) = row.optional_number(self.time_us)? {
            history.set_time(time_us);
        }
        let request = || -> Result<Request> {
            Ok(Request {
                key: row.number(self.id)?,
                bytes: row.number(self.bytes)?,
                address: or_zero(self.address)?,
                stream: 0,
                owner,
            })
        };
        if is("a") {
            let request = request()?;
            history.allocate(Request {
                stream: stream()?,
                ..request
            })
        } else if is("d") {
            history.allocate_by_driver(request()?)
        } else if is("f") {
            history.free(row.number(self.id)?, row.optional_number(self.stream)?)
        } else if is("s") {
            history.wait(stream()?)
        } else if is("map") {
            history.map(row.number(self.address)?, row.number(self.bytes)?)
        } else if is("unmap") {
            history.unmap(row.number(self.address)?, row.number(self.bytes)?)
        } else if is("oom") {
            history.out_of_memory(row.number(self.bytes)?, or_zero(self.available)?, owner)
        } else {
            bail!(
                "`op` is {}, which is none of a, d, f, s, map, unmap, oom and frame",
                row.quoted(self.op)
            )
        }
    }

    fn take_frame(&mut self, row: &Row<'_>, owners: &mut Owners) -> Result<()> {
        let stack = self.stacks.entry(row.number(self.stack)?).or_default();
        if stack.frames.len() < limits::FRAMES {
            stack
                .frames
                .push(owners.add_frame(parse_frame(row.text(self.label)?)));
        }
        Ok(())
    }

    fn owner(&mut self, row: &Row<'_>, owners: &mut Owners) -> Result<OwnerId> {
        let (label, pool) = (row.text(self.label)?, row.text(self.pool)?);
        let stack = match row.optional_number(self.stack)? {
            None if label.is_empty() && pool.is_empty() => return Ok(OwnerId::default()),
            None => StackId::default(),
            Some(number) => {
                let Some(Stack { frames, id }) = self.stacks.get_mut(&number) else {
                    bail!("stack {number} is used before any `frame` row gives it");
                };
                *id.get_or_insert_with(|| owners.add_stack(frames.iter().copied()))
            }
        };
        Ok(owners.add(label, pool, stack))
    }
}

/// Reads `FUNCTION at FILE:LINE`, or a function alone.
fn parse_frame(text: &str) -> Frame<'_> {
    let located = || {
        let (function, place) = text.split_once(" at ")?;
        let (file, line) = place.rsplit_once(':')?;
        Some(Frame {
            function,
            file,
            line: line.parse().ok()?,
        })
    };
    located().unwrap_or(Frame {
        function: text,
        file: "",
        line: 0,
    })
}
