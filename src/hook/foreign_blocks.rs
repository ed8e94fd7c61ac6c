//! A list of live blocks that are the driver's, and that a card only counts.

use std::collections::BTreeMap;

use crate::heap::Block;
use crate::pool::Card;

/// Each with its card, by address.
pub(super) type ForeignBlocks = BTreeMap<u64, (&'static Card, Block)>;

pub(super) fn on_card(blocks: &ForeignBlocks, card: &Card) -> Vec<Block> {
    let on_card = (blocks.values()).filter(|(owner, _)| std::ptr::eq(*owner, card));
    on_card.map(|&(_, block)| block).collect()
}
