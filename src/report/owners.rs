//! Live blocks, added up by who allocated them.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::fmt;

use super::census::{self, Amount};
use super::labels::printable;
use crate::Bytes;
use crate::card::Card;
use crate::stacks::function_of;

const DEFAULT_POOL: &str = "default";
const SHOWN_OWNERS: usize = 10;
/// Only the largest owners are shown with their call stacks.
const DETAILED_OWNERS: usize = 3;
const SHOWN_SITES: usize = 2;
const SHOWN_FRAMES: usize = 4;

/// The live blocks of one pool that have one label, or have none and come from one function.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[non_exhaustive]
pub struct Owner {
    /// What [`with_label`](crate::with_label) was given, with the scopes around it.
    pub label: Option<String>,
    /// Without a label, the innermost function of the program's own, if backtraces were on.
    pub function: Option<String>,
    /// The pool's name. `None` for blocks that the driver serves.
    pub pool: Option<String>,
    /// How many blocks there are.
    pub blocks: u64,
    /// The bytes that they were asked to have.
    pub bytes: u64,
    /// Whether its figures, or those of its sites, come from samples. All owners still add up.
    pub is_estimate: bool,
    /// Where they were allocated, largest first. Empty unless backtraces were on.
    pub sites: Vec<Site>,
}

/// The blocks of an [`Owner`] that one chain of calls allocated.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[non_exhaustive]
pub struct Site {
    /// The calls in the program's own code, innermost first. They have files and lines if the
    /// program has debug information.
    pub frames: Vec<String>,
    /// How many blocks there are.
    pub blocks: u64,
    /// The bytes that they were asked to have.
    pub bytes: u64,
}

impl Owner {
    /// What reports call it: its label, else its function, else its kind.
    pub fn name(&self) -> &str {
        match (self.label.as_ref().or(self.function.as_ref()), &self.pool) {
            (Some(name), _) => name,
            (None, Some(_)) => "unlabelled",
            (None, None) => "plain allocations",
        }
    }

    /// What makes it the same owner in another snapshot.
    fn key(&self) -> [Option<&str>; 3] {
        [&self.label, &self.function, &self.pool].map(Option::as_deref)
    }
}

/// The owners on `card`, largest first. It makes no call to the driver.
pub(super) fn on(card: &Card) -> Vec<Owner> {
    // Different scopes can have one path, and different stacks the same frames.
    let mut by_name = BTreeMap::<_, (bool, BTreeMap<Vec<String>, Amount>)>::new();
    for share in census::of(card) {
        let frames = share.stack.as_ref().map_or(&[][..], |stack| stack.frames());
        let label = share.label.path().as_deref().map(String::from);
        let function = frames.first().filter(|_| label.is_none());
        let key = (label, function.map(|frame| function_of(frame)), share.pool);
        let (is_estimate, sites) = by_name.entry(key).or_default();
        *is_estimate |= share.is_estimate;
        *sites.entry(frames.to_vec()).or_default() += share.amount;
    }
    let owner = |((label, function, pool), (is_estimate, sites)): (_, (_, BTreeMap<_, _>))| {
        let site = |(frames, Amount { blocks, bytes })| Site {
            frames,
            blocks,
            bytes,
        };
        let mut sites: Vec<_> = sites.into_iter().map(site).collect();
        Owner {
            label,
            function,
            pool,
            blocks: sites.iter().map(|site| site.blocks).sum(),
            bytes: sites.iter().map(|site| site.bytes).sum(),
            is_estimate,
            sites: (sites.extract_if(.., |site| !site.frames.is_empty())).collect(),
        }
    };
    largest_first(by_name.into_iter().map(owner))
}

/// What the owners in `these` have more than in `those`, largest first.
pub(super) fn excess(these: &[Owner], those: &[Owner]) -> Vec<Owner> {
    let (nobody, nowhere) = (Owner::default(), Site::default());
    let those: BTreeMap<_, _> = those.iter().map(|owner| (owner.key(), owner)).collect();
    let gain = |now: u64, before| now.checked_sub(before).filter(|&bytes| bytes > 0);
    largest_first(these.iter().filter_map(|this| {
        let that = those.get(&this.key()).copied().unwrap_or(&nobody);
        let sites = this.sites.iter().filter_map(|site| {
            let twin = that.sites.iter().find(|twin| twin.frames == site.frames);
            let twin = twin.unwrap_or(&nowhere);
            Some(Site {
                bytes: gain(site.bytes, twin.bytes)?,
                blocks: site.blocks.saturating_sub(twin.blocks),
                frames: site.frames.clone(),
            })
        });
        Some(Owner {
            bytes: gain(this.bytes, that.bytes)?,
            blocks: this.blocks.saturating_sub(that.blocks),
            is_estimate: this.is_estimate || that.is_estimate,
            sites: sites.collect(),
            ..this.clone()
        })
    }))
}

fn largest_first(owners: impl Iterator<Item = Owner>) -> Vec<Owner> {
    let mut owners: Vec<_> = owners.collect();
    owners.sort_by_key(|owner| Reverse(owner.bytes));
    for owner in &mut owners {
        owner.sites.sort_by_key(|site| Reverse(site.bytes));
    }
    owners
}

/// A table of the largest owners. Each row starts a new line.
pub struct Table<'a>(pub &'a [Owner]);

impl fmt::Display for Table<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (shown, rest) = self.0.split_at(self.0.len().min(SHOWN_OWNERS));
        for (rank, owner) in shown.iter().enumerate() {
            write!(f, "\n  {:>11}  {owner}", Bytes(owner.bytes))?;
            let sites = if rank < DETAILED_OWNERS {
                SHOWN_SITES
            } else {
                0
            };
            for site in owner.sites.iter().take(sites) {
                let mut lead = Bytes(site.bytes).to_string() + " from";
                for frame in site.frames.iter().take(SHOWN_FRAMES) {
                    write!(f, "\n{lead:>31} {}", printable(frame))?;
                    lead = "in".into();
                }
            }
        }
        if !rest.is_empty() {
            let bytes = Bytes(
                rest.iter()
                    .map(|owner| owner.bytes)
                    .fold(0, u64::saturating_add),
            );
            write!(f, "\n  {bytes:>11}  {} smaller owners", rest.len())?;
        }
        Ok(())
    }
}

/// Names the owner and counts its blocks, as in `kv-cache (64 blocks)`.
impl fmt::Display for Owner {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = printable(self.name());
        let about = if self.is_estimate && self.label.is_none() {
            "about "
        } else {
            ""
        };
        let plural = if self.blocks == 1 { "" } else { "s" };
        write!(f, "{name} ({about}{} block{plural}", self.blocks)?;
        match self.pool.as_deref() {
            Some(DEFAULT_POOL) => write!(f, ")"),
            Some(pool) => write!(f, " in pool {pool:?})"),
            None => write!(f, " from the driver)"),
        }
    }
}
