//! Splits a table into rows, in bounded memory, and knows which line each is on.

use std::borrow::Cow;
use std::io::{self, BufRead};

use anyhow::{Context, Result, anyhow, bail, ensure};
use csv_core::ReadRecordResult;

use super::header::{Column, Header};
use super::number;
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
        while let Some(found) = self.next(last_data_line)? {
            let row = Row {
                text: &self.text,
                ends: &self.ends[..found.fields],
                delimiter: self.header.delimiter,
            };
            if row.holds_no_data(self.header) {
                continue;
            }
            last_data_line = found.line;
            let line = found.line;
            let is_short = found.fields < self.header.names.len();
            if !found.has_line_end && (is_short || self.is_cut) {
                builder.warnings.push(cut_off(line));
                return Ok(());
            }
            match (row.check_width(self.header)).and_then(|()| take(&row, builder)) {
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
            let blank = input
                .iter()
                .take_while(|&&byte| byte == b'\n' || byte == b'\r')
                .count();
            if line.is_none() && blank > 0 {
                self.lines.advance(&input[..blank]);
                self.input.consume(blank);
                continue;
            }
            let line = *line.get_or_insert(current);
            let (result, read, written, ended) =
                self.parser
                    .read_record(input, &mut self.text[length..], &mut self.ends[fields..]);
            let has_line_end = !input.is_empty();
            self.lines.advance(&input[..read]);
            self.input.consume(read);
            length += written;
            fields += ended;
            match result {
                ReadRecordResult::InputEmpty => {}
                ReadRecordResult::End => return Ok(None),
                ReadRecordResult::Record if !has_line_end && self.lines.current() > line => {
                    bail!("line {line}: a quote is opened and never closed")
                }
                ReadRecordResult::Record => {
                    return Ok(Some(Found {
                        line,
                        fields,
                        has_line_end,
                    }));
                }
                ReadRecordResult::OutputFull => bail!(
                    "line {line}: the row is longer than the limit of {} bytes; is a quote left open?",
                    limits::ROW_BYTES
                ),
                ReadRecordResult::OutputEndsFull => {
                    bail!(
                        "line {line}: the row has more columns than the limit of {}",
                        limits::COLUMNS
                    )
                }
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

/// One row. A field that the row or the table lacks reads as empty.
pub struct Row<'a> {
    text: &'a [u8],
    ends: &'a [usize],
    delimiter: u8,
}

impl Row<'_> {
    fn field(&self, index: usize) -> &[u8] {
        let Some(&end) = self.ends.get(index) else {
            return &[];
        };
        let start = index
            .checked_sub(1)
            .map_or(0, |previous| self.ends[previous]);
        self.text[start..end].trim_ascii()
    }

    fn fields(&self) -> impl Iterator<Item = &[u8]> {
        (0..self.ends.len()).map(|index| self.field(index))
    }

    /// Blank rows, comments, and the header again where files were joined.
    fn holds_no_data(&self, header: &Header) -> bool {
        let is_name = |(field, name): (&[u8], &String)| field.eq_ignore_ascii_case(name.as_bytes());
        match self.fields().find(|field| !field.is_empty()) {
            // A spreadsheet's errors, such as `#REF!`, stand in rows that did hold data.
            Some([b'#', b'A'..=b'Z', .., b'!' | b'?'] | b"#N/A") => false,
            None | Some([b'#', ..]) => true,
            Some(_) => self.fields().zip(&header.names).all(is_name),
        }
    }

    /// Whether the row stops before the digits of its last field, or in the zeros that a crash can leave.
    fn ends_early(&self) -> bool {
        matches!(self.fields().last(), Some([] | b"0x" | [.., 0]))
    }

    fn check_width(&self, header: &Header) -> Result<()> {
        let columns = header.names.len();
        ensure!(
            (columns..self.ends.len()).all(|index| self.field(index).is_empty()),
            "the row has {} fields, but the header has {columns}",
            self.ends.len()
        );
        Ok(())
    }

    pub fn bytes(&self, column: Column) -> &[u8] {
        column.index.map_or(&[], |index| self.field(index))
    }

    pub fn text(&self, column: Column) -> Cow<'_, str> {
        match self.bytes(column) {
            [] => Cow::Borrowed(""),
            bytes => String::from_utf8_lossy(bytes),
        }
    }

    /// The field as a message may quote it: short, and with nothing that a terminal would obey.
    pub fn quoted(&self, column: Column) -> String {
        format!(
            "{:?}",
            self.text(column).chars().take(40).collect::<String>()
        )
    }

    pub fn optional_number(&self, column: Column) -> Result<Option<u64>> {
        match self.bytes(column) {
            [] => Ok(None),
            digits => self.parse(column, digits).map(Some),
        }
    }

    pub fn number(&self, column: Column) -> Result<u64> {
        self.optional_number(column)?
            .with_context(|| format!("`{}` is empty", column.name))
    }

    pub fn signed_number(&self, column: Column) -> Result<i128> {
        match self.bytes(column) {
            [b'-', digits @ ..] => Ok(-i128::from(self.parse(column, digits)?)),
            _ => self.number(column).map(i128::from),
        }
    }

    fn parse(&self, column: Column, digits: &[u8]) -> Result<u64> {
        number::parse(digits, self.delimiter).map_err(|problem| {
            anyhow!(
                "`{}` is {}, which {problem}",
                column.name,
                self.quoted(column)
            )
        })
    }
}
