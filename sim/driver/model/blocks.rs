//! The race detector: it follows an allocator's blocks to the physical bytes behind them.
//!
//! It judges reuse, not a program's own sharing. Two streams may use one block in any order, but
//! all work on a block must be ordered behind all work on earlier blocks with the same bytes.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use super::Driver;
use crate::protocol::Rule;
use crate::support::clock::{Clock, Stamp};
use crate::support::table::Handle;

pub struct Block {
    end: u64,
    /// The physical bytes behind the block.
    pieces: Vec<(Handle, Range<u64>)>,
    /// The work on earlier blocks that the host did not know finished when this one began.
    earlier: Clock,
    uses: Clock,
    /// Set once a graph refers to the block. See [`Captured`].
    reused: Option<Arc<AtomicBool>>,
    /// It is of a pool that graphs share.
    is_shared: bool,
    /// It had contents when it began.
    is_filled: bool,
}

/// A block as a graph remembers it. The graph may replay after the block has ended, but not after
/// another block has had its bytes, unless both are shared.
#[derive(Clone)]
pub struct Captured {
    range: Range<u64>,
    reused: Arc<AtomicBool>,
    is_shared: bool,
}

impl Driver {
    fn pieces(&self, range: &Range<u64>) -> Vec<(Handle, Range<u64>)> {
        let pieces = self.regions_in(range).map(|(start, region)| {
            let (from, to) = (start.max(range.start), region.end.min(range.end));
            (region.physical, from - start..to - start)
        });
        pieces.collect()
    }

    pub fn begin_block(&mut self, address: u64, bytes: u64, is_shared: bool) {
        let range = address..address.saturating_add(bytes);
        let pieces = self.pieces(&range);
        if pieces.iter().map(|(_, p)| p.end - p.start).sum::<u64>() != bytes {
            let message = format_args!("the new block {range:x?} is not all mapped");
            return self.violation(Rule::UnmappedAddress, message);
        }
        let mut earlier = Clock::default();
        let mut overlapped = None;
        for (physical, piece) in &pieces {
            let history = &mut self.physical[*physical].history;
            overlapped = overlapped.or(history.live_blocks(piece).next());
            history.past_work(piece, &mut earlier, |stamp| self.timelines.is_known(stamp));
            history.begin(piece.clone(), address, is_shared);
        }
        if let Some(other) = overlapped {
            let message = format_args!("the new block {range:x?} shares bytes with {other:#x}");
            self.violation_at(other, Rule::OverlappingBlocks, message);
        }
        let block = Block {
            end: range.end,
            pieces,
            earlier,
            uses: Clock::default(),
            reused: None,
            is_shared,
            is_filled: false,
        };
        self.blocks.insert(address, block);
    }

    pub fn note_filled(&mut self, address: u64) {
        if let Some(block) = self.blocks.get_mut(&address) {
            block.is_filled = true;
        }
    }

    pub fn end_block(&mut self, address: u64) {
        let Some(mut block) = self.blocks.remove(&address) else {
            let message = format_args!("{address:#x} ended, but is not a live block");
            return self.violation_at(address, Rule::OutsideBlock, message);
        };
        // An unused block proves nothing about the work before it, so that stays on record.
        let was_used = !block.uses.is_empty();
        block.uses.retain(|stamp| !self.timelines.is_known(stamp));
        for (physical, piece) in block.pieces {
            let Some(physical) = self.physical.get_mut(physical) else {
                continue;
            };
            if was_used {
                physical.history.remember(piece.clone(), &block.uses);
            }
            let reused = block.reused.as_ref().map(Arc::downgrade);
            physical.history.end(piece, reused, block.is_shared);
        }
    }

    /// The addresses of the live block that holds `address`.
    pub(super) fn block_at(&self, address: u64) -> Option<Range<u64>> {
        let (&start, block) = self.blocks.range(..=address).next_back()?;
        (address < block.end).then_some(start..block.end)
    }

    /// The same, if it began empty and no work has used it yet.
    pub(super) fn unused_block_at(&self, address: u64) -> Option<Range<u64>> {
        let is_unused = |block: &Block| !block.is_filled && block.uses.is_empty();
        (self.block_at(address)).filter(|range| is_unused(&self.blocks[&range.start]))
    }

    /// Checks and records that the work `stamp` touches `range`.
    pub(super) fn use_block(&mut self, range: &Range<u64>, stamp: Stamp) {
        let found = self.blocks.range_mut(..=range.start).next_back();
        let Some((&start, block)) = found.filter(|(_, block)| range.end <= block.end) else {
            let mut pages = self.regions_in(range).map(|r| &self.physical[r.1.physical]);
            let is_managed = pages.any(|page| page.history.has_blocks);
            drop(pages);
            if is_managed {
                let message = format_args!("{range:x?} is not inside a live block");
                self.violation_at(range.start, Rule::OutsideBlock, message);
            }
            return;
        };
        block.uses.add(stamp);
        if let Some(earlier) = self.timelines.unordered(stamp.timeline, &block.earlier) {
            block.earlier = Clock::default();
            let (new, old) = (
                self.describe(stamp.timeline),
                self.describe(earlier.timeline),
            );
            let message = format_args!(
                "work on {new} uses the block {start:#x}, but is not ordered behind work on {old} \
                 that used an earlier block with the same bytes"
            );
            self.violation_at(start, Rule::UnorderedReuse, message);
        }
    }

    pub(super) fn capture_block(&mut self, address: u64) -> Option<Captured> {
        let range = self.block_at(address)?;
        let block = self.blocks.get_mut(&range.start)?;
        let reused = block.reused.get_or_insert_default().clone();
        Some(Captured {
            range,
            reused,
            is_shared: block.is_shared,
        })
    }

    /// Checks and records a replay's use of a captured block. Returns the block's addresses if it
    /// has ended, and `None` if it is still live and to be judged as any other.
    pub(super) fn replay_block(&mut self, captured: &Captured, stamp: Stamp) -> Option<Range<u64>> {
        let Captured {
            range,
            reused,
            is_shared,
        } = captured;
        let live = self
            .blocks
            .get(&range.start)
            .and_then(|b| b.reused.as_ref());
        if live.is_some_and(|live| Arc::ptr_eq(live, reused)) {
            return None;
        }
        let mut is_reused = reused.load(Relaxed);
        for (physical, piece) in self.pieces(range) {
            let history = &mut self.physical[physical].history;
            let may_share =
                |other| *is_shared && self.blocks.get(&other).is_some_and(|b| b.is_shared);
            is_reused |= !history.live_blocks(&piece).all(may_share);
            let mut work = Clock::default();
            history.past_work(&piece, &mut work, |stamp| self.timelines.is_known(stamp));
            work.add(stamp);
            history.remember(piece, &work);
        }
        if is_reused {
            let message = format_args!("the captured block {range:x?} has been given to another");
            self.violation_at(range.start, Rule::ReplayIntoReusedMemory, message);
        }
        Some(range.clone())
    }
}
