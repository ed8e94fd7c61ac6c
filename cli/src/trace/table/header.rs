//! Finds a table's header, which gives away its format and its delimiter.

use std::collections::HashSet;

use anyhow::{Result, bail, ensure};

use super::columns::{self, Column, Known, Role};
use crate::trace::Format;

const DELIMITERS: [u8; 4] = *b",;\t|";
const PLAIN_COLUMNS: [&str; 4] = ["op", "id", "bytes", "stream"];

/// The line that opens a recording, before its version.
const RECORDING_MARK: &str = "# tallow trace ";
const RECORDING_VERSION: u32 = 2;

/// Columns that are not read are named in a warning, up to this many.
const NAMED_COLUMNS: usize = 8;

pub struct Header {
    pub format: Format,
    pub delimiter: u8,
    /// Where the rows of data begin in the file.
    pub end: usize,
    /// In lower case.
    pub names: Vec<String>,
    /// For each name.
    roles: Vec<Option<Role>>,
    /// A recording's.
    version: Option<u32>,
}

impl Header {
    /// Looks through the start of a file, past any title and comments.
    pub fn find(head: &[u8]) -> Result<Option<Self>> {
        let (mut version, mut start) = (None, 0);
        for line in head.split(|&byte| byte == b'\n' || byte == b'\r') {
            let end = start + line.len();
            let text = String::from_utf8_lossy(line);
            version = recording_version(&text)?.or(version);
            for delimiter in DELIMITERS {
                let names: Vec<_> = text.split(char::from(delimiter)).map(normalise).collect();
                let format = match format_with(&names) {
                    Some(Format::Plain) if version.is_some() => Format::Recording,
                    Some(format) => format,
                    None => continue,
                };
                let mut seen = HashSet::new();
                let mut named = names.iter().filter(|name| !name.is_empty());
                if let Some(name) = named.find(|&name| !seen.insert(name)) {
                    bail!("the header has two columns named {name:?}");
                }
                return Ok(Some(Self::new(format, version, delimiter, end, names)));
            }
            start = end + 1;
        }
        // A plain trace that is piped from a script may have no header.
        let usual = || {
            Self::new(
                Format::Plain,
                None,
                b',',
                0,
                PLAIN_COLUMNS.map(String::from).into(),
            )
        };
        Ok(head.starts_with(b"a,").then(usual))
    }

    /// The format's column of that usual `name`.
    pub fn column(&self, name: &'static str) -> Column {
        let known = (columns::of(self.format).iter()).find(|known| known.name() == name);
        (known.expect("a reader asks only for its format's columns")).among(&self.names)
    }

    /// What the column at `index` is to the format, if anything.
    pub fn role(&self, index: usize) -> Option<Role> {
        self.roles.get(index).copied().flatten()
    }

    /// Whether text that a spreadsheet would take for a formula has an apostrophe before it.
    pub fn marks_text(&self) -> bool {
        self.version.is_some_and(|version| version >= 2)
    }

    /// A warning if the table has columns that its format does not know.
    pub fn unread_columns(&self) -> Option<String> {
        let unread: Vec<_> = (self.names.iter().zip(&self.roles))
            .filter(|(name, role)| role.is_none() && !name.is_empty())
            .map(|(name, _)| format!("{:?}", name.chars().take(40).collect::<String>()))
            .collect();
        let known: Vec<_> = columns::of(self.format).iter().map(Known::name).collect();
        let (named, rest) = unread.split_at(unread.len().min(NAMED_COLUMNS));
        (!named.is_empty()).then(|| {
            format!(
                "these columns are not read: {}{}; the known ones are {}",
                named.join(", "),
                if rest.is_empty() { "" } else { " and more" },
                known.join(", ")
            )
        })
    }

    fn new(
        format: Format,
        version: Option<u32>,
        delimiter: u8,
        end: usize,
        names: Vec<String>,
    ) -> Self {
        let mut roles = vec![None; names.len()];
        for known in columns::of(format) {
            if let Some(index) = known.among(&names).index {
                roles[index] = Some(known.role());
            }
        }
        Self {
            format,
            delimiter,
            end,
            names,
            roles,
            version,
        }
    }
}

fn format_with(names: &[String]) -> Option<Format> {
    let is_met =
        |known: &Known| known.role() != Role::Required || known.among(names).index.is_some();
    let mut formats = [Format::Plain, Format::Rmm, Format::Minimalloc].into_iter();
    formats.find(|&format| columns::of(format).iter().all(is_met))
}

fn normalise(name: &str) -> String {
    let name = name.trim_matches(|c: char| c.is_whitespace() || c == '"');
    name.to_lowercase().replace([' ', '-'], "_")
}

/// The version that `line` gives, if it is the one that opens a recording.
fn recording_version(line: &str) -> Result<Option<u32>> {
    let rest = line.split_once(RECORDING_MARK).unwrap_or_default().1;
    let digits = rest
        .split(|c: char| !c.is_ascii_digit())
        .next()
        .unwrap_or_default();
    let version = (digits.parse().ok()).filter(|version| (1..=RECORDING_VERSION).contains(version));
    ensure!(
        digits.is_empty() || version.is_some(),
        "the recording has format version {digits}, and this tallow reads versions up to \
         {RECORDING_VERSION}; install a newer tallow"
    );
    Ok(version)
}
