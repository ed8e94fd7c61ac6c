//! Events: recording, waiting and querying.

use std::mem;
use std::time::Instant;

use super::Driver;
use super::capture::Position;
use crate::protocol::Code;
use crate::support::clock::Clock;
use crate::support::table::Handle;
use crate::{Result, require, valid};

const DISABLE_TIMING: u32 = 2;
/// `CU_EVENT_WAIT_EXTERNAL`.
const EXTERNAL: u32 = 1;

pub struct Event {
    pub context: Handle,
    /// The work behind the last record. An event that was never recorded has none.
    work: Clock,
    /// Where the last record was, if it was in a capture.
    captured: Option<Position>,
    is_timed: bool,
    recorded_at: Option<Instant>,
}

impl Driver {
    pub fn create_event(&mut self, flags: u32) -> Result<Handle> {
        let context = self.current_context()?;
        valid(flags < 8)?;
        Ok(self.events.insert(Event {
            context,
            work: Clock::default(),
            captured: None,
            is_timed: flags & DISABLE_TIMING == 0,
            recorded_at: None,
        }))
    }

    pub fn destroy_event(&mut self, event: Handle) -> Result {
        match self.events.remove(event) {
            Some(_) => Ok(()),
            None => Err(self.stale("event", event)),
        }
    }

    fn check_event(&mut self, event: Handle) -> Result {
        match self.events.get(event) {
            Some(_) => Ok(()),
            None => Err(self.stale("event", event)),
        }
    }

    pub fn record(&mut self, event: Handle, stream: Handle) -> Result {
        self.check_event(event)?;
        let key = self.operate(stream)?;
        let (stream, event) = (&self.streams[key], &mut self.events[event]);
        require(stream.context == event.context, Code::INVALID_HANDLE)?;
        event.work.assign(self.timelines.clock(stream.timeline));
        event.captured.clone_from(&stream.capture);
        event.recorded_at = event.is_timed.then(Instant::now);
        Ok(())
    }

    /// Records all work in a context, on whichever streams.
    pub fn record_context(&mut self, context: Handle, event: Handle) -> Result {
        let context = self.context_or_current(context)?;
        self.check_event(event)?;
        require(self.events[event].context == context, Code::INVALID_HANDLE)?;
        self.events[event].work = self.context_work(context)?;
        self.events[event].captured = None;
        Ok(())
    }

    pub fn wait_event(&mut self, stream: Handle, event: Handle, flags: u32) -> Result {
        self.check_event(event)?;
        valid(flags <= EXTERNAL)?;
        let key = self.operate(stream)?;
        if let Some(position) = self.events[event].captured.clone() {
            return self.wait_captured(key, &position);
        }
        if let Some(Position { capture, .. }) = self.streams[key].capture {
            if flags == EXTERNAL || self.events[event].work.is_empty() {
                return Ok(());
            }
            return self.refuse_captures(Code::STREAM_CAPTURE_ISOLATION, |c| c.id == capture);
        }
        let work = mem::take(&mut self.events[event].work);
        self.order_behind(key, &work);
        self.events[event].work = work;
        Ok(())
    }

    /// The work behind an event, for a query or a host wait.
    pub fn event_work(&mut self, event: Handle) -> Result<&Clock> {
        self.check_event(event)?;
        self.check_fault()?;
        if let Some(Position { capture, .. }) = self.events[event].captured {
            self.refuse_captures(Code::CAPTURED_EVENT, |c| c.id == capture)?;
            // The capture is over, and has left the event with no meaning.
            return Err(Code::INVALID_VALUE);
        }
        self.refuse_unsafe_call()?;
        Ok(&self.events[event].work)
    }

    pub fn query_event(&mut self, event: Handle) -> Result {
        let work = self.event_work(event)?.clone();
        require(self.poll(&work), Code::NOT_READY)
    }

    /// The host's milliseconds between two records, since no kernel takes time.
    pub fn elapsed(&mut self, start: Handle, end: Handle) -> Result<f32> {
        self.query_event(start)?;
        self.query_event(end)?;
        let time = |event| self.events[event].recorded_at.ok_or(Code::INVALID_HANDLE);
        Ok((time(end)? - time(start)?).as_secs_f32() * 1e3)
    }
}
