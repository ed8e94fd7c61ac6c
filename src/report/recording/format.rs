//! Version 2 of the recording format, which `docs/traces.md` describes.

use std::collections::HashSet;
use std::fmt;
use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::ops::Range;
use std::sync::Arc;

use crate::report::Label;
use crate::report::labels::printable;
use crate::stacks::Stack;

const COLUMNS: &str = "op,id,bytes,stream,device,address,time_us,available,pool,stack,label";

/// Makes a spreadsheet take a field for text. Readers remove it.
const TEXT_MARK: char = '\'';

/// The first words of every version's files.
pub(super) const MAGIC: &str = "# tallow trace";

/// What a file starts with. It names the `tallow run` that the process belongs to, if any.
pub(super) fn header(run: Option<u64>) -> String {
    let run = run.map(|run| format!(" run {run}")).unwrap_or_default();
    format!("{MAGIC} 2{run}\n{COLUMNS}\n")
}

#[derive(Clone)]
pub(super) struct Row {
    pub(super) device: usize,
    pub(super) time_us: u64,
    pub(super) entry: Entry,
}

#[derive(Clone)]
pub(super) enum Entry {
    Allocate {
        id: u64,
        bytes: u64,
        /// `None`, here and in the free, for a block that the driver has served.
        stream: Option<u64>,
        address: u64,
        owner: Owner,
    },
    Free {
        id: u64,
        stream: Option<u64>,
    },
    Wait {
        stream: u64,
    },
    Map(Range<u64>),
    Unmap(Range<u64>),
    OutOfMemory {
        bytes: u64,
        available: u64,
        owner: Owner,
    },
}

#[derive(Clone)]
pub(super) struct Owner {
    pub(super) label: Label,
    /// `None` for the default pool.
    pub(super) pool: Option<Arc<str>>,
    pub(super) stack: Option<Arc<Stack>>,
}

pub(super) struct Writer {
    file: BufWriter<File>,
    /// The stacks whose frames are in the file.
    stacks: HashSet<usize>,
    /// The lines of one row, which are written wholly or not at all.
    lines: Vec<u8>,
    bytes: u64,
    max_bytes: u64,
}

impl Writer {
    pub(super) fn new(mut file: File, run: Option<u64>) -> io::Result<Self> {
        let header = header(run);
        file.write_all(header.as_bytes())?;
        Ok(Self {
            file: BufWriter::with_capacity(32 << 10, file),
            stacks: HashSet::new(),
            lines: Vec::new(),
            bytes: header.len() as u64,
            max_bytes: u64::MAX,
        })
    }

    pub(super) fn up_to(self, max_bytes: u64) -> Self {
        Self { max_bytes, ..self }
    }

    /// Says whether the file had room for it.
    pub(super) fn row(&mut self, row: &Row) -> io::Result<bool> {
        self.lines.clear();
        self.compose(row)?;
        self.bytes += self.lines.len() as u64;
        if self.bytes > self.max_bytes {
            return Ok(false);
        }
        self.file.write_all(&self.lines).map(|()| true)
    }

    fn compose(&mut self, row: &Row) -> io::Result<()> {
        let Row {
            device,
            time_us: time,
            entry,
        } = row;
        if let Entry::Allocate {
            owner: Owner {
                stack: Some(stack), ..
            },
            ..
        } = entry
            && self.stacks.insert(stack.id())
        {
            for frame in stack.frames() {
                writeln!(self.lines, "frame,,,,,,,,,{},{}", stack.id(), Field(frame))?;
            }
        }
        let file = &mut self.lines;
        match entry {
            Entry::Allocate {
                id,
                bytes,
                stream,
                address,
                owner,
            } => {
                let (op, stream) = (if stream.is_some() { 'a' } else { 'd' }, Blank(*stream));
                writeln!(
                    file,
                    "{op},{id},{bytes},{stream},{device},{address:#x},{time},,{owner}"
                )
            }
            Entry::Free { id, stream } => {
                writeln!(file, "f,{id},,{},{device},,{time},,,,", Blank(*stream))
            }
            Entry::Wait { stream } => writeln!(file, "s,,,{stream},{device},,{time},,,,"),
            Entry::Map(page) | Entry::Unmap(page) => {
                let op = if matches!(entry, Entry::Map(_)) {
                    "map"
                } else {
                    "unmap"
                };
                let (address, bytes) = (page.start, page.end - page.start);
                writeln!(file, "{op},,{bytes},,{device},{address:#x},{time},,,,")
            }
            Entry::OutOfMemory {
                bytes,
                available,
                owner,
            } => writeln!(file, "oom,,{bytes},,{device},,{time},{available},{owner}"),
        }
    }

    pub(super) fn flush(&mut self) -> io::Result<()> {
        self.file.flush()
    }
}

/// The last three columns.
impl fmt::Display for Owner {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{},", Field(self.pool.as_deref().unwrap_or_default()))?;
        if let Some(stack) = self
            .stack
            .as_ref()
            .filter(|stack| !stack.frames().is_empty())
        {
            write!(f, "{}", stack.id())?;
        }
        write!(
            f,
            ",{}",
            Field(self.label.path().as_deref().unwrap_or_default())
        )
    }
}

/// A number, or an empty field.
struct Blank(Option<u64>);

impl fmt::Display for Blank {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.map_or(Ok(()), |number| number.fmt(f))
    }
}

/// Text as one field, on one line, that no spreadsheet takes for a formula.
struct Field<'a>(&'a str);

impl fmt::Display for Field<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut text = printable(self.0);
        if text.starts_with(['=', '+', '-', '@', ' ', TEXT_MARK]) {
            text.to_mut().insert(0, TEXT_MARK);
        }
        if text.contains([',', '"']) {
            write!(f, "\"{}\"", text.replace('"', "\"\""))
        } else {
            f.write_str(&text)
        }
    }
}
