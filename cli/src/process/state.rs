//! What a process says of itself. Its texts are a user's, and must pass through `printable`.

use std::fmt;

use serde::{Deserialize, Serialize, Serializer};
use tallow::__private::{OwnerTable, printable};
use tallow::{Bytes, Owner};

#[derive(Clone, Deserialize, Serialize)]
pub struct Process {
    /// The process itself may know another, in a container.
    #[serde(default)]
    pub pid: u32,
    /// Tells it from an earlier process with the same id.
    pub instance: String,
    pub name: String,
    pub version: String,
    pub observe_only: bool,
    /// As in `TALLOW_CONF`.
    pub backtraces: String,
    pub recordings: Vec<Recording>,
    pub devices: Vec<Device>,
}

#[derive(Clone, Deserialize, Serialize)]
pub struct Device {
    pub ordinal: usize,
    /// The same in all processes that share it.
    pub card: String,
    pub name: String,
    pub total: u64,
    pub limit: Option<u64>,
    pub requested: u64,
    pub allocated: u64,
    pub reserved: u64,
    pub cached: u64,
    pub idle: u64,
    pub waiting: u64,
    pub stranded: u64,
    /// Allocated from the driver directly.
    pub direct: u64,
    pub peak_allocated: u64,
    pub peak_reserved: u64,
    pub hits: u64,
    pub misses: u64,
    pub failures: u64,
    pub pools: Vec<Pool>,
    #[serde(serialize_with = "named_owners")]
    pub owners: Vec<Owner>,
}

#[derive(Clone, Deserialize, Serialize)]
pub struct Pool {
    pub name: String,
    pub allocated: u64,
    pub reserved: u64,
    pub limit: Option<u64>,
}

#[derive(Clone, Deserialize, Serialize)]
pub struct Recording {
    pub path: String,
    pub is_ring: bool,
    /// Why, if it has ended by itself.
    pub ended: Option<String>,
}

/// Writes each owner with the name that tables show.
pub fn named_owners<S: Serializer>(owners: &[Owner], serializer: S) -> Result<S::Ok, S::Error> {
    #[derive(Serialize)]
    struct Named<'a> {
        name: &'a str,
        #[serde(flatten)]
        owner: &'a Owner,
    }
    serializer.collect_seq(owners.iter().map(|owner| Named {
        name: owner.name(),
        owner,
    }))
}

/// A value of the setting `backtraces`, as it follows "call stacks are".
pub fn stacks_text(backtraces: &str) -> String {
    match backtraces {
        "false" => "off".into(),
        "true" => "kept for every block".into(),
        "sampled" => "sampled".into(),
        bytes => format!("sampled once in {} bytes", printable(bytes)),
    }
}

impl Process {
    pub(super) fn with_pid(self, pid: u32) -> Self {
        Self { pid, ..self }
    }

    /// As in `4711 (server)`.
    pub fn title(&self) -> String {
        format!("{} ({})", self.pid, printable(&self.name))
    }
}

impl Device {
    /// What the process has of the card, as far as tallow knows.
    pub fn held(&self) -> u64 {
        (self.reserved.saturating_add(self.direct)).max(self.allocated)
    }

    /// As in `99.9%`, or a dash before the first allocation.
    pub fn hit_rate(&self) -> String {
        match self.hits.saturating_add(self.misses) {
            0 => "-".into(),
            all => format!("{:.1}%", 100.0 * self.hits as f64 / all as f64),
        }
    }
}

impl fmt::Display for Process {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let stacks = stacks_text(&self.backtraces);
        write!(f, "Process {}. Call stacks are {stacks}.", self.title())?;
        (self.recordings.iter()).try_for_each(|recording| write!(f, "\nIt has {recording}."))?;
        (self.devices.iter()).try_for_each(|device| write!(f, "\n\n{device}"))
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (name, total) = (printable(&self.name), Bytes(self.total));
        write!(f, "GPU {}, {name}, {total}:", self.ordinal)?;
        let peak = |what, bytes| format!("{what}; at most {}", Bytes(bytes));
        let mut rows = vec![
            (self.allocated, peak("live", self.peak_allocated)),
            (self.reserved, peak("reserved", self.peak_reserved)),
            (
                self.stranded,
                "cached, stranded on partly used pages".into(),
            ),
            (self.waiting, "cached, waiting for a stream".into()),
            (self.idle, "cached, idle".into()),
            (self.direct, "allocated from the driver directly".into()),
        ];
        rows.extend(self.limit.map(|limit| (limit, "the limit".into())));
        for (bytes, meaning) in rows {
            write!(f, "\n  {:>11}  {meaning}", Bytes(bytes))?;
        }
        let (hits, failures) = (self.hit_rate(), self.failures);
        write!(f, "\nHits: {hits}. Failed allocations: {failures}.")?;
        if !self.pools.is_empty() {
            write!(f, "\nReserved by pool:")?;
        }
        for pool in &self.pools {
            write!(f, "\n  {:>11}  {pool}", Bytes(pool.reserved))?;
        }
        match self.owners[..] {
            [] => Ok(()),
            _ => write!(f, "\nLargest owners:{}", OwnerTable(&self.owners)),
        }
    }
}

/// As in `scratch (2.00 MiB live)`.
impl fmt::Display for Pool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{} ({} live",
            printable(&self.name),
            Bytes(self.allocated)
        )?;
        match self.limit {
            Some(limit) => write!(f, ", limited to {})", Bytes(limit)),
            None => write!(f, ")"),
        }
    }
}

/// As in `a ring for "/tmp/run.csv"`.
impl fmt::Display for Recording {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.is_ring, &self.ended) {
            (true, _) => write!(f, "a ring for {:?}", self.path),
            (false, None) => write!(f, "a recording in {:?}", self.path),
            (false, Some(why)) => {
                let why = printable(why);
                write!(
                    f,
                    "a recording in {:?}, which ended early: {why}",
                    self.path
                )
            }
        }
    }
}
