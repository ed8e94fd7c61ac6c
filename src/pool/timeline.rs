//! Knows how far a stream has got, without a driver call on each free.
//!
//! A free only notes the current epoch. A fence is made later, when somebody else wants the
//! memory, and ends that epoch. Such a late fence also covers work that was queued after the free,
//! which may itself wait for the one who asks. So fences are polled, and waited for only when the
//! card is full.

use std::collections::VecDeque;
use std::sync::Arc;

use crate::backend::{Fence, Outcome, Status, Stream, Urgency};
use crate::sync::Mutex;
use crate::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};

/// More would only make polling slower: a later fence covers all that an earlier one does.
const MAX_FENCES: usize = 4;

/// A fence, and the last epoch that it covers.
#[derive(Clone)]
pub(super) struct Mark {
    pub(super) epoch: u64,
    pub(super) fence: Arc<dyn Fence>,
}

pub(crate) struct Timeline {
    /// Tells streams apart in reports.
    id: u64,
    stream: Option<Box<dyn Stream>>,
    /// Starts at 1, so that epoch 0 is always finished.
    epoch: AtomicU64,
    finished: AtomicU64,
    closed: AtomicBool,
    /// Oldest first. Held while a fence is made, so that the stream cannot be closed meanwhile.
    marks: Mutex<VecDeque<Mark>>,
}

impl Timeline {
    pub(crate) fn new(stream: impl Stream + 'static) -> Arc<Self> {
        Self::with(Some(Box::new(stream)), VecDeque::new())
    }

    /// The timeline of work that is on no stream, and ends with `fence`.
    pub(crate) fn ending_with(fence: Arc<dyn Fence>) -> Arc<Self> {
        let epoch = u64::MAX;
        Self::with(None, VecDeque::from([Mark { epoch, fence }]))
    }

    /// The timeline of the host, whose work is over by the time that its memory is freed.
    pub(crate) fn immediate() -> Arc<Self> {
        let timeline = Self::with(None, VecDeque::new());
        timeline.closed.store(false, SeqCst);
        timeline.finished.store(u64::MAX, SeqCst);
        timeline
    }

    fn with(stream: Option<Box<dyn Stream>>, marks: VecDeque<Mark>) -> Arc<Self> {
        static NEXT_ID: std::sync::atomic::AtomicU64 = std::sync::atomic::AtomicU64::new(0);
        Arc::new(Self {
            id: NEXT_ID.fetch_add(1, SeqCst),
            closed: AtomicBool::new(stream.is_none()),
            stream,
            epoch: AtomicU64::new(1),
            finished: AtomicU64::new(0),
            marks: Mutex::new(marks),
        })
    }

    pub(crate) fn id(&self) -> u64 {
        self.id
    }

    /// The epoch of all work queued so far. A fence moves it on before it is recorded.
    #[inline]
    pub(super) fn epoch(&self) -> u64 {
        self.epoch.load(SeqCst)
    }

    /// The last epoch that is known to have finished.
    pub(super) fn finished(&self) -> u64 {
        self.finished.load(SeqCst)
    }

    pub(crate) fn is_closed(&self) -> bool {
        self.closed.load(SeqCst)
    }

    pub(super) fn is_private(&self) -> bool {
        self.stream
            .as_ref()
            .is_some_and(|stream| stream.is_private())
    }

    /// See [`Stream::is_queue`].
    pub(super) fn is_queue(&self) -> bool {
        self.stream.as_ref().is_some_and(|stream| stream.is_queue())
    }

    /// Stands for all work queued so far.
    pub(crate) fn ticket(self: &Arc<Self>) -> Ticket {
        Ticket {
            timeline: Arc::clone(self),
            epoch: self.epoch(),
        }
    }

    /// Ends the current epoch, if a fence can be made.
    pub(crate) fn fence(&self) {
        self.record(&mut self.marks.lock(), Urgency::Routine);
    }

    /// To be called before the stream's handle becomes invalid.
    pub(crate) fn close(&self) {
        let mut marks = self.marks.lock();
        if !self.closed.swap(true, SeqCst) {
            self.record(&mut marks, Urgency::Routine);
            self.stream.iter().for_each(|stream| stream.close());
        }
    }

    /// Like [`Self::close`], for a handle that is invalid already.
    pub(crate) fn abandon(&self) {
        let _marks = self.marks.lock();
        self.closed.store(true, SeqCst);
        self.stream.iter().for_each(|stream| stream.close());
    }

    /// Finds out how far the stream has got, after making sure that a fence covers `epoch`.
    pub(super) fn poll(&self, epoch: u64) -> u64 {
        if epoch > self.finished() {
            let mut marks = self.marks.lock();
            self.find_or_record(&mut marks, epoch, Urgency::Routine);
            if let Some(last) = marks.iter().rposition(|mark| mark.fence.has_passed()) {
                self.finished.fetch_max(marks[last].epoch, SeqCst);
                marks.drain(..=last);
            }
        }
        self.finished()
    }

    /// The earliest fence that covers `epoch`, even if making it stalls other streams.
    pub(super) fn cover(&self, epoch: u64) -> Option<Mark> {
        self.find_or_record(&mut self.marks.lock(), epoch, Urgency::Pressing)
    }

    /// Orders this stream's later work behind `mark`. Only for the stream's own users.
    pub(super) fn wait_on_device(&self, mark: &Mark) -> Outcome {
        let stream = self.stream.as_ref().ok_or(Status::NOT_READY)?;
        stream.wait_for(&*mark.fence)
    }

    fn find_or_record(
        &self,
        marks: &mut VecDeque<Mark>,
        epoch: u64,
        urgency: Urgency,
    ) -> Option<Mark> {
        let found = marks.iter().find(|mark| mark.epoch >= epoch).cloned();
        found.or_else(|| self.record(marks, urgency))
    }

    fn record(&self, marks: &mut VecDeque<Mark>, urgency: Urgency) -> Option<Mark> {
        let ended = self.epoch.fetch_add(1, SeqCst);
        let mark = Mark {
            // A closed stream gets no more work, so its fence covers every later free too.
            epoch: if self.is_closed() { u64::MAX } else { ended },
            fence: self.stream.as_ref()?.fence(urgency)?,
        };
        if marks.len() == MAX_FENCES {
            // The oldest stays: on a stream that is always busy, it is the one that passes.
            marks.remove(1);
        }
        marks.push_back(mark.clone());
        Some(mark)
    }
}

/// The work of one stream up to an epoch.
#[derive(Clone)]
pub(crate) struct Ticket {
    pub(super) timeline: Arc<Timeline>,
    pub(super) epoch: u64,
}

impl Ticket {
    /// Goes by what is known, without asking the driver.
    pub(super) fn is_finished(&self) -> bool {
        self.epoch <= self.timeline.finished()
    }

    pub(crate) fn poll(&self) -> bool {
        self.epoch <= self.timeline.poll(self.epoch)
    }

    /// Blocks until the work has ended. The caller must hold no lock.
    pub(crate) fn wait_on_host(&self) -> Outcome {
        if let Some(mark) = self.pending_mark()? {
            mark.fence.wait()?;
            self.timeline.finished.fetch_max(mark.epoch, SeqCst);
        }
        Ok(())
    }

    /// Orders the later work of `waiter`, which is the caller's stream, behind this work.
    pub(crate) fn wait_on_device(&self, waiter: &Arc<Timeline>) -> Outcome {
        if Arc::ptr_eq(&self.timeline, waiter) {
            return Ok(());
        }
        (self.pending_mark()?).map_or(Ok(()), |mark| waiter.wait_on_device(&mark))
    }

    /// A fence to wait for, unless the work has finished.
    fn pending_mark(&self) -> Outcome<Option<Mark>> {
        // A forked child may get here, and must not wait for the lock.
        if self.is_finished() {
            return Ok(None);
        }
        // Again under the lock, or another thread could see the fence pass and drop it in between.
        let mut marks = self.timeline.marks.lock();
        if self.is_finished() {
            return Ok(None);
        }
        let mark = (self.timeline).find_or_record(&mut marks, self.epoch, Urgency::Pressing);
        mark.map(Some).ok_or(Status::NOT_READY)
    }
}

/// Keeps the latest ticket of each timeline.
pub(super) fn merge_ticket(tickets: &mut Vec<Ticket>, ticket: &Ticket) {
    let same_stream = |known: &&mut Ticket| Arc::ptr_eq(&known.timeline, &ticket.timeline);
    match tickets.iter_mut().find(same_stream) {
        Some(known) => known.epoch = known.epoch.max(ticket.epoch),
        None => tickets.push(ticket.clone()),
    }
}
