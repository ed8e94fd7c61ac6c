//! Finds a table's header, which gives away its format and its delimiter.

use std::collections::HashSet;

use anyhow::{Result, bail, ensure};

use crate::trace::Format;

const DELIMITERS: [u8; 4] = *b",;\t|";
const PLAIN_COLUMNS: [&str; 4] = ["op", "id", "bytes", "stream"];

/// The line that opens a recording, before its version.
const RECORDING_MARK: &str = "# tallow trace ";
const RECORDING_VERSION: u32 = 1;

/// A format and the columns that it cannot do without, each with its other spellings.
type Signature = (Format, &'static [&'static [&'static str]]);

pub const LOWER: &[&str] = &["lower", "start", "begin"];
const SIGNATURES: [Signature; 3] = [
    (Format::Plain, &[&["op"], &["id"], &["bytes"]]),
    (Format::Rmm, &[&["action"], &["pointer"], &["size"]]),
    (Format::Minimalloc, &[LOWER, &["upper", "end"], &["size"]]),
];

/// A column by name, which a given table may lack.
#[derive(Clone, Copy)]
pub struct Column {
    pub name: &'static str,
    pub index: Option<usize>,
}

pub struct Header {
    pub format: Format,
    pub delimiter: u8,
    /// Where the rows of data begin in the file.
    pub end: usize,
    /// In lower case.
    pub names: Vec<String>,
}

impl Header {
    /// Looks through the start of a file, past any title and comments.
    pub fn find(head: &[u8]) -> Result<Option<Self>> {
        let (mut is_recording, mut start) = (false, 0);
        for line in head.split(|&byte| byte == b'\n' || byte == b'\r') {
            let end = start + line.len();
            let text = String::from_utf8_lossy(line);
            is_recording |= is_recording_mark(&text)?;
            for delimiter in DELIMITERS {
                let names: Vec<_> = text.split(char::from(delimiter)).map(normalise).collect();
                let format = match format_with(&names) {
                    Some(Format::Plain) if is_recording => Format::Recording,
                    Some(format) => format,
                    None => continue,
                };
                let mut seen = HashSet::new();
                let mut named = names.iter().filter(|name| !name.is_empty());
                if let Some(name) = named.find(|&name| !seen.insert(name)) {
                    bail!("the header has two columns named {name:?}");
                }
                return Ok(Some(Self {
                    format,
                    delimiter,
                    end,
                    names,
                }));
            }
            start = end + 1;
        }
        // A plain trace that is piped from a script may have no header.
        Ok(head.starts_with(b"a,").then(|| Self {
            format: Format::Plain,
            delimiter: b',',
            end: 0,
            names: PLAIN_COLUMNS.map(String::from).into(),
        }))
    }

    pub fn column(&self, name: &'static str) -> Column {
        let index = self.names.iter().position(|found| found == name);
        Column { name, index }
    }

    /// The first of `spellings` that the table has.
    pub fn any_column(&self, spellings: &[&'static str]) -> Column {
        let mut columns = spellings.iter().map(|name| self.column(name));
        columns
            .find(|column| column.index.is_some())
            .unwrap_or(self.column(spellings[0]))
    }
}

fn format_with(names: &[String]) -> Option<Format> {
    let is_present = |spellings: &&[&str]| names.iter().any(|name| spellings.contains(&&**name));
    let mut signatures = SIGNATURES.into_iter();
    signatures.find_map(|(format, required)| required.iter().all(is_present).then_some(format))
}

fn normalise(name: &str) -> String {
    let name = name.trim_matches(|c: char| c.is_whitespace() || c == '"');
    name.to_lowercase().replace([' ', '-'], "_")
}

fn is_recording_mark(line: &str) -> Result<bool> {
    let Some((_, rest)) = line.split_once(RECORDING_MARK) else {
        return Ok(false);
    };
    let digits = rest
        .split(|c: char| !c.is_ascii_digit())
        .next()
        .unwrap_or_default();
    ensure!(
        digits.is_empty() || digits.parse() == Ok(RECORDING_VERSION),
        "the recording has format version {digits}, and this tallow reads version \
         {RECORDING_VERSION}; install a newer tallow"
    );
    Ok(!digits.is_empty())
}
