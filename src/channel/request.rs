//! What a process can be asked, and how that is written.

use std::fmt::{self, Display};
use std::num::NonZeroUsize;
use std::str::FromStr;

use crate::{Backtraces, Size, config};

/// Stands for a value that is not given.
const NONE: &str = "-";

/// The last two are those of neighbours, and are answered in a few words. All others get JSON.
#[derive(Clone, Debug, PartialEq)]
#[allow(missing_docs, reason = "each variant explains its fields")]
pub enum Request {
    /// Nothing, to see that it answers.
    Ping,
    /// Each card's figures, pools and largest owners.
    Status,
    /// The same with all owners, and their stacks.
    Snapshot,
    /// The latest report of an allocation that failed.
    LastOutOfMemory,
    /// Changes which new blocks keep their stacks.
    Backtraces(Backtraces),
    /// Releases idle pages down to `keep`, on one card or on all.
    Trim { device: Option<usize>, keep: u64 },
    /// Sets or lifts the limit of one card, or of all.
    Limit {
        device: Option<usize>,
        limit: Option<Size>,
    },
    /// Records into `path`: up to `max_bytes` of it, or a `ring` of the latest events.
    StartRecording {
        max_bytes: u64,
        ring: Option<NonZeroUsize>,
        path: String,
    },
    /// Ends what [`Self::StartRecording`] began.
    StopRecording,
    /// Brings the files of all recordings up to date.
    WriteRecordings,
    /// What the process holds on the card with this id, what it could spare, and its name.
    Holding { card: u128 },
    /// Releases so many idle bytes on the card with this id, and says how many went.
    MakeRoom { card: u128, bytes: u64 },
}

impl Request {
    pub(super) fn parse(text: &str) -> Option<Self> {
        Some(match Vec::from_iter(text.splitn(4, ' '))[..] {
            ["ping"] => Self::Ping,
            ["status"] => Self::Status,
            ["snapshot"] => Self::Snapshot,
            ["last-out-of-memory"] => Self::LastOutOfMemory,
            ["backtraces", which] => Self::Backtraces(config::parse_backtraces(which).ok()?),
            ["trim", device, keep] => Self::Trim {
                device: optional(device)?,
                keep: keep.parse().ok()?,
            },
            ["limit", device, limit] => Self::Limit {
                device: optional(device)?,
                limit: optional(limit)?,
            },
            ["start-recording", max_bytes, ring, path] => Self::StartRecording {
                max_bytes: max_bytes.parse().ok()?,
                ring: optional(ring)?,
                path: path.to_owned(),
            },
            ["stop-recording"] => Self::StopRecording,
            ["write-recordings"] => Self::WriteRecordings,
            ["holding", card] => Self::Holding {
                card: card.parse().ok()?,
            },
            ["make-room", card, bytes] => Self::MakeRoom {
                card: card.parse().ok()?,
                bytes: bytes.parse().ok()?,
            },
            _ => return None,
        })
    }

    pub(super) fn max_answer_bytes(&self) -> usize {
        match self {
            Self::Holding { .. } | Self::MakeRoom { .. } => 4 << 10,
            Self::Snapshot | Self::LastOutOfMemory => 256 << 20,
            _ => 16 << 20,
        }
    }
}

impl Display for Request {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Ping => write!(f, "ping"),
            Self::Status => write!(f, "status"),
            Self::Snapshot => write!(f, "snapshot"),
            Self::LastOutOfMemory => write!(f, "last-out-of-memory"),
            Self::Backtraces(which) => write!(f, "backtraces {which}"),
            Self::Trim { device, keep } => write!(f, "trim {} {keep}", word(device)),
            Self::Limit { device, limit } => write!(f, "limit {} {}", word(device), word(limit)),
            Self::StartRecording {
                max_bytes,
                ring,
                path,
            } => write!(f, "start-recording {max_bytes} {} {path}", word(ring)),
            Self::StopRecording => write!(f, "stop-recording"),
            Self::WriteRecordings => write!(f, "write-recordings"),
            Self::Holding { card } => write!(f, "holding {card}"),
            Self::MakeRoom { card, bytes } => write!(f, "make-room {card} {bytes}"),
        }
    }
}

fn word(value: &Option<impl Display>) -> String {
    (value.as_ref()).map_or(NONE.into(), |value| value.to_string().replace(' ', ""))
}

/// `None` if it is not understood.
fn optional<T: FromStr>(word: &str) -> Option<Option<T>> {
    match word {
        NONE => Some(None),
        _ => word.parse().ok().map(Some),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn values_read_back_as_they_were_written() {
        let limit = |device, limit| Request::Limit { device, limit };
        for request in [
            limit(None, None),
            limit(Some(1), Some(Size::percent(12.5))),
            limit(Some(0), Some(Size::bytes((3 << 30) + 1))),
            Request::Backtraces(Backtraces::Every(4096)),
            Request::Backtraces(Backtraces::Off),
            Request::StartRecording {
                max_bytes: 7,
                ring: NonZeroUsize::new(9),
                path: "/a b/ c.csv".into(),
            },
        ] {
            assert_eq!(Request::parse(&request.to_string()), Some(request));
        }
        for text in ["", "status now", "trim 0", "trim x 0", "limit - -1"] {
            assert_eq!(Request::parse(text), None, "{text}");
        }
    }
}
