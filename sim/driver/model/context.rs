//! Contexts: their life, each thread's stack of them, and peer access.

use std::collections::BTreeMap;
use std::mem;

use super::{Driver, memo, thread};
use crate::protocol::{Code, MIB};
use crate::support::clock::Clock;
use crate::support::table::Handle;
use crate::{Result, require};

/// What a context takes on an H100, in whole pages, for when charges are on.
const CONTEXT_BYTES: u64 = 524 * MIB;

#[derive(Default)]
pub struct Context {
    pub card: usize,
    /// New after each reset, while the handle stays.
    pub id: u64,
    pub active: bool,
    pub retains: u64,
    /// The cards whose plain allocations this context may touch, as bits.
    pub peers: u64,
    /// The legacy stream, or zero until it is used.
    pub legacy: Handle,
    /// Each thread's own stream.
    pub per_thread: BTreeMap<u64, Handle>,
    /// All work queued in the context.
    pub work: Clock,
    /// All work queued on its blocking streams, the legacy one included.
    pub blocking_work: Clock,
    /// Memory taken for the context and its libraries.
    charged: u64,
}

impl Driver {
    /// Checks a context that the caller named.
    pub fn live_context(&self, context: Handle) -> Result<Handle> {
        let found = self.contexts.get(context).ok_or(Code::INVALID_CONTEXT)?;
        require(found.active, Code::CONTEXT_IS_DESTROYED)?;
        Ok(context)
    }

    pub fn current_context(&self) -> Result<Handle> {
        self.live_context(thread::context())
    }

    pub fn current_card(&self) -> Result<usize> {
        Ok(self.contexts[self.current_context()?].card)
    }

    /// The named context, or the current one for null.
    pub fn context_or_current(&self, context: Handle) -> Result<Handle> {
        match context {
            0 => self.current_context(),
            _ => self.live_context(context),
        }
    }

    pub fn retain_primary(&mut self, device: i32) -> Result<Handle> {
        let card = self.card(device)?;
        if self.cards[card].primary == 0 {
            self.cards[card].primary = self.inactive_context(card);
        }
        let context = self.cards[card].primary;
        if !self.contexts[context].active {
            self.activate(context)?;
        }
        self.contexts[context].retains += 1;
        Ok(context)
    }

    /// Returns the context if that was its last reference, for the caller to destroy.
    pub fn release_primary(&mut self, device: i32) -> Result<Option<Handle>> {
        let handle = self.cards[self.card(device)?].primary;
        let context = self.contexts.get_mut(handle).filter(|c| c.retains > 0);
        let context = context.ok_or(Code::INVALID_CONTEXT)?;
        context.retains -= 1;
        Ok((context.retains == 0 && context.active).then_some(handle))
    }

    pub fn active_primary(&self, device: i32) -> Result<Option<Handle>> {
        Ok(self
            .live_context(self.cards[self.card(device)?].primary)
            .ok())
    }

    pub fn create_context(&mut self, device: i32) -> Result<Handle> {
        let context = self.inactive_context(self.card(device)?);
        self.activate(context)?;
        self.push_context(context)?;
        Ok(context)
    }

    fn inactive_context(&mut self, card: usize) -> Handle {
        self.contexts.insert(Context {
            card,
            ..Context::default()
        })
    }

    fn activate(&mut self, context: Handle) -> Result {
        self.charge_context(context, CONTEXT_BYTES)?;
        self.contexts[context].id = self.new_id();
        self.contexts[context].active = true;
        Ok(())
    }

    /// Takes memory, if charges are on, that comes back when the context ends.
    pub(super) fn charge_context(&mut self, context: Handle, bytes: u64) -> Result<u64> {
        let bytes = if self.settings.charges { bytes } else { 0 };
        self.charge(self.contexts[context].card, bytes)?;
        self.contexts[context].charged += bytes;
        Ok(bytes)
    }

    pub(super) fn refund_context(&mut self, context: Handle, bytes: u64) {
        self.contexts[context].charged -= bytes;
        self.refund(self.contexts[context].card, bytes);
    }

    /// Ends a context with all that belongs to it. Pages and pools belong to none.
    pub fn destroy_context(&mut self, context: Handle) {
        memo::void_all();
        self.destroy_streams_of(context);
        self.events.remove_where(|event| event.context == context);
        self.unload_modules_of(context);
        self.arrays.remove_where(|array| array.context == context);
        self.free_allocations_of(context);
        let old = mem::take(&mut self.contexts[context]);
        self.refund(old.card, old.charged);
        self.contexts[context].card = old.card;
        self.contexts[context].retains = old.retains;
    }

    pub fn set_context(&mut self, context: Handle) -> Result {
        if context == 0 {
            self.pop_context().ok();
        } else {
            self.contexts.get(context).ok_or(Code::INVALID_CONTEXT)?;
            thread::set_context(context);
        }
        Ok(())
    }

    pub fn push_context(&mut self, context: Handle) -> Result {
        self.contexts.get(context).ok_or(Code::INVALID_CONTEXT)?;
        if thread::context() != 0 {
            let stack = self.context_stacks.entry(thread::id()).or_default();
            stack.push(thread::context());
        }
        thread::set_context(context);
        Ok(())
    }

    pub fn pop_context(&mut self) -> Result<Handle> {
        let popped = thread::context();
        require(popped != 0, Code::INVALID_CONTEXT)?;
        let stack = self.context_stacks.get_mut(&thread::id());
        thread::set_context(stack.and_then(Vec::pop).unwrap_or(0));
        Ok(popped)
    }

    pub fn set_peer_access(&mut self, peer: Handle, enabled: bool) -> Result {
        let context = self.current_context()?;
        let peer = self.contexts[self.live_context(peer)?].card;
        let card = self.contexts[context].card;
        require(peer != card, Code::INVALID_DEVICE)?;
        require(
            !enabled || self.can_reach(card, peer),
            Code::PEER_ACCESS_UNSUPPORTED,
        )?;
        let context = &mut self.contexts[context];
        match (context.peers >> peer & 1 == 1, enabled) {
            (true, true) => return Err(Code::PEER_ACCESS_ALREADY_ENABLED),
            (false, false) => return Err(Code::PEER_ACCESS_NOT_ENABLED),
            _ => context.peers ^= 1 << peer,
        }
        Ok(())
    }

    /// All work in a context, for a call that may not meet a capture there.
    pub fn context_work(&mut self, context: Handle) -> Result<Clock> {
        self.refuse_captures(Code::STREAM_CAPTURE_UNSUPPORTED, |c| c.context == context)?;
        self.check_fault()?;
        Ok(self.contexts[context].work.clone())
    }

    /// All work on a card.
    pub fn card_work(&self, card: usize) -> Clock {
        let mut work = Clock::default();
        let contexts = self.contexts.iter().filter(|(_, c)| c.card == card);
        contexts.for_each(|(_, context)| work.join(&context.work));
        work
    }

    /// Forgets the calling thread, which is ending. Its streams' work still runs.
    pub fn end_thread(&mut self) {
        self.context_stacks.remove(&thread::id());
        let contexts: Vec<_> = self.contexts.iter().map(|(handle, _)| handle).collect();
        for context in contexts {
            if let Some(stream) = self.contexts[context].per_thread.remove(&thread::id()) {
                self.remove_stream(stream);
            }
        }
    }
}
