//! Blocks: who may touch and free them, and how much memory a program may fairly ask for.

use tallow_sim::{MIB, Quirk};

use super::order::Work;
use super::{State, require};
use crate::program::{Caller, Source, Step, THREADS, card_of};

const PAGE: u64 = 2 * MIB;
/// The driver's pools grow and shrink in steps of this size.
const POOL_STEP: u64 = 32 * MIB;
/// What libraries may hold on a card. Beyond tallow's headroom nothing can be kept for them.
const LIBRARY_BYTES: u64 = 24 * MIB;

/// A block counts for all the pages that it could touch.
fn cost(bytes: u64) -> u64 {
    bytes.next_multiple_of(PAGE) + PAGE
}

#[derive(Clone, Default)]
pub struct Card {
    pub uses_own_pool: bool,
    /// Whether the other card has access to the default pool.
    pub is_open: bool,
    /// What graphs may have taken since their memory was last trimmed.
    pub graph_bytes: u64,
    /// Whether a pool of the driver's may serve the program beside tallow.
    pub has_second_pool: bool,
    /// The cost of the largest block that the default pool has had.
    largest: u64,
    /// Blocks that were freed on a stream.
    freed: Vec<Block>,
}

#[derive(Clone)]
pub struct Block {
    card: usize,
    context: usize,
    cost: u64,
    /// Never `Async`, but the pool that this meant.
    source: Source,
    allocator: Caller,
    is_written: bool,
    /// The work that any further use must be behind.
    pub uses: Work,
    pub is_of_graph: bool,
    /// A graph's block has memory only from a launch to its free.
    pub is_live: bool,
}

impl Block {
    fn is_pooled(&self) -> bool {
        matches!(self.source, Source::DefaultPool | Source::OwnPool)
    }

    fn may_be_freed_by(&self, caller: Caller) -> bool {
        match caller {
            Caller::Program | Caller::Respelled => true,
            Caller::Runtime => !matches!(self.source, Source::Array | Source::Pages),
            // The driver's own free can know only the driver's own blocks.
            Caller::Library => self.allocator == Caller::Library,
        }
    }
}

impl State {
    /// What may still be allocated on a card: from the default pool, by a stream that is behind
    /// `work`, or in any other way.
    ///
    /// The simulated pool hands out memory whose free is still queued, where a real one would wait
    /// for the free. So memory that is behind a hold counts as taken, except for a stream that is
    /// behind that hold already. Where there are two pools, or two stand in for one, that exception
    /// ends, and either may keep from others what the host has not seen freed.
    pub(super) fn room(&self, card: usize, work: Option<Work>) -> u64 {
        let (machine, own) = (self.machine, &self.cards[card]);
        let is_out_of_reach = |block: &&Block| {
            let mut holds = self.holds.values();
            let is_behind = |hold| !own.has_second_pool && work.is_some_and(|w| w.covers(hold));
            let is_of_another_pool = match work {
                Some(_) => block.source == Source::OwnPool,
                None => own.has_second_pool,
            };
            holds.any(|&hold| block.uses.covers(hold) && !is_behind(hold))
                || (is_of_another_pool && !self.finished.covers(block.uses))
        };
        let live = self
            .blocks
            .values()
            .filter(|block| block.card == card && !block.is_of_graph);
        let blocks = live.chain(own.freed.iter().filter(is_out_of_reach));
        let contexts = self.contexts.keys().filter(|&&id| card_of(id) == card);
        let taken = [
            blocks.map(|block| block.cost).sum(),
            contexts.count() as u64 * machine.context_bytes(),
            own.graph_bytes,
            u64::from(own.has_second_pool) * 2 * POOL_STEP,
            u64::from(machine.libraries_allocate) * (machine.card_bytes / 16 + POOL_STEP),
            8 * PAGE,
        ];
        machine.card_bytes.saturating_sub(taken.iter().sum())
    }

    /// The most that any stream may allocate in a context.
    pub fn room_in(&self, context: usize) -> u64 {
        self.room(card_of(context), Some(Work::default()))
            .saturating_sub(2 * PAGE)
    }

    pub(super) fn allocate(
        &mut self,
        step: &Step,
        slot: usize,
        bytes: u64,
        asked: Source,
    ) -> Option<()> {
        let is_queued = asked.is_queued();
        let context = if is_queued {
            self.stream(step)?.context
        } else {
            step.context
        };
        let card = card_of(context);
        let source = match asked {
            Source::Async if self.cards[card].uses_own_pool => Source::OwnPool,
            Source::Async => Source::DefaultPool,
            _ => asked,
        };
        self.check_source(step, card, bytes, asked)?;
        self.cards[card].has_second_pool |=
            asked == Source::DefaultPool || source == Source::OwnPool;

        let is_of_graph = is_queued && self.is_captured(step);
        require(is_of_graph || self.may_call_unsafely(step))?;
        let (uses, behind) = match is_queued && !is_of_graph {
            true => (self.queue(step)?, self.work_on(step)?),
            false => Default::default(),
        };
        let (cost, is_default) = (cost(bytes), source == Source::DefaultPool && !is_of_graph);
        require(cost <= self.room(card, is_default.then_some(behind)))?;
        if is_of_graph {
            self.cards[card].graph_bytes += cost;
            self.capture_allocation(slot, cost)?;
        }
        let cost = match is_default {
            true => self.pinned_by(card, cost),
            false => cost,
        };
        let block = Block {
            card,
            context,
            cost,
            source,
            allocator: step.caller,
            is_written: false,
            uses,
            is_of_graph,
            is_live: !is_of_graph,
        };
        require(self.blocks.insert(slot, block).is_none())
    }

    /// Without virtual memory, a pool's block may lie where a larger one was, and pin all of that.
    fn pinned_by(&mut self, card: usize, cost: u64) -> u64 {
        let largest = &mut self.cards[card].largest;
        *largest = cost.max(*largest);
        match self.machine.quirk {
            Some(Quirk::NoVirtualMemory) => *largest,
            _ => cost,
        }
    }

    fn check_source(&self, step: &Step, card: usize, bytes: u64, source: Source) -> Option<()> {
        require(source != Source::Pages || self.machine.quirk != Some(Quirk::NoVirtualMemory))?;
        // The simulated driver keeps managed memory on the host, in full.
        require(source != Source::Managed || bytes <= MIB)?;
        if step.caller.is_program() {
            return Some(());
        }
        require(
            self.machine.libraries_allocate && matches!(source, Source::Async | Source::Plain),
        )?;
        let freed = self.cards[card].freed.iter();
        let blocks = self
            .blocks
            .values()
            .chain(freed.filter(|block| self.is_held(block.uses)));
        let hidden = blocks.filter(|block| block.card == card && !block.allocator.is_program());
        require(hidden.map(|block| block.cost).sum::<u64>() + cost(bytes) <= LIBRARY_BYTES)
    }

    pub(super) fn free_async(&mut self, step: &Step, slot: usize) -> Option<()> {
        let block = self.blocks.get(&slot)?.clone();
        require(block.may_be_freed_by(step.caller))?;
        if self.is_captured(step) {
            self.capture_free(slot)?;
            return self.blocks.remove(&slot).map(drop);
        }
        require(block.is_pooled() || block.source == Source::Plain)?;
        require(self.may_call_unsafely(step))?;
        self.touch(step, &[slot])?;
        let uses = self.work_on(step)?;
        if !block.is_of_graph {
            self.cards[block.card].freed.push(Block { uses, ..block });
        }
        self.end_block(slot)
    }

    pub(super) fn free(&mut self, step: &Step, slot: usize) -> Option<()> {
        let block = self.blocks.get(&slot)?.clone();
        require(block.is_live && block.may_be_freed_by(step.caller))?;
        require(self.may_call_unsafely(step))?;
        if !block.is_pooled() && block.source != Source::Pages {
            require(self.capture.is_none())?;
            self.wait_for(self.work_on_card(block.card))?;
        }
        require(self.finished.covers(block.uses))?;
        self.end_block(slot)
    }

    fn end_block(&mut self, slot: usize) -> Option<()> {
        if self.keeps_for_next_launch(slot)? {
            self.blocks.get_mut(&slot)?.is_live = false;
        } else {
            self.blocks.remove(&slot);
        }
        Some(())
    }

    /// Pools and pages belong to no context, so their blocks live on.
    pub(super) fn end_blocks_of(&mut self, context: usize) -> Option<()> {
        for (slot, block) in self.blocks.clone() {
            if block.context == context && !block.is_pooled() && block.source != Source::Pages {
                require(self.finished.covers(block.uses))?;
                self.end_block(slot)?;
            }
        }
        Some(())
    }

    /// Queues or captures work on blocks, and returns the piece that was queued.
    pub(super) fn touch(&mut self, step: &Step, slots: &[usize]) -> Option<Work> {
        for slot in slots {
            require(self.blocks.get(slot)?.source != Source::Array)?;
        }
        if self.is_captured(step) {
            return self.capture_touch(slots).map(|()| Work::default());
        }
        let behind = self.work_on(step)? | self.finished;
        let piece = self.queue(step)?;
        for slot in slots {
            let block = self.blocks.get_mut(slot)?;
            require(block.is_live && behind.covers(block.uses))?;
            block.uses |= piece;
        }
        Some(piece)
    }

    pub(super) fn kernel(&mut self, step: &Step, slot: usize) -> Option<Work> {
        let context = self.stream(step)?.context;
        let block = self.blocks.get(&slot)?;
        let is_open = match block.source {
            Source::DefaultPool => self.cards[block.card].is_open && !block.is_of_graph,
            Source::Plain | Source::Pitched => {
                self.contexts[&context].has_peer && block.context == block.card
            }
            _ => false,
        };
        require(block.card == card_of(context) || (is_open && !self.is_captured(step)))?;
        self.touch(step, &[slot])
    }

    pub(super) fn fill(&mut self, step: &Step, slot: usize) -> Option<()> {
        self.kernel(step, slot)?;
        let is_captured = self.is_captured(step);
        let block = self.blocks.get_mut(&slot)?;
        // A captured fill may never run. A graph's own block cannot be read unless it has.
        block.is_written |= !is_captured || !block.is_live;
        Some(())
    }

    pub(super) fn copy(&mut self, step: &Step, to: usize, from: usize) -> Option<()> {
        require(to != from && self.blocks.get(&from)?.is_written)?;
        let card = card_of(self.stream(step)?.context);
        let sides = [self.blocks.get(&to)?, self.blocks.get(&from)?];
        require(sides.iter().any(|side| side.card == card))?;
        // Without peer access, tallow has to see a copy between cards to make it work.
        let is_open = self.machine.quirk != Some(Quirk::NoPeerAccess);
        require(step.caller.is_program() || is_open || sides[0].card == sides[1].card)?;
        require(
            sides
                .iter()
                .all(|side| side.card == card || side.source != Source::Pages),
        )?;
        self.touch(step, &[to, from]).map(drop)
    }

    pub(super) fn read(&mut self, step: &Step, slot: usize) -> Option<()> {
        require(self.may_call_unsafely(step) && self.blocks.get(&slot)?.is_written)?;
        self.kernel(step, slot)?;
        let work = self.work_on(step)?;
        self.wait_for(work)
    }

    pub(super) fn describe(&self, step: &Step, slot: usize) -> Option<()> {
        let block = self.blocks.get(&slot)?;
        require(step.caller.is_program() && block.is_live && block.source != Source::Array)
    }

    pub(super) fn take_free_memory(&mut self, step: &Step, source: Source) -> Option<()> {
        let card = card_of(step.context);
        require(step.caller.is_program() && self.capture.is_none())?;
        require(matches!(
            source,
            Source::Plain | Source::Pages | Source::Array
        ))?;
        self.check_source(step, card, 0, source)?;
        require(self.holds.is_empty() && self.room(card, None) > POOL_STEP)
    }

    pub(super) fn burst(&mut self, step: &Step, bytes: u64) -> Option<()> {
        require(step.caller.is_program() && self.capture.is_none())?;
        // What it left in a pool of the driver's would depend on how the threads overlapped.
        require(!self.cards[card_of(step.context)].uses_own_pool)?;
        let each = self.pinned_by(card_of(step.context), cost(bytes));
        require(THREADS as u64 * each <= self.room_in(step.context))
    }
}
