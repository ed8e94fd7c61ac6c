//! What the simulated driver saw, gathered from the journal of one or many processes.

use std::collections::BTreeMap;
use std::path::Path;
use std::{fmt, fs, io};

use serde_json::json;

use crate::protocol::base_name;
use crate::{Error, Rule};

/// A breach of a rule that a real driver leaves unchecked.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Violation {
    /// The rule.
    pub rule: Rule,
    /// The call, addresses and streams.
    pub message: String,
    /// The id of the process.
    pub process: u32,
}

impl fmt::Display for Violation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.rule.name(), self.message)
    }
}

/// A request that was refused for lack of memory, and whose failure reached the program.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Refusal {
    /// The card and the bytes that were asked of it, if the call named a size.
    pub request: Option<(usize, u64)>,
    /// The id of the process.
    pub process: u32,
}

/// What the simulated driver saw. A process that crashed leaves no counts of calls or launches.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Report {
    /// The most memory that was held on each card: by all processes at once if they share it, and
    /// otherwise by one.
    pub peak_bytes: Vec<u64>,
    /// The number of calls of each exported function, failed ones included.
    pub calls: BTreeMap<String, u64>,
    /// The first 100 violations of each process.
    pub violations: Vec<Violation>,
    /// Launches whose arguments the race detector could not read.
    pub unknown_launches: u64,
    /// The first of each process. Not among them are those that tallow made good, or in its probes.
    pub refusals: Vec<Refusal>,
    /// Whether there is any.
    pub out_of_memory: bool,
}

impl Report {
    /// Reads the file named by [`Settings::journal`](crate::Settings::journal).
    ///
    /// # Errors
    /// If the file is there but cannot be read.
    pub fn read(journal: &Path) -> Result<Self, Error> {
        match fs::read(journal) {
            Ok(text) => Ok(Self::parse(&String::from_utf8_lossy(&text))),
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Self::default()),
            Err(error) => Err(Error::file(journal)(error)),
        }
    }

    pub(crate) fn parse(journal: &str) -> Self {
        let mut report = Self::default();
        for line in journal.lines() {
            // A process that is killed can leave half a line.
            let _ = report.add(&line.splitn(4, '\t').collect::<Vec<_>>());
        }
        report.out_of_memory = !report.refusals.is_empty();
        report
    }

    fn add(&mut self, fields: &[&str]) -> Option<()> {
        let process = fields[0].parse().ok()?;
        match fields[1..] {
            ["violation", rule, message] => self.violations.push(Violation {
                rule: Rule::from_name(rule)?,
                message: message.into(),
                process,
            }),
            ["cleared"] => self.violations.retain(|own| own.process != process),
            ["withdrawn"] => self.refusals.retain(|own| own.process != process),
            ["refused", card, bytes] => {
                let request = card.parse().ok().zip(bytes.parse().ok());
                self.refusals.push(Refusal { request, process });
            }
            ["unknown-launches", count] => self.unknown_launches += count.parse::<u64>().ok()?,
            ["calls", name, count] => {
                *self.calls.entry(name.into()).or_default() += count.parse::<u64>().ok()?;
            }
            ["peak", card, bytes] => {
                let card = usize::from(card.parse::<u8>().ok()?);
                self.peak_bytes
                    .resize(self.peak_bytes.len().max(card + 1), 0);
                self.peak_bytes[card] = self.peak_bytes[card].max(bytes.parse().ok()?);
            }
            _ => {}
        }
        Some(())
    }

    /// The calls of one function, in all its spellings with `_v2` or `_ptsz`.
    pub fn calls_of(&self, name: &str) -> u64 {
        let calls = self.calls.iter();
        let calls = calls.filter(|(own, _)| base_name(own) == base_name(name));
        calls.map(|(_, count)| count).sum()
    }

    /// The calls that take, give back or map memory or addresses.
    pub fn memory_calls(&self) -> u64 {
        let names = [
            "cuMemAlloc",
            "cuMemFree",
            "cuMemAllocAsync",
            "cuMemAllocFromPoolAsync",
            "cuMemFreeAsync",
            "cuMemAddressReserve",
            "cuMemAddressFree",
            "cuMemCreate",
            "cuMemRelease",
            "cuMemMap",
            "cuMemUnmap",
            "cuMemSetAccess",
        ];
        names.iter().map(|name| self.calls_of(name)).sum()
    }

    /// One JSON object, with a key for each field.
    pub fn to_json(&self) -> String {
        let violations = self.violations.iter().map(|own| {
            json!({ "rule": own.rule.name(), "message": own.message, "process": own.process })
        });
        let refusals = self.refusals.iter().map(|own| {
            let (card, bytes) = own.request.unzip();
            json!({ "card": card, "bytes": bytes, "process": own.process })
        });
        let report = json!({
            "peak_bytes": self.peak_bytes,
            "calls": self.calls,
            "violations": violations.collect::<Vec<_>>(),
            "unknown_launches": self.unknown_launches,
            "refusals": refusals.collect::<Vec<_>>(),
            "out_of_memory": self.out_of_memory,
        });
        format!("{report:#}\n")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn processes_add_up_and_clear_only_their_own_violations() {
        let report = Report::parse(
            "1\tviolation\tno-access\ta\n2\tviolation\tstale-handle\tb\n1\tcleared\n\
             1\tpeak\t1\t7\n2\tpeak\t1\t5\n\
             1\tcalls\tcuMemFree_v2\t2\n2\tcalls\tcuMemFree_v2\t3\n2\tcal",
        );
        assert_eq!(report.peak_bytes, [0, 7]);
        assert_eq!(
            (report.calls_of("cuMemFree"), report.memory_calls()),
            (5, 5)
        );
        let json: serde_json::Value = serde_json::from_str(&report.to_json()).unwrap();
        let expected = json!([{ "rule": "stale-handle", "message": "b", "process": 2 }]);
        assert_eq!(json["violations"], expected);
    }
}
