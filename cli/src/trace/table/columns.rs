//! The columns that each kind of table has.

use crate::trace::Format;

/// A column that a format knows.
pub struct Known {
    /// The usual one first.
    spellings: &'static [&'static str],
    role: Role,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Role {
    /// The format cannot do without it.
    Required,
    Optional,
    /// Optional, and may hold any text.
    Text,
}

const fn known(role: Role, spellings: &'static [&'static str]) -> Known {
    Known { spellings, role }
}

const STREAM: Known = known(Role::Optional, &["stream", "stream_id", "streamid"]);

const NATIVE: &[Known] = &[
    known(Role::Required, &["op"]),
    known(Role::Required, &["id"]),
    known(Role::Required, &["bytes"]),
    STREAM,
    known(Role::Optional, &["device", "device_id", "deviceid"]),
    known(Role::Optional, &["address"]),
    known(Role::Optional, &["time_us"]),
    known(Role::Optional, &["available"]),
    known(Role::Optional, &["stack"]),
    known(Role::Text, &["pool"]),
    known(Role::Text, &["label"]),
];

const RMM: &[Known] = &[
    known(Role::Required, &["action"]),
    known(Role::Required, &["pointer"]),
    known(Role::Required, &["size"]),
    STREAM,
    known(Role::Optional, &["time"]),
    // Not read: a replay keeps the order of the rows.
    known(Role::Optional, &["thread"]),
];

const MINIMALLOC: &[Known] = &[
    known(Role::Required, &["lower", "start", "begin"]),
    known(Role::Required, &["upper", "end"]),
    known(Role::Required, &["size"]),
    known(Role::Text, &["id", "buffer", "buffer_id"]),
    known(Role::Optional, &["gaps"]),
    // Not read: tallow chooses the places.
    known(Role::Optional, &["alignment"]),
    known(Role::Optional, &["hint"]),
    known(Role::Optional, &["offset"]),
];

pub fn of(format: Format) -> &'static [Known] {
    match format {
        Format::Plain | Format::Recording => NATIVE,
        Format::Rmm => RMM,
        Format::Minimalloc => MINIMALLOC,
        Format::PyTorch => &[],
    }
}

/// A column as a given table spells it. The table may lack it.
#[derive(Clone, Copy)]
pub struct Column {
    pub name: &'static str,
    pub index: Option<usize>,
}

impl Known {
    pub fn name(&self) -> &'static str {
        self.spellings[0]
    }

    pub fn role(&self) -> Role {
        self.role
    }

    /// The first of its spellings that is among a header's `names`.
    pub fn among(&self, names: &[String]) -> Column {
        let mut columns = self.spellings.iter().map(|&name| Column {
            name,
            index: names.iter().position(|found| found == name),
        });
        let absent = Column {
            name: self.name(),
            index: None,
        };
        (columns.find(|column| column.index.is_some())).unwrap_or(absent)
    }
}
