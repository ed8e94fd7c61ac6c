//! One row of a table: whether it holds data, and its fields as text and as numbers.

use anyhow::{Context, Result, anyhow, ensure};

use super::columns::{Column, Role};
use super::header::Header;
use super::number;

/// A field that the row or the table lacks reads as empty.
pub struct Row<'a> {
    text: &'a [u8],
    ends: &'a [usize],
    header: &'a Header,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Content {
    /// A blank row, or the header again where files were joined.
    Nothing,
    Comment,
    Data,
    /// It starts with `#`, and yet has the fields of a row.
    DataLikeComment,
}

impl<'a> Row<'a> {
    /// `ends` has the end of each field in `text`.
    pub fn new(text: &'a [u8], ends: &'a [usize], header: &'a Header) -> Self {
        Self { text, ends, header }
    }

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

    pub fn content(&self) -> Content {
        let is_name = |(field, name): (&[u8], &String)| field.eq_ignore_ascii_case(name.as_bytes());
        match self
            .fields()
            .enumerate()
            .find(|(_, field)| !field.is_empty())
        {
            None => Content::Nothing,
            // A spreadsheet's errors, such as `#REF!`, stand in rows that did hold data.
            Some((_, [b'#', b'A'..=b'Z', .., b'!' | b'?'] | b"#N/A")) => Content::Data,
            Some((index, [b'#', ..])) => match self.header.role(index) {
                None | Some(Role::Text) if self.has_required_fields() => Content::DataLikeComment,
                _ => Content::Comment,
            },
            Some(_) if self.fields().zip(&self.header.names).all(is_name) => Content::Nothing,
            Some(_) => Content::Data,
        }
    }

    /// One number among them is enough, so that a damaged row is refused and not passed over.
    fn has_required_fields(&self) -> bool {
        let mut required = (0..self.header.names.len())
            .filter(|&index| self.header.role(index) == Some(Role::Required));
        required.clone().all(|index| index < self.ends.len())
            && required.any(|index| number::parse(self.field(index), self.header.delimiter).is_ok())
    }

    /// Whether the row stops before the digits of its last field, inside a character, or in the
    /// zeros that a crash can leave.
    pub fn ends_early(&self) -> bool {
        let last = self.fields().last().unwrap_or_default();
        matches!(last, [] | b"0x" | [.., 0])
            || str::from_utf8(last).is_err_and(|error| error.error_len().is_none())
    }

    pub fn check_width(&self) -> Result<()> {
        let columns = self.header.names.len();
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

    pub fn text(&self, column: Column) -> Result<&str> {
        let text = str::from_utf8(self.bytes(column)).map_err(|_| {
            anyhow!(
                "`{}` is {}, which is not UTF-8; save the file as UTF-8 (\"CSV UTF-8\" in Excel)",
                column.name,
                self.quoted(column)
            )
        })?;
        let unmarked = text.strip_prefix('\'').filter(|_| self.header.marks_text());
        Ok(unmarked.unwrap_or(text))
    }

    /// The field as a message may quote it: short, and with nothing that a terminal would obey.
    pub fn quoted(&self, column: Column) -> String {
        let text = String::from_utf8_lossy(self.bytes(column));
        format!("{:?}", text.chars().take(40).collect::<String>())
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
        number::parse(digits, self.header.delimiter).map_err(|problem| {
            anyhow!(
                "`{}` is {}, which {problem}",
                column.name,
                self.quoted(column)
            )
        })
    }
}
