//! Streams: what a handle means, and the order between the legacy stream and the others.

use std::ops::{Index, IndexMut};

use super::capture::Position;
use super::{Driver, memo, thread};
use crate::protocol::Code;
use crate::support::clock::{Clock, Stamp};
use crate::support::contents::Effect;
use crate::support::table::{Handle, Table};
use crate::{Result, require, valid};

pub const LEGACY: Handle = 1;
pub const PER_THREAD: Handle = 2;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Legacy,
    Blocking,
    NonBlocking,
}

pub struct Stream {
    pub context: Handle,
    pub id: u64,
    pub kind: Kind,
    pub timeline: usize,
    pub capture: Option<Position>,
}

/// A stream whose handle has been resolved and checked.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Key(Handle);

/// Created streams have a table of their own, so that a new one always gets the last dead handle.
pub struct Streams {
    created: Table<Stream>,
    implicit: Table<Stream>,
}

impl Streams {
    pub fn new(created_tag: u64, implicit_tag: u64) -> Self {
        Self {
            created: Table::recycling(created_tag),
            implicit: Table::new(implicit_tag),
        }
    }

    fn iter(&self) -> impl Iterator<Item = (Handle, &Stream)> {
        self.created.iter().chain(self.implicit.iter())
    }

    pub fn get_mut(&mut self, Key(handle): Key) -> Option<&mut Stream> {
        let created = self.created.get_mut(handle);
        created.or_else(|| self.implicit.get_mut(handle))
    }
}

impl Index<Key> for Streams {
    type Output = Stream;

    fn index(&self, Key(handle): Key) -> &Stream {
        let created = self.created.get(handle);
        created.unwrap_or_else(|| &self.implicit[handle])
    }
}

impl IndexMut<Key> for Streams {
    fn index_mut(&mut self, key: Key) -> &mut Stream {
        self.get_mut(key).expect("the stream was checked")
    }
}

impl Driver {
    pub fn create_stream(&mut self, flags: u32) -> Result<Handle> {
        let context = self.current_context()?;
        valid(flags <= 1)?;
        let kind = [Kind::Blocking, Kind::NonBlocking][flags as usize];
        let stream = self.new_stream(context, kind);
        Ok(self.streams.created.insert(stream))
    }

    fn new_stream(&mut self, context: Handle, kind: Kind) -> Stream {
        Stream {
            context,
            id: self.new_id(),
            kind,
            timeline: self.timelines.open(),
            capture: None,
        }
    }

    pub fn destroy_stream(&mut self, handle: Handle) -> Result {
        require(handle > PER_THREAD, Code::INVALID_HANDLE)?;
        self.resolve(handle)?;
        self.remove_stream(handle);
        Ok(())
    }

    pub(super) fn remove_stream(&mut self, handle: Handle) {
        memo::void_all();
        self.abandon_capture(Key(handle));
        let stream = self.streams.created.remove(handle);
        if let Some(stream) = stream.or_else(|| self.streams.implicit.remove(handle)) {
            self.timelines.close(stream.timeline);
        }
    }

    pub(super) fn destroy_streams_of(&mut self, context: Handle) {
        let streams = self
            .streams
            .iter()
            .filter(|(_, own)| own.context == context);
        for stream in streams.map(|(handle, _)| handle).collect::<Vec<_>>() {
            self.remove_stream(stream);
        }
    }

    /// The stream that `handle` means to this thread, in this context, through this function.
    pub fn resolve(&mut self, handle: Handle) -> Result<Key> {
        if handle > PER_THREAD {
            return match self.streams.created.get(handle) {
                Some(_) => Ok(Key(handle)),
                None => Err(self.stale("stream", handle)),
            };
        }
        let context = self.current_context()?;
        let per_thread =
            handle == PER_THREAD || (handle != LEGACY && self.calls.current.per_thread);
        let own = &self.contexts[context];
        let (known, kind) = match per_thread {
            true => (own.per_thread.get(&thread::id()).copied(), Kind::Blocking),
            false => (Some(own.legacy).filter(|&s| s != 0), Kind::Legacy),
        };
        Ok(Key(known.unwrap_or_else(|| {
            let stream = self.new_stream(context, kind);
            let stream = self.streams.implicit.insert(stream);
            match kind {
                Kind::Legacy => self.contexts[context].legacy = stream,
                _ => {
                    _ = self.contexts[context]
                        .per_thread
                        .insert(thread::id(), stream)
                }
            }
            stream
        })))
    }

    /// Resolves a stream for an operation on it, and applies the order that this implies.
    pub fn operate(&mut self, handle: Handle) -> Result<Key> {
        let key = self.resolve(handle)?;
        self.check_fault()?;
        let Stream {
            context,
            kind,
            timeline,
            ..
        } = self.streams[key];
        if let Some(position) = &self.streams[key].capture {
            let is_valid = self.captures[&position.capture].is_valid;
            return require(is_valid, Code::STREAM_CAPTURE_INVALIDATED).map(|()| key);
        }
        match kind {
            Kind::NonBlocking => {}
            Kind::Legacy => {
                self.refuse_captures(Code::STREAM_CAPTURE_IMPLICIT, |c| c.blocks_legacy(context))?;
                let work = &self.contexts[context].blocking_work;
                self.timelines.wait(timeline, work);
            }
            Kind::Blocking => {
                if let Some(legacy) = self.streams.implicit.get(self.contexts[context].legacy) {
                    let work = self.timelines.clock(legacy.timeline).clone();
                    self.timelines.wait(timeline, &work);
                }
            }
        }
        Ok(key)
    }

    /// A stream's own facts, which a capture does not allow anybody to ask for.
    pub fn inspect(&mut self, handle: Handle) -> Result<&Stream> {
        let key = self.resolve(handle)?;
        self.refuse_capturing(key)?;
        Ok(&self.streams[key])
    }

    pub fn stream_kind(&mut self, handle: Handle) -> Result<Kind> {
        let key = self.resolve(handle)?;
        Ok(self.streams[key].kind)
    }

    /// The work that the host must see finished for a stream to count as idle.
    pub fn stream_work(&mut self, handle: Handle) -> Result<Clock> {
        let key = self.operate(handle)?;
        self.refuse_capturing(key)?;
        self.refuse_unsafe_call()?;
        Ok(self.work_on(key).clone())
    }

    pub fn work_on(&self, key: Key) -> &Clock {
        self.timelines.clock(self.streams[key].timeline)
    }

    pub(super) fn card_of(&self, key: Key) -> usize {
        self.contexts[self.streams[key].context].card
    }

    /// Orders a stream behind `work`.
    pub(super) fn order_behind(&mut self, key: Key, work: &Clock) {
        let stream = &self.streams[key];
        self.timelines.wait(stream.timeline, work);
        let context = &mut self.contexts[stream.context];
        context.work.join(work);
        if stream.kind != Kind::NonBlocking {
            context.blocking_work.join(work);
        }
    }

    pub(super) fn enqueue(&mut self, key: Key, effect: Option<Effect>, held: bool) -> Stamp {
        let stream = &self.streams[key];
        let stamp = self.timelines.submit(stream.timeline, effect, held);
        let context = &mut self.contexts[stream.context];
        context.work.add(stamp);
        if stream.kind != Kind::NonBlocking {
            context.blocking_work.add(stamp);
        }
        stamp
    }

    /// Names the stream of a timeline, for a message.
    pub(super) fn describe(&self, timeline: usize) -> String {
        let mut streams = self.streams.iter();
        let Some((handle, stream)) = streams.find(|(_, s)| s.timeline == timeline) else {
            return "a stream that has ended".into();
        };
        let context = &self.contexts[stream.context];
        let name = match context.per_thread.iter().find(|&(_, &own)| own == handle) {
            Some((thread, _)) => format!("the stream of thread {thread}"),
            None if stream.kind == Kind::Legacy => "the legacy stream".into(),
            None => format!("stream {handle:#x}"),
        };
        format!("{name} on card {}", context.card)
    }

    pub fn check_fault(&self) -> Result {
        require(!self.faulted, Code::ILLEGAL_ADDRESS)
    }

    pub(super) fn leave_capture(&mut self, key: Key) -> Option<Position> {
        self.streams.get_mut(key)?.capture.take()
    }
}
