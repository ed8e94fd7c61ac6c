//! Why an allocation failed, and what to do about it.

use std::cmp::Reverse;
use std::fmt;

use super::labels::{Label, printable};
use super::owners::{self, Owner, Table};
use super::snapshot::write_row;
use crate::books::Pool;
use crate::card::Card;
use crate::runtime::Gpus;
use crate::{Breakdown, Bytes, Shortage};

/// A context and cuBLAS take up to about this much. More is a sign of another process.
const USUAL_OVERHEAD: u64 = 1 << 30;

/// The state of a GPU at the moment that an allocation failed. It prints as a report.
///
/// `breakdown.reserved`, `direct`, `elsewhere` and `free` add up to `total`.
#[derive(Clone, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct OutOfMemory {
    /// The GPU's ordinal.
    pub device: usize,
    /// The bytes asked for.
    pub requested: u64,
    /// The label under which they were asked for.
    pub label: Option<String>,
    /// The pool that they were asked of.
    pub pool: String,
    /// The bytes that could have been had.
    pub available: u64,
    /// The card's memory.
    pub total: u64,
    /// The most that the process may have on the card, if that is limited.
    pub limit: Option<u64>,
    /// The most that the pool may reserve, if that is limited.
    pub pool_limit: Option<u64>,
    /// What tallow had reserved, and what that was doing.
    pub breakdown: Breakdown,
    /// What this process had allocated from the driver directly, as far as tallow saw.
    pub direct: u64,
    /// What other processes held, with this one's context and what its libraries took unseen. The
    /// driver does not tell these apart.
    pub elsewhere: u64,
    /// This user's other processes on tallow that held a part of `elsewhere`, largest first.
    pub neighbours: Vec<Neighbour>,
    /// What nobody had taken.
    pub free: u64,
    /// Who held the live blocks, largest first.
    pub owners: Vec<Owner>,
    /// What stood in the way.
    pub cause: Cause,
}

/// Another process on the card.
#[derive(Clone, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct Neighbour {
    /// Its id.
    pub pid: u32,
    /// Its program's name. `None` if it did not answer.
    pub name: Option<String>,
    /// What tallow held for it, or saw it allocate. `None` if it did not answer.
    pub bytes: Option<u64>,
}

/// What stood in an allocation's way.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(
    feature = "serde",
    derive(serde::Serialize),
    serde(rename_all = "snake_case")
)]
#[non_exhaustive]
pub enum Cause {
    /// It is larger than the whole card.
    TooLarge,
    /// The card had room, but the pool's limit did not.
    PoolLimit,
    /// The card had room, but the process's limit did not.
    Limit,
    /// There were enough free bytes, but over a tenth of the reserved ones were stranded between
    /// live blocks or waiting for a stream.
    Fragmentation,
    /// It would have fitted but for memory that is held elsewhere.
    OtherProcesses,
    /// The program's own live blocks fill the card.
    LiveBlocks,
}

impl OutOfMemory {
    /// To be called on the thread that made the request, under no lock.
    pub(super) fn examine(gpus: &Gpus, card: &Card, pool: &Pool, shortage: &Shortage) -> Self {
        let (total, breakdown, owners) = (
            card.properties().capacity,
            card.lanes().breakdown(None),
            owners::on(card),
        );
        let direct = owners
            .iter()
            .filter(|owner| owner.pool.is_none())
            .map(|owner| owner.bytes)
            .sum();
        let not_ours = total.saturating_sub(breakdown.reserved + direct);
        let free = card.memory_info().map_or(0, |info| info.free).min(not_ours);
        let limited = |limit| (limit != u64::MAX).then_some(limit);
        let mut report = Self {
            device: shortage.device,
            requested: shortage.requested,
            label: Label::in_force_on(card.ordinal())
                .path()
                .as_deref()
                .map(String::from),
            pool: pool.name().to_owned(),
            available: shortage.available,
            total,
            limit: limited(card.supply().limit().bytes()),
            pool_limit: limited(pool.limit()),
            breakdown,
            direct,
            elsewhere: not_ours - free,
            neighbours: Vec::new(),
            free,
            owners,
            cause: Cause::LiveBlocks,
        };
        if report.elsewhere > 0 {
            report.neighbours = neighbours(gpus, card);
        }
        report.cause = report.diagnose(card.lanes().breakdown(Some(pool)));
        report
    }

    /// Finds the first obstacle that would stand even without fragmentation.
    fn diagnose(&self, pool: Breakdown) -> Cause {
        let needed = needed_for_live_blocks(self.breakdown) + self.direct;
        let exceeds = |held: u64, bound: u64| held.saturating_add(self.requested) > bound;
        if exceeds(0, self.total) {
            Cause::TooLarge
        } else if exceeds(needed + self.elsewhere, self.total) {
            let is_shared = self.elsewhere > USUAL_OVERHEAD.min(self.total / 4)
                || self.largest_neighbour().is_some();
            if is_shared && !exceeds(needed, self.total) {
                Cause::OtherProcesses
            } else {
                Cause::LiveBlocks
            }
        } else if self
            .pool_limit
            .is_some_and(|limit| exceeds(needed_for_live_blocks(pool), limit))
        {
            Cause::PoolLimit
        } else if self.limit.is_some_and(|limit| exceeds(needed, limit)) {
            Cause::Limit
        } else if is_fragmented(self.breakdown) || is_fragmented(pool) {
            Cause::Fragmentation
        } else {
            Cause::LiveBlocks
        }
    }

    fn largest_neighbour(&self) -> Option<&Neighbour> {
        self.neighbours.first().filter(|one| one.bytes.is_some())
    }

    /// What to try first, as a sentence.
    pub fn next_step(&self) -> String {
        let lacking = Bytes(self.requested.saturating_sub(self.available).max(1));
        match self.cause {
            Cause::TooLarge => "The request is larger than the card. Check the tensor's shape, or compute it in parts.".into(),
            Cause::PoolLimit => format!("Raise the limit of pool {:?} by {lacking} or more, or drop some of its tensors.", self.pool),
            Cause::Limit => format!("The card has room. Raise tallow's `limit` by {lacking} or more, or drop tensors."),
            Cause::Fragmentation if self.breakdown.waiting > self.breakdown.stranded => {
                "Freed blocks still belong to a graph or to another stream's work. Destroy graphs that are no longer used.".into()
            }
            Cause::Fragmentation => "The free bytes lie between live blocks, which never move. Give long-lived tensors a pool of their own, or allocate them first.".into(),
            Cause::OtherProcesses if let Some(largest) = self.largest_neighbour() => format!(
                "Free {lacking} or more, here or in {largest}. `tallow snapshot {}` shows what that holds.",
                largest.pid
            ),
            Cause::OtherProcesses => format!(
                "{} is held outside tallow. Look for other processes with `nvidia-smi`, and free {lacking} or more.",
                Bytes(self.elsewhere)
            ),
            Cause::LiveBlocks => match self.owners.first().and_then(|owner| owner.label.as_ref().or(owner.function.as_ref())) {
                Some(name) => format!("Free {lacking} or more. {name:?} holds the most: shrink it, or use a smaller batch."),
                None => format!(
                    "Free {lacking} or more, as with a smaller batch. To see who holds the memory, use `tallow::with_label` or TALLOW_CONF=backtraces:sampled. While the program runs, `tallow growth PID` shows what grows."
                ),
            },
        }
    }
}

fn neighbours(gpus: &Gpus, card: &Card) -> Vec<Neighbour> {
    let others = gpus.neighbours_on(card.ordinal() as i32);
    let residents = others.into_iter().flat_map(|others| others.residents());
    let mut all = Vec::from_iter(residents.map(|one| Neighbour {
        pid: one.pid,
        bytes: one.holding.as_ref().map(|holding| holding.bytes),
        name: one.holding.map(|holding| holding.program),
    }));
    all.sort_by_key(|one| Reverse(one.bytes));
    all
}

/// Some bytes are stranded in every program, and nothing can be done about those.
fn is_fragmented(parts: Breakdown) -> bool {
    parts.stranded + parts.waiting > parts.reserved / 10
}

/// What the live blocks would take up in a well-behaved program.
fn needed_for_live_blocks(parts: Breakdown) -> u64 {
    parts.reserved
        - if is_fragmented(parts) {
            parts.cached()
        } else {
            parts.idle
        }
}

impl fmt::Display for OutOfMemory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (requested, available) = (Bytes(self.requested), Bytes(self.available));
        write!(
            f,
            "GPU {} is out of memory: {requested} was asked for, and {available} was available.",
            self.device
        )?;
        if !self.owners.is_empty() {
            write!(f, "\nLargest owners:{}", Table(&self.owners))?;
        }
        if let Some(label) = &self.label {
            write!(
                f,
                "\nThe request was made under the label {}.",
                printable(label)
            )?;
        }
        write!(f, "\nOf the card's {}:", Bytes(self.total))?;
        write_row(f, self.breakdown.reserved, "reserved by tallow")?;
        write_row(f, self.direct, "allocated from the driver directly")?;
        write_row(
            f,
            self.elsewhere,
            "other processes, contexts, libraries and the driver's cache",
        )?;
        write_row(f, self.free, "free")?;
        if !self.neighbours.is_empty() {
            write!(f, "\nOther processes on tallow:")?;
        }
        for neighbour in &self.neighbours {
            match neighbour.bytes {
                Some(bytes) => write_row(f, bytes, &neighbour.to_string())?,
                None => write!(f, "\n  {:>11}  {neighbour}, which does not answer", "?")?,
            }
        }
        if self.breakdown.reserved > 0 {
            write!(f, "\n{}", self.breakdown)?;
        }
        if let Some(limit) = self.limit {
            write!(f, "\nThe process is limited to {}.", Bytes(limit))?;
        }
        if let Some(limit) = self.pool_limit {
            write!(f, "\nPool {:?} is limited to {}.", self.pool, Bytes(limit))?;
        }
        write!(f, "\nNext step: {}", self.next_step())
    }
}

/// As in `process 4711 (server)`.
impl fmt::Display for Neighbour {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "process {}", self.pid)?;
        (self.name.iter()).try_for_each(|name| write!(f, " ({})", printable(name)))
    }
}

impl std::error::Error for OutOfMemory {}
