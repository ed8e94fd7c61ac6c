//! How far one stream has got.

use std::collections::VecDeque;
use std::sync::{Arc, OnceLock, Weak};
use std::time::Instant;

use crate::backend::cuda::this_thread;
use crate::backend::{Fence, FenceMode, Ordering, Outcome, Status, Stream};
use crate::policy::tuning::{FENCES_PER_POLL, MAX_FENCES};
use crate::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use crate::sync::{Mutex, Rank};

/// A fence, and the last epoch that it covers.
#[derive(Clone)]
struct Mark {
    epoch: u64,
    fence: Arc<dyn Fence>,
    /// It follows a free directly, so another stream may be made to wait for it.
    is_prompt: bool,
    made: Instant,
}

pub(crate) struct FenceTimes(Vec<(u64, Instant)>);

impl FenceTimes {
    /// That of the first fence which covers `epoch`, if that was pending.
    pub(crate) fn of(&self, epoch: u64) -> Option<Instant> {
        let first = self.0.partition_point(|&(last, _)| last < epoch);
        Some(self.0.get(first)?.1)
    }
}

/// The legacy streams, and the blocking streams that a fence on one of those waits for.
#[derive(Clone)]
pub(crate) struct BlockingStreams(Arc<Mutex<Vec<Weak<Timeline>>>>);

impl BlockingStreams {
    pub(crate) fn new() -> Self {
        Self(Arc::new(Mutex::new(Rank::Leaf, Vec::new())))
    }

    /// Does nothing for any other kind of stream.
    pub(crate) fn add(&self, timeline: &Arc<Timeline>) {
        if timeline.ordering() != Ordering::Apart && timeline.blocking.set(self.clone()).is_ok() {
            let mut all = self.0.lock();
            all.retain(|one| one.strong_count() > 0);
            all.push(Arc::downgrade(timeline));
        }
    }
}

/// Divides the work of a stream into epochs, and knows which of them have finished.
///
/// The epoch `u64::MAX` stands for all the work that the stream will ever have.
pub(crate) struct Timeline {
    /// Tells streams apart in reports.
    id: u64,
    stream: Option<Box<dyn Stream>>,
    /// Starts at 1, so that epoch 0 is always finished.
    epoch: AtomicU64,
    finished: AtomicU64,
    closed: AtomicBool,
    /// The thread of its latest miss or prompt fence.
    thread: AtomicU64,
    /// The epoch that the host has last given up waiting for.
    stuck: AtomicU64,
    /// Oldest first. Held while a fence is made, so that the stream cannot be closed meanwhile.
    marks: Mutex<VecDeque<Mark>>,
    /// The epochs of other streams that the program seems to have ordered this one behind.
    followed: Mutex<Vec<(Weak<Timeline>, u64)>>,
    /// Set for a legacy or a blocking stream.
    blocking: OnceLock<BlockingStreams>,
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
            made: Instant::now(),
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
            thread: AtomicU64::new(0),
            stuck: AtomicU64::new(0),
            marks: Mutex::new(Rank::Fences, marks),
            followed: Mutex::new(Rank::Leaf, Vec::new()),
            blocking: OnceLock::new(),
        })
    }

    pub(crate) fn id(&self) -> u64 {
        self.id
    }

    /// The epoch of all work queued so far. A fence moves it on before it is recorded.
    #[inline]
    pub(crate) fn epoch(&self) -> u64 {
        self.epoch.load(SeqCst)
    }

    /// The last epoch that is known to have finished.
    pub(crate) fn finished(&self) -> u64 {
        self.finished.load(SeqCst)
    }

    /// Whether the stream has ended, and so has all of its work.
    pub(crate) fn is_over(&self) -> bool {
        self.finished() == u64::MAX
    }

    pub(crate) fn is_closed(&self) -> bool {
        self.closed.load(SeqCst)
    }

    /// See [`Stream::is_default`].
    pub(crate) fn is_default(&self) -> bool {
        self.stream
            .as_ref()
            .is_some_and(|stream| stream.is_default())
    }

    pub(crate) fn is_legacy(&self) -> bool {
        self.ordering() == Ordering::Legacy
    }

    fn ordering(&self) -> Ordering {
        (self.stream.as_ref()).map_or(Ordering::Apart, |stream| stream.ordering())
    }

    /// See [`Stream::is_real`].
    pub(crate) fn is_real(&self) -> bool {
        self.stream.as_ref().is_some_and(|stream| stream.is_real())
    }

    /// See [`Stream::can_be_fenced`]. A closed stream needs no more fences.
    pub(crate) fn can_be_fenced(&self) -> bool {
        self.is_closed() || self.stream.iter().all(|stream| stream.can_be_fenced())
    }

    /// See [`Stream::context`].
    pub(crate) fn context(&self) -> Option<u64> {
        self.stream.as_ref()?.context()
    }

    /// See [`Stream::handle`].
    pub(crate) fn handle(&self) -> Option<usize> {
        self.stream.as_ref()?.handle()
    }

    /// Whether the driver orders its work behind the earlier work of `other` unasked.
    pub(crate) fn is_always_behind(&self, other: &Self) -> bool {
        use Ordering::{Blocking, Legacy};
        let orderings = (self.ordering(), other.ordering());
        matches!(orderings, (Legacy, Blocking) | (Blocking, Legacy))
            && self.context() == other.context()
    }

    /// The streams that a late fence would put behind each other, because this thread could only
    /// record it on the legacy stream.
    pub(super) fn tied_by_a_fence(&self) -> Vec<Arc<Self>> {
        let (Some(blocking), false) = (self.blocking.get(), self.can_be_fenced()) else {
            return Vec::new();
        };
        let all = blocking.0.lock().clone();
        let known = all.iter().filter_map(Weak::upgrade);
        // The program may have used it for nothing but kernels, and so it may not be known.
        let callers = self.stream.iter().filter_map(|stream| stream.callers_own());
        let callers = callers.map(|stream| Self::with(Some(stream), VecDeque::new()));
        (known
            .filter(|other| other.context() == self.context())
            .chain(callers))
        .collect()
    }

    /// Ends the current epoch with a fence, if one can be made. Only for use in a call of the
    /// program's that names the stream.
    pub(crate) fn fence(&self) {
        self.fence_in_call(false);
    }

    /// The same straight after a free, which makes the fence a prompt one.
    pub(crate) fn fence_after_free(&self) {
        self.note_thread();
        self.fence_in_call(true);
    }

    /// A fence behind all work queued so far, which ends no epoch. Only for the stream's own users.
    pub(crate) fn own_fence(&self) -> Outcome<Arc<dyn Fence>> {
        // So that the stream cannot be closed meanwhile.
        let _marks = self.marks.lock();
        let stream = self.stream.as_ref().ok_or(Status::NOT_READY)?;
        stream.fence(FenceMode::InCall).ok_or(Status::NOT_READY)
    }

    /// Notes that the calling thread queues work on it.
    pub(crate) fn note_thread(&self) {
        self.thread.store(this_thread(), SeqCst);
    }

    fn fence_in_call(&self, is_prompt: bool) {
        if self.is_real() && !self.is_closed() {
            self.record(&mut self.marks.lock(), FenceMode::InCall, is_prompt);
        }
    }

    /// To be called before the stream's handle becomes invalid.
    pub(crate) fn close(&self) {
        let mut marks = self.marks.lock();
        if !self.closed.swap(true, SeqCst) {
            self.record(&mut marks, FenceMode::Last, false);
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
    pub(crate) fn poll(&self, epoch: u64) -> u64 {
        if epoch > self.finished() {
            let mut marks = self.marks.lock();
            self.find_or_record(&mut marks, epoch, FenceMode::Harmless);
            self.drop_passed(&mut marks);
        }
        self.finished()
    }

    /// The last epoch that a pending fence covers, or 0.
    pub(super) fn fenced(&self) -> u64 {
        self.marks.lock().back().map_or(0, |mark| mark.epoch)
    }

    /// The last epoch that a prompt fence covers, or that has finished.
    pub(crate) fn promptly_fenced(&self) -> u64 {
        let marks = self.marks.lock();
        let last = marks.iter().rfind(|mark| mark.is_prompt);
        last.map_or(0, |mark| mark.epoch).max(self.finished())
    }

    /// When each of its pending epochs was fenced, which orders them with those of other streams.
    pub(crate) fn fence_times(&self) -> FenceTimes {
        let marks = self.marks.lock();
        FenceTimes(marks.iter().map(|mark| (mark.epoch, mark.made)).collect())
    }

    /// The epoch of the oldest pending fence and when that was made, if this thread is the one that
    /// drives the stream, and has not waited for that fence in vain.
    pub(super) fn next_to_finish(&self) -> Option<(Instant, u64)> {
        (self.is_real() && self.thread.load(SeqCst) == this_thread()).then_some(())?;
        let marks = self.marks.lock();
        let next = marks.iter().find(|mark| mark.epoch > self.finished())?;
        (next.epoch > self.stuck.load(SeqCst)).then_some((next.made, next.epoch))
    }

    /// Whether it has yet to finish an epoch that the host has waited for in vain.
    pub(crate) fn is_stuck(&self) -> bool {
        self.stuck.load(SeqCst) > self.finished()
    }

    pub(super) fn note_stuck(&self, epoch: u64) {
        self.stuck.fetch_max(epoch, SeqCst);
    }

    /// The last epoch that has a pending fence which no later fence will replace.
    pub(super) fn firmly_fenced(&self) -> Option<u64> {
        let marks = self.marks.lock();
        let firm = marks.iter().take(MAX_FENCES - 1).next_back();
        Some(firm?.epoch).filter(|&epoch| epoch > self.finished())
    }

    /// Notes that the program seems to have ordered this stream behind `epoch` of `other`.
    pub(super) fn follow(&self, other: &Arc<Self>, epoch: u64) {
        let (mut followed, other) = (self.followed.lock(), Arc::downgrade(other));
        followed.retain(|(known, _)| known.strong_count() > 0);
        match followed.iter_mut().find(|(known, _)| known.ptr_eq(&other)) {
            Some((_, known)) => *known = epoch.max(*known),
            None => followed.push((other, epoch)),
        }
    }

    /// The last epoch of `other` that this stream can wait for at no cost, since it follows it.
    pub(crate) fn followed_on(&self, other: &Arc<Self>) -> u64 {
        let followed = self.followed.lock();
        let is_other = |known: &Weak<Self>| known.as_ptr() == Arc::as_ptr(other);
        let found = followed.iter().find(|(known, _)| is_other(known));
        found.map_or(0, |&(_, epoch)| epoch)
    }

    pub(super) fn note_finished(&self, epoch: u64) {
        self.finished.fetch_max(epoch, SeqCst);
    }

    /// A fence that covers `epoch`, and the last epoch that it covers. `None` if that has finished.
    pub(super) fn pending_fence(&self, epoch: u64) -> Outcome<Option<(Arc<dyn Fence>, u64)>> {
        // A forked child may get here, and must not wait for the lock.
        if epoch <= self.finished() {
            return Ok(None);
        }
        // Again under the lock, or another thread could see the fence pass and drop it in between.
        let mut marks = self.marks.lock();
        if epoch <= self.finished() {
            return Ok(None);
        }
        let mark = self.find_or_record(&mut marks, epoch, FenceMode::MayStall);
        let mark = mark.ok_or(Status::NOT_READY)?;
        Ok(Some((mark.fence, mark.epoch)))
    }

    /// Orders the stream's later work behind `fence`.
    pub(crate) fn wait_for(&self, fence: &dyn Fence) -> Outcome {
        let stream = self.stream.as_ref().ok_or(Status::NOT_READY)?;
        stream.wait_for(fence)
    }

    /// Begins a new epoch, and returns the one that has ended.
    pub(super) fn next_epoch(&self) -> u64 {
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
                self.note_finished(marks[next].epoch);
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
        mode: FenceMode,
    ) -> Option<Mark> {
        let found = marks.get(marks.partition_point(|mark| mark.epoch < epoch));
        found.cloned().or_else(|| self.record(marks, mode, false))
    }

    fn record(&self, marks: &mut VecDeque<Mark>, mode: FenceMode, is_prompt: bool) -> Option<Mark> {
        if !marks.is_empty() && marks.len().is_multiple_of(FENCES_PER_POLL) {
            self.drop_passed(marks);
        }
        let mark = Mark {
            epoch: self.next_epoch(),
            fence: self.stream.as_ref()?.fence(mode)?,
            is_prompt,
            made: Instant::now(),
        };
        if marks.len() == MAX_FENCES {
            // The old ones stay: they are the ones from before whatever the stream is stuck on.
            marks.pop_back();
        }
        marks.push_back(mark.clone());
        Some(mark)
    }
}
