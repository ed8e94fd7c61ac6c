//! Knows how far a stream has got, without a driver call on each free.
//!
//! A free only notes the current epoch. An epoch ends with a fence, or with a wait of the host.
//!
//! A *prompt* fence is made right after a free, so it covers only work that the driver's own pool
//! would wait for too. Any other is *late*: it also covers work that was queued after the free,
//! which may itself wait for the one who asks. So no stream is ever made to wait for a late fence,
//! and the host does so only for as long as the work makes progress.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use crate::backend::{Fence, Outcome, Status, Stream, Urgency};
use crate::sync::Mutex;
use crate::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};

/// The driver lets a stream run about this many launches ahead.
const MAX_FENCES: usize = 1024;
/// After this many new fences the old ones are polled, so that their events can be used again.
const FENCES_PER_POLL: usize = 32;

/// A fence, and the last epoch that it covers.
#[derive(Clone)]
struct Mark {
    epoch: u64,
    fence: Arc<dyn Fence>,
    is_prompt: bool,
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
        let mark = Mark {
            epoch: u64::MAX,
            fence,
            is_prompt: false,
        };
        Self::with(None, VecDeque::from([mark]))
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

    /// See [`Stream::context`].
    pub(crate) fn context(&self) -> Option<u64> {
        self.stream.as_ref()?.context()
    }

    /// Ends the current epoch with a prompt fence, if one can be made. Only for use in a call of
    /// the program's that names the stream.
    pub(crate) fn fence(&self) {
        if self.is_queue() && !self.is_closed() {
            self.record(&mut self.marks.lock(), Urgency::Prompt);
        }
    }

    /// Ends the current epoch with no fence, because the host is about to wait for the stream.
    pub(crate) fn end_epoch(self: &Arc<Self>) -> Ticket {
        Ticket {
            timeline: Arc::clone(self),
            epoch: self.next_epoch(),
        }
    }

    /// To be called before the stream's handle becomes invalid.
    pub(crate) fn close(&self) {
        let mut marks = self.marks.lock();
        if !self.closed.swap(true, SeqCst) {
            self.record(&mut marks, Urgency::Last);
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
            self.drop_passed(&mut marks);
        }
        self.finished()
    }

    /// The last epoch that a pending fence covers, or 0.
    pub(super) fn fenced(&self) -> u64 {
        self.marks.lock().back().map_or(0, |mark| mark.epoch)
    }

    /// The last epoch that a prompt fence covers, or that has finished.
    pub(super) fn promptly_fenced(&self) -> u64 {
        let marks = self.marks.lock();
        let last = marks.iter().rfind(|mark| mark.is_prompt);
        last.map_or(0, |mark| mark.epoch).max(self.finished())
    }

    /// Returns the epoch that has ended.
    fn next_epoch(&self) -> u64 {
        // A closed stream gets no more work, so its last epoch has every later free too.
        let last = if self.is_closed() { u64::MAX } else { 0 };
        self.epoch.fetch_add(1, SeqCst).max(last)
    }

    /// Fences pass in order, so a search finds the last that has. Mostly that is the newest.
    fn drop_passed(&self, marks: &mut VecDeque<Mark>) {
        let mut passed = marks.partition_point(|mark| mark.epoch <= self.finished());
        let (mut pending, mut next) = (marks.len(), marks.len().saturating_sub(1));
        while passed < pending {
            if marks[next].fence.has_passed() {
                self.finished.fetch_max(marks[next].epoch, SeqCst);
                passed = next + 1;
            } else {
                pending = next;
            }
            next = passed.midpoint(pending);
        }
        marks.drain(..passed);
    }

    fn find_or_record(
        &self,
        marks: &mut VecDeque<Mark>,
        epoch: u64,
        urgency: Urgency,
    ) -> Option<Mark> {
        let found = marks.get(marks.partition_point(|mark| mark.epoch < epoch));
        found.cloned().or_else(|| self.record(marks, urgency))
    }

    fn record(&self, marks: &mut VecDeque<Mark>, urgency: Urgency) -> Option<Mark> {
        if !marks.is_empty() && marks.len().is_multiple_of(FENCES_PER_POLL) {
            self.drop_passed(marks);
        }
        let mark = Mark {
            epoch: self.next_epoch(),
            fence: self.stream.as_ref()?.fence(urgency)?,
            is_prompt: urgency.is_prompt(),
        };
        if marks.len() == MAX_FENCES {
            // The old ones stay: they are the ones from before whatever the stream is stuck on.
            marks.pop_back();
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
    pub(crate) fn is_finished(&self) -> bool {
        self.epoch <= self.timeline.finished()
    }

    pub(crate) fn poll(&self) -> bool {
        self.epoch <= self.timeline.poll(self.epoch)
    }

    /// To be called once the host has waited for the work by other means.
    pub(crate) fn note_finished(&self) {
        self.timeline.finished.fetch_max(self.epoch, SeqCst);
    }

    /// Whether polling can tell when the work has ended.
    pub(super) fn is_fenced(&self) -> bool {
        self.epoch <= self.timeline.fenced()
    }

    /// Like [`Self::wait_on_host`], but gives [`Status::NOT_READY`] once the stream has passed no
    /// fence for `limit`.
    pub(super) fn wait_while_it_moves(&self, limit: Duration) -> Outcome {
        while let Some(mark) = self.pending_mark()? {
            let before = self.timeline.poll(self.epoch);
            match mark.fence.wait_within(limit) {
                Ok(()) => drop(self.timeline.finished.fetch_max(mark.epoch, SeqCst)),
                Err(Status::NOT_READY) if self.timeline.poll(self.epoch) > before => {}
                Err(status) => return Err(status),
            }
        }
        Ok(())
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
        let Some(mark) = self.pending_mark()? else {
            return Ok(());
        };
        let stream = waiter.stream.as_ref().ok_or(Status::NOT_READY)?;
        stream.wait_for(&*mark.fence)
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
