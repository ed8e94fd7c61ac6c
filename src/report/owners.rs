//! Live blocks, added up by who allocated them.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::fmt;

use super::backtraces::Stack;
use super::labels::{Label, printable};
use crate::Bytes;
use crate::card::Card;
use crate::runtime::Runtime;

const DEFAULT_POOL: &str = "default";
const SHOWN_OWNERS: usize = 10;
/// Only the largest owners are shown with their call stacks.
const DETAILED_OWNERS: usize = 3;
const SHOWN_SITES: usize = 2;
const SHOWN_FRAMES: usize = 4;

/// The live blocks that have one label and come from one pool.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct Owner {
    /// What [`with_label`](crate::with_label) was given, with the scopes around it.
    pub label: Option<String>,
    /// The pool's name. `None` for blocks that the driver serves.
    pub pool: Option<String>,
    /// How many blocks there are.
    pub blocks: u64,
    /// The bytes that they were asked to have.
    pub bytes: u64,
    /// Where they were allocated, largest first. Empty unless backtraces are on.
    pub sites: Vec<Site>,
}

/// The blocks of an [`Owner`] that one chain of calls allocated.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct Site {
    /// The calls, innermost first. They have files and lines if the program has debug information.
    pub frames: Vec<String>,
    /// How many blocks there are.
    pub blocks: u64,
    /// The bytes that they were asked to have.
    pub bytes: u64,
}

/// A number of blocks and their bytes.
type Amount = (u64, u64);

/// The owners on `card`, largest first. It makes no call to the driver.
pub(super) fn on(card: &Card) -> Vec<Owner> {
    let own = card.lanes().live_blocks(None);
    let own = own.iter().map(|(pool, block)| (Some(pool.name()), *block));
    let drivers = Runtime::if_open().map(|runtime| runtime.driver_blocks().on(card));
    let drivers = drivers.into_iter().flatten().map(|block| (None, block));

    let mut by_stack = BTreeMap::new();
    for (pool, block) in own.chain(drivers) {
        let stack = Stack::of_block(block.address);
        let key = (
            Label(block.label),
            pool,
            stack.as_ref().map(|stack| stack.id),
        );
        let (_, (blocks, bytes)) = by_stack.entry(key).or_insert((stack, (0, 0)));
        *blocks += 1;
        *bytes += block.requested;
    }

    // Different scopes can have one path, and different stacks the same frames.
    let mut by_name = BTreeMap::<_, BTreeMap<Vec<String>, Amount>>::new();
    for ((label, pool, _), (stack, (blocks, bytes))) in by_stack {
        let frames = stack
            .map(|stack| stack.frames().to_vec())
            .unwrap_or_default();
        let site = by_name
            .entry((label.path(), pool))
            .or_default()
            .entry(frames)
            .or_default();
        *site = (site.0 + blocks, site.1 + bytes);
    }
    let owners = by_name.into_iter().map(|((label, pool), sites)| {
        let sites = sites.into_iter().map(|(frames, (blocks, bytes))| Site {
            frames,
            blocks,
            bytes,
        });
        let mut sites: Vec<_> = sites.collect();
        Owner {
            label: label.as_deref().map(String::from),
            pool: pool.map(String::from),
            blocks: sites.iter().map(|site| site.blocks).sum(),
            bytes: sites.iter().map(|site| site.bytes).sum(),
            sites: sites
                .extract_if(.., |site| !site.frames.is_empty())
                .collect(),
        }
    });
    largest_first(owners)
}

/// What the owners in `these` have more than in `those`, largest first.
pub(super) fn excess(these: &[Owner], those: &[Owner]) -> Vec<Owner> {
    let nobody = Owner::default();
    let those: BTreeMap<_, _> = those
        .iter()
        .map(|owner| ((&owner.label, &owner.pool), owner))
        .collect();
    largest_first(these.iter().filter_map(|this| {
        let that = those
            .get(&(&this.label, &this.pool))
            .copied()
            .unwrap_or(&nobody);
        let sites = this.sites.iter().filter_map(|site| {
            let twin = that.sites.iter().find(|twin| twin.frames == site.frames);
            let (blocks, bytes) = gain(
                (site.blocks, site.bytes),
                twin.map_or((0, 0), |twin| (twin.blocks, twin.bytes)),
            )?;
            Some(Site {
                frames: site.frames.clone(),
                blocks,
                bytes,
            })
        });
        let (blocks, bytes) = gain((this.blocks, this.bytes), (that.blocks, that.bytes))?;
        Some(Owner {
            label: this.label.clone(),
            pool: this.pool.clone(),
            blocks,
            bytes,
            sites: sites.collect(),
        })
    }))
}

fn gain(now: Amount, before: Amount) -> Option<Amount> {
    (now.1 > before.1).then(|| (now.0.saturating_sub(before.0), now.1 - before.1))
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
pub(super) struct Table<'a>(pub(super) &'a [Owner]);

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
                    write!(f, "\n{lead:>31} {frame}")?;
                    lead = "in".into();
                }
            }
        }
        if !rest.is_empty() {
            let bytes = Bytes(rest.iter().map(|owner| owner.bytes).sum());
            write!(f, "\n  {bytes:>11}  {} smaller owners", rest.len())?;
        }
        Ok(())
    }
}

/// Names the owner and counts its blocks, as in `kv-cache (64 blocks)`.
impl fmt::Display for Owner {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let label = printable(self.label.as_deref().unwrap_or("unlabelled"));
        let plural = if self.blocks == 1 { "" } else { "s" };
        write!(f, "{label} ({} block{plural}", self.blocks)?;
        match self.pool.as_deref() {
            Some(DEFAULT_POOL) => write!(f, ")"),
            Some(pool) => write!(f, " in pool {pool:?})"),
            None => write!(f, " from the driver)"),
        }
    }
}
