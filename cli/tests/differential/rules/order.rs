//! Streams, events and waits: which work is behind which.

use std::ops::{BitOr, BitOrAssign};

use super::{State, require};
use crate::program::{On, Step, Wait, card_of};

pub const MAX_WORK: usize = 512;

/// A set of pieces of queued work, as bits.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct Work([u128; MAX_WORK / 128]);

impl Work {
    pub fn covers(self, other: Self) -> bool {
        self | other == self
    }
}

impl BitOr for Work {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(std::array::from_fn(|word| self.0[word] | other.0[word]))
    }
}

impl BitOrAssign for Work {
    fn bitor_assign(&mut self, other: Self) {
        *self = *self | other;
    }
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Key {
    Created(usize),
    Legacy { context: usize },
    PerThread { context: usize, thread: usize },
}

impl Key {
    pub fn of(step: &Step) -> Self {
        let (context, thread) = (step.context, step.thread);
        match step.stream {
            On::Stream(slot) => Self::Created(slot),
            On::Legacy => Self::Legacy { context },
            On::PerThread => Self::PerThread { context, thread },
        }
    }

    pub fn is_of_thread(self, wanted: usize) -> bool {
        matches!(self, Self::PerThread { thread, .. } if thread == wanted)
    }
}

#[derive(Clone, Copy)]
pub struct Stream {
    pub context: usize,
    pub is_blocking: bool,
    /// Whether the program itself has created a stream with this handle.
    pub is_seen: bool,
    pub work: Work,
}

#[derive(Clone)]
pub struct Event {
    pub context: usize,
    work: Work,
}

impl State {
    pub(super) fn create_stream(&mut self, step: &Step, is_blocking: bool) -> Option<()> {
        // tallow leaves a stream to the driver if it has not seen its creation.
        self.cards[card_of(step.context)].has_second_pool |= !step.caller.is_program();
        require(matches!(step.stream, On::Stream(_)))?;
        let stream = Stream {
            context: step.context,
            is_blocking,
            is_seen: step.caller.is_program(),
            work: Work::default(),
        };
        require(self.streams.insert(Key::of(step), stream).is_none())
    }

    pub(super) fn destroy_stream(&mut self, step: &Step) -> Option<Stream> {
        require(matches!(step.stream, On::Stream(_)) && !self.has_waiters)?;
        let key = self.idle_stream(step)?;
        self.streams.remove(&key)
    }

    /// The step's stream. A default one begins at its first use.
    pub(super) fn stream(&mut self, step: &Step) -> Option<Stream> {
        if !matches!(step.stream, On::Stream(_)) {
            let stream = Stream {
                context: step.context,
                is_blocking: true,
                is_seen: true,
                work: Work::default(),
            };
            self.streams.entry(Key::of(step)).or_insert(stream);
        }
        self.streams.get(&Key::of(step)).copied()
    }

    /// The step's stream, if no capture forbids its ordinary use.
    pub(super) fn idle_stream(&mut self, step: &Step) -> Option<Key> {
        self.stream(step)?;
        let key = Key::of(step);
        require(!self.is_kept_by_capture(key)).map(|()| key)
    }

    /// Puts the step's stream behind `work`, and returns all that it is then behind.
    pub(super) fn order_behind(&mut self, step: &Step, work: Work) -> Option<Work> {
        let key = self.idle_stream(step)?;
        let Stream {
            context,
            is_blocking,
            work: own,
            ..
        } = self.streams[&key];
        let legacy = self.streams.get(&Key::Legacy { context });
        let context = self.contexts.get_mut(&context)?;
        let implied = match (key, legacy) {
            (Key::Legacy { .. }, _) => context.blocking_work,
            (_, Some(legacy)) if is_blocking => legacy.work,
            _ => Work::default(),
        };
        let all = own | implied | work;
        context.work |= all;
        if is_blocking {
            context.blocking_work |= all;
        }
        self.streams.get_mut(&key)?.work = all;
        Some(all)
    }

    pub(super) fn work_on(&mut self, step: &Step) -> Option<Work> {
        self.order_behind(step, Work::default())
    }

    /// Queues one piece of work, and returns that piece alone.
    pub(super) fn queue(&mut self, step: &Step) -> Option<Work> {
        let mut piece = Work::default();
        *piece.0.get_mut(self.queued / 128)? = 1 << (self.queued % 128);
        self.queued += 1;
        self.order_behind(step, piece).map(|_| piece)
    }

    pub(super) fn is_held(&self, work: Work) -> bool {
        self.holds.values().any(|&hold| work.covers(hold))
    }

    pub(super) fn wait_for(&mut self, work: Work) -> Option<()> {
        self.finished |= work;
        require(!self.is_held(work))
    }

    pub(super) fn work_on_card(&self, card: usize) -> Work {
        let contexts = self.contexts.iter().filter(|(id, _)| card_of(**id) == card);
        contexts.fold(Work::default(), |work, (_, context)| work | context.work)
    }

    pub(super) fn awaited(&mut self, step: &Step, wait: Wait) -> Option<Work> {
        require(self.may_call_unsafely(step))?;
        match wait {
            Wait::Stream | Wait::PollStream => self.work_on(step),
            Wait::Event(event) | Wait::PollEvent(event) => Some(self.events.get(&event)?.work),
            Wait::Context | Wait::NamedContext => {
                require(wait == Wait::Context || self.machine.has_version(13000))?;
                require(!self.is_capturing_in(step.context))?;
                Some(self.contexts[&step.context].work)
            }
        }
    }

    pub(super) fn wait_aside(&mut self, step: &Step, wait: Wait) -> Option<()> {
        require(!matches!(wait, Wait::PollStream | Wait::PollEvent(_)))?;
        require(self.capture.is_none() && step.stream != On::PerThread)?;
        self.has_waiters = true;
        let work = self.awaited(step, wait)?;
        require(self.is_held(work))
    }

    pub(super) fn hold(&mut self, step: &Step, hold: usize, block: Option<usize>) -> Option<()> {
        self.idle_stream(step)?;
        let piece = match block {
            Some(block) => self.kernel(step, block)?,
            None => self.queue(step)?,
        };
        require(self.holds.insert(hold, piece).is_none())
    }

    pub(super) fn create_event(&mut self, step: &Step, slot: usize) -> Option<()> {
        let event = Event {
            context: step.context,
            work: Work::default(),
        };
        require(self.events.insert(slot, event).is_none())
    }

    pub(super) fn record(&mut self, step: &Step, event: usize) -> Option<()> {
        require(self.stream(step)?.context == step.context)?;
        let work = self.work_on(step)?;
        self.set_event(step, event, work)
    }

    pub(super) fn record_context(&mut self, step: &Step, event: usize) -> Option<()> {
        require(self.machine.has_version(12050) && !self.is_capturing_in(step.context))?;
        self.set_event(step, event, self.contexts[&step.context].work)
    }

    fn set_event(&mut self, step: &Step, event: usize, work: Work) -> Option<()> {
        let event = self.events.get_mut(&event)?;
        event.work = work;
        require(event.context == step.context)
    }

    pub(super) fn wait_event(&mut self, step: &Step, event: usize) -> Option<()> {
        self.order_behind(step, self.events.get(&event)?.work)
            .map(drop)
    }

    /// Only where the answer does not depend on how fast the card is.
    pub(super) fn query_event(&mut self, step: &Step, event: usize) -> Option<()> {
        let work = self.awaited(step, Wait::Event(event))?;
        require(self.finished.covers(work) || self.is_held(work))
    }
}
