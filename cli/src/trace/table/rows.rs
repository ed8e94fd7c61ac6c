//! Splits a table into rows, in bounded memory, and knows which line each is on.

use std::io::{self, BufRead};

use anyhow::{Context, Result, bail, ensure};
use csv_core::ReadFieldResult;

use super::header::Header;
use super::row::{Content, Row};
use crate::trace::builder::Builder;
use crate::trace::limits;

/// The rows of data in a table.
pub struct Rows<'a, R> {
    header: &'a Header,
    input: R,
    parser: csv_core::Reader,
    text: Box<[u8]>,
    ends: Box<[usize]>,
    lines: LineCounter,
    /// The input is compressed and broke off.
    is_cut: bool,
}

/// Where a row was found and how it ended.
struct Found {
    line: u64,
    fields: usize,
    has_line_end: bool,
}

impl<'a, R: BufRead> Rows<'a, R> {
    pub fn new(header: &'a Header, input: R) -> Self {
        Self {
            header,
            input,
            parser: csv_core::ReaderBuilder::new()
                .delimiter(header.delimiter)
                .build(),
            text: vec![0; limits::ROW_BYTES].into(),
            ends: vec![0; limits::COLUMNS].into(),
            lines: LineCounter::default(),
            is_cut: false,
        }
    }

    /// Calls `take` for every row that holds data, and adds the line number to its errors.
    ///
    /// A program that crashes leaves half a row at the end of its log. That row is dropped with a
    /// warning; damage anywhere else is an error.
    pub fn for_each(
        mut self,
        builder: &mut Builder,
        mut take: impl FnMut(&Row<'_>, &mut Builder) -> Result<()>,
    ) -> Result<()> {
        let mut preamble = vec![0; self.header.end];
        self.input.read_exact(&mut preamble)?;
        self.lines.advance(&preamble);

        let mut last_data_line = self.lines.current();
        let mut has_warned = false;
        while let Some(found) = self.next(last_data_line)? {
            let row = Row::new(&self.text, &self.ends[..found.fields], self.header);
            let line = found.line;
            match row.content() {
                // Its quote has swallowed the lines that follow.
                Content::Comment if self.lines.current() > line + 1 => {
                    bail!("line {line}: a quote is opened in a comment and not closed on that line")
                }
                Content::Nothing | Content::Comment => continue,
                Content::DataLikeComment if !has_warned => {
                    has_warned = true;
                    builder.warnings.push(format!(
                        "line {line} starts with `#` but has the fields of a row; such lines are read as rows"
                    ));
                }
                Content::Data | Content::DataLikeComment => {}
            }
            last_data_line = line;
            let is_short = found.fields < self.header.names.len();
            if !found.has_line_end && (is_short || self.is_cut) {
                builder.warnings.push(cut_off(line));
                return Ok(());
            }
            match (row.check_width()).and_then(|()| take(&row, builder)) {
                Err(_) if !found.has_line_end && row.ends_early() => {
                    builder.warnings.push(cut_off(line));
                }
                result => result.with_context(|| format!("line {line}"))?,
            }
        }
        if self.is_cut {
            builder.warnings.push(format!(
                "the compressed file is cut off after line {last_data_line}"
            ));
        }
        Ok(())
    }

    fn next(&mut self, last_data_line: u64) -> Result<Option<Found>> {
        let (mut line, mut length, mut fields) = (None, 0, 0);
        let mut is_in_field = false;
        loop {
            let current = self.lines.current();
            ensure!(
                current - last_data_line <= limits::IDLE_LINES,
                "line {last_data_line}: more lines without data follow than the limit of {}",
                limits::IDLE_LINES
            );
            let input = match self.input.fill_buf() {
                Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => {
                    self.is_cut = true;
                    &[]
                }
                result => result.with_context(|| format!("line {current}"))?,
            };
            // The parser would skip empty lines too, but then the row's own line would be lost.
            // And it sees a quote only at the very start of a field.
            let is_padding = |&&byte: &&u8| match byte {
                b'\n' | b'\r' => line.is_none(),
                _ => matches!(byte, b' ' | b'\t') && byte != self.header.delimiter,
            };
            let padding = input.iter().take_while(is_padding).count();
            if !is_in_field && padding > 0 {
                self.lines.advance(&input[..padding]);
                self.input.consume(padding);
                continue;
            }
            let line = *line.get_or_insert(current);
            let (result, read, written) = self.parser.read_field(input, &mut self.text[length..]);
            let has_line_end = !input.is_empty();
            self.lines.advance(&input[..read]);
            self.input.consume(read);
            length += written;
            is_in_field = result == ReadFieldResult::InputEmpty;
            let is_last = match result {
                ReadFieldResult::InputEmpty => continue,
                ReadFieldResult::End => return Ok(None),
                ReadFieldResult::Field { record_end } => record_end,
                ReadFieldResult::OutputFull => bail!(
                    "line {line}: the row is longer than the limit of {} bytes; is a quote left open?",
                    limits::ROW_BYTES
                ),
            };
            ensure!(
                fields < limits::COLUMNS,
                "line {line}: the row has more columns than the limit of {}",
                limits::COLUMNS
            );
            self.ends[fields] = length;
            fields += 1;
            if is_last {
                ensure!(
                    has_line_end || self.lines.current() == line,
                    "line {line}: a quote is opened and never closed"
                );
                return Ok(Some(Found {
                    line,
                    fields,
                    has_line_end,
                }));
            }
        }
    }
}

fn cut_off(line: u64) -> String {
    format!("the file is cut off in line {line}, which is left out")
}

/// Counts lines as an editor does, whether they end in LF, CRLF or CR.
#[derive(Default)]
struct LineCounter {
    ended: u64,
    previous: u8,
}

impl LineCounter {
    fn advance(&mut self, bytes: &[u8]) {
        for &byte in bytes {
            self.ended += u64::from(byte == b'\r' || (byte == b'\n' && self.previous != b'\r'));
            self.previous = byte;
        }
    }

    fn current(&self) -> u64 {
        self.ended + 1
    }
}
