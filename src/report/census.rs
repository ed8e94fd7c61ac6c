//! Counts a card's live blocks by pool, label and call stack.
//!
//! Where stacks were only sampled, the blocks that were passed over are dealt out among the samples
//! of their pool and label. So each stack's share is an estimate, and every total is exact.

use std::collections::BTreeMap;
use std::ops::AddAssign;
use std::sync::Arc;

use super::Label;
use crate::card::Card;
use crate::runtime::Runtime;
use crate::stacks::{Call, Origin, Stack};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Amount {
    pub(super) blocks: u64,
    pub(super) bytes: u64,
}

pub(super) struct Share {
    /// `None` for the driver's blocks.
    pub(super) pool: Option<String>,
    pub(super) label: Label,
    pub(super) stack: Option<Arc<Stack>>,
    pub(super) amount: Amount,
    pub(super) is_estimate: bool,
}

/// The blocks of one pool and label.
#[derive(Default)]
struct Group {
    unknown: Amount,
    passed_over: Amount,
    /// By the stack's id.
    sampled: BTreeMap<usize, Sampled>,
}

struct Sampled {
    stack: Arc<Stack>,
    seen: Amount,
    /// How many blocks, and bytes, it is likely to have among those that were passed over.
    unseen: (f64, f64),
}

pub(super) fn of(card: &Card) -> Vec<Share> {
    let own = card.lanes().live_blocks(None);
    let own = own.iter().map(|(pool, block)| (Some(pool.name()), *block));
    let drivers = Runtime::if_open().map(|runtime| runtime.driver_blocks().on(card));
    let drivers = drivers.into_iter().flatten().map(|block| (None, block));

    let mut groups = BTreeMap::<_, Group>::new();
    for (pool, block) in own.chain(drivers) {
        let Origin { label, call } = Origin::of(block.label);
        let group = groups.entry((pool, Label(label))).or_default();
        group.count(call, block.requested);
    }
    let shares = groups.into_iter().flat_map(|((pool, label), group)| {
        let share = move |(stack, amount, is_estimate)| Share {
            pool: pool.map(String::from),
            label,
            stack,
            amount,
            is_estimate,
        };
        group.deal_out().into_iter().map(share)
    });
    shares.filter(|share| share.amount.bytes > 0).collect()
}

impl Group {
    fn count(&mut self, call: Call, bytes: u64) {
        let amount = Amount { blocks: 1, bytes };
        match call {
            Call::Unknown => self.unknown += amount,
            Call::PassedOver => self.passed_over += amount,
            Call::Sampled { stack, interval } => {
                let sampled = self.sampled.entry(stack.id()).or_insert(Sampled {
                    stack,
                    seen: Amount::default(),
                    unseen: (0.0, 0.0),
                });
                let others = interval.saturating_sub(bytes) as f64;
                sampled.seen += amount;
                sampled.unseen.0 += others / bytes as f64;
                sampled.unseen.1 += others;
            }
        }
    }

    /// Each stack with its amount and whether that is an estimate, and then the rest. No stack gets
    /// more than its samples stand for, or a single one could be blamed for everything.
    fn deal_out(self) -> Vec<(Option<Arc<Stack>>, Amount, bool)> {
        let (mut rest, mut shares) = (self.passed_over, Vec::new());
        let claimed: f64 = self.sampled.values().map(|one| one.unseen.1).sum();
        let scale = (rest.bytes as f64 / claimed).min(1.0);
        for sampled in self.sampled.into_values() {
            let (mut amount, (blocks, bytes)) = (sampled.seen, sampled.unseen);
            let blocks = ((blocks * scale).round() as u64).min(rest.blocks);
            let bytes = ((bytes * scale).ceil() as u64).min(rest.bytes);
            (rest.blocks, rest.bytes) = (rest.blocks - blocks, rest.bytes - bytes);
            amount += Amount { blocks, bytes };
            shares.push((Some(sampled.stack), amount, bytes > 0));
        }
        let is_estimate = rest != self.passed_over;
        rest += self.unknown;
        shares.push((None, rest, is_estimate));
        shares
    }
}

impl AddAssign for Amount {
    fn add_assign(&mut self, other: Self) {
        self.blocks += other.blocks;
        self.bytes += other.bytes;
    }
}
