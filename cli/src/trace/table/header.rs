//! Finds a table's header, which gives away its format and its delimiter.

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
        let mut is_recording = false;
        let mut near_miss = None;
        let mut start = 0;
        for line in head.split(|&byte| byte == b'\n' || byte == b'\r') {
            let end = start + line.len();
            let text = String::from_utf8_lossy(line);
            is_recording |= is_recording_mark(&text)?;
            for delimiter in DELIMITERS {
                let names: Vec<_> = text.split(char::from(delimiter)).map(normalise).collect();
                if start == 0 && is_bare_allocation(&names) {
                    let names = PLAIN_COLUMNS.map(String::from).into();
                    return Ok(Some(Self {
                        format: Format::Plain,
                        delimiter,
                        end: 0,
                        names,
                    }));
                }
                for (format, required) in SIGNATURES {
                    let is_present =
                        |spellings: &[&str]| names.iter().any(|name| spellings.contains(&&**name));
                    let missing: Vec<_> = required
                        .iter()
                        .filter(|column| !is_present(column))
                        .collect();
                    match missing[..] {
                        [] if format == Format::Plain && is_recording => {
                            return Self::new(Format::Recording, delimiter, end, names).map(Some);
                        }
                        [] => return Self::new(format, delimiter, end, names).map(Some),
                        [column] => near_miss = near_miss.or(Some((format, column[0]))),
                        _ => {}
                    }
                }
            }
            start = end + 1;
        }
        match near_miss {
            Some((format, column)) if !matches!(head.trim_ascii_start(), [b'{' | b'[', ..]) => {
                bail!("the column `{column}` is missing from this {format}")
            }
            _ => Ok(None),
        }
    }

    fn new(format: Format, delimiter: u8, end: usize, names: Vec<String>) -> Result<Self> {
        let mut sorted: Vec<_> = names.iter().filter(|name| !name.is_empty()).collect();
        sorted.sort();
        if let Some(pair) = sorted.windows(2).find(|pair| pair[0] == pair[1]) {
            bail!("the header has two columns named {:?}", pair[0]);
        }
        Ok(Self {
            format,
            delimiter,
            end,
            names,
        })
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

fn normalise(name: &str) -> String {
    let is_padding = |c: char| c.is_whitespace() || matches!(c, '"' | '\'' | '\u{feff}');
    name.trim_matches(is_padding)
        .to_lowercase()
        .replace([' ', '-'], "_")
}

/// A plain trace that is typed by hand or piped from a script may start without a header.
fn is_bare_allocation(fields: &[String]) -> bool {
    matches!(fields, [op, id, bytes, _] if op == "a" && id.parse::<u64>().is_ok() && bytes.parse::<u64>().is_ok())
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
