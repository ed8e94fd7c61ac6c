//! Named pools, and the ways to choose one.

use std::fmt;
use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::task::Poll;

use crate::books;
use crate::card::Card;
use crate::install::installed;
use crate::order::Wait;
use crate::report::Label;
use crate::runtime::scopes::{Choice, OpenPool};
use crate::runtime::{self, routes};
use crate::{Adapter, Device, Error, Location, Size, Stats};

/// A share of a GPU that is kept, counted and given back apart from the rest.
///
/// It lives as long as any handle or any of its blocks. Once the last handle is gone, its pages go
/// back to the driver as they fall idle. Clones are handles to the same pool.
///
/// On the CPU, or with tallow disabled, a pool changes nothing and its figures are zero, so that a
/// program runs there as it is. Only [`Self::set_limit`] fails, as the limit would not hold.
///
/// ```no_run
/// # fn load_model() {}
/// let device = tallow::device(0)?;
/// let weights = device.create_pool("weights");
/// let model = device.with_pool(&weights, load_model)?;
/// println!("{}", weights.stats());
/// # Ok::<(), tallow::Error>(())
/// ```
#[derive(Clone)]
pub struct Pool(Arc<Handle>);

struct Handle {
    location: Location,
    inner: Arc<books::Pool>,
    /// `None` where tallow does not manage the memory.
    open: Option<Arc<OpenPool>>,
    /// [`Adapter::flush`] of its device.
    flush: Box<dyn Fn() + Send + Sync>,
}

impl Drop for Handle {
    fn drop(&mut self) {
        let is_last =
            |open: &Arc<OpenPool>| Arc::strong_count(open) == 1 && !open.pool().is_default();
        if self.open.as_ref().is_some_and(is_last) && !runtime::is_forked() {
            (self.flush)();
        }
    }
}

impl Pool {
    /// The name that it was given.
    pub fn name(&self) -> &str {
        self.inner().name()
    }

    /// Its device.
    pub fn location(&self) -> Location {
        self.0.location
    }

    /// What it holds, and how well that is reused.
    pub fn stats(&self) -> Stats {
        self.flushed()
            .map(|card| card.stats(Some(self.inner())))
            .unwrap_or_default()
    }

    /// Lowers each of its peaks to the current value.
    pub fn reset_peaks(&self) {
        if let Some(card) = self.flushed() {
            card.reset_peaks(Some(self.inner()));
        }
    }

    /// Like [`Device::empty_cache`], for this pool alone.
    ///
    /// # Errors
    ///
    /// If the driver fails.
    pub fn empty_cache(&self) -> Result<u64, Error> {
        self.trim_to(0)
    }

    /// Like [`Device::trim_to`], for this pool alone.
    ///
    /// # Errors
    ///
    /// If the driver fails.
    pub fn trim_to(&self, bytes: u64) -> Result<u64, Error> {
        let empty = |card: &Card| card.empty(Some(self.inner()), bytes);
        Ok(self.flushed().map_or(Ok(0), empty)?)
    }

    /// The most bytes that it may reserve, if that is limited.
    pub fn limit(&self) -> Option<u64> {
        Some(self.inner().limit()).filter(|&bytes| bytes != u64::MAX)
    }

    /// Like [`Device::set_limit`], for the bytes that this pool reserves.
    ///
    /// # Errors
    ///
    /// If tallow does not manage its memory. Also if the driver fails, but then the limit holds.
    pub fn set_limit(&self, limit: Option<Size>) -> Result<(), Error> {
        let card = self.flushed().ok_or(Error::NotManaged(self.location()))?;
        let bytes = in_bytes(limit, card);
        self.inner().set_limit(bytes);
        card.supply()
            .trim(Some(self.inner()), bytes, Wait::UntilDone)?;
        Ok(())
    }

    /// The reserved bytes beyond which its idle pages go back, if there is such a threshold.
    pub fn release_threshold(&self) -> Option<u64> {
        Some(self.inner().release_threshold()).filter(|&bytes| bytes != u64::MAX)
    }

    /// Has idle pages go back whenever the program waits for the device, until the pool reserves
    /// no more than `threshold`. A percentage is of the card. So much also stays however long it is
    /// idle. With `None`, as at first, pages stay until they have long been idle.
    pub fn set_release_threshold(&self, threshold: Option<Size>) {
        if let Ok(card) = self.card() {
            self.inner()
                .set_release_threshold(in_bytes(threshold, card));
        }
    }

    pub(crate) fn inner(&self) -> &Arc<books::Pool> {
        &self.0.inner
    }

    pub(crate) fn open(&self) -> Result<&Arc<OpenPool>, Error> {
        let open = self.0.open.as_ref().filter(|_| !runtime::is_forked());
        open.ok_or(Error::NotManaged(self.location()))
    }

    pub(crate) fn card(&self) -> Result<&'static Card, Error> {
        Ok(self.open()?.card())
    }

    /// The card, once it has been told of every tensor that was dropped.
    pub(crate) fn flushed(&self) -> Option<&'static Card> {
        self.card().ok().inspect(|_| (self.0.flush)())
    }
}

/// The choices that were in force on one thread, to be taken to another.
struct Binding<A: Adapter> {
    device: Device<A>,
    pool: Pool,
    label: Label,
}

impl<A: Adapter> Binding<A> {
    fn run<T>(&self, work: impl FnOnce() -> T) -> Result<T, Error> {
        let labelled = || match self.label {
            Label(0) => Ok(work()),
            Label(label) => self.device.choosing(Choice::Label(label), work),
        };
        self.device.with_pool(&self.pool, labelled)?
    }
}

fn in_bytes(size: Option<Size>, card: &Card) -> u64 {
    size.map_or(u64::MAX, |size| size.of(card.properties().capacity))
}

/// Handles are equal if they are to the same pool.
impl PartialEq for Pool {
    fn eq(&self, other: &Self) -> bool {
        self.inner().id() == other.inner().id()
    }
}

impl Eq for Pool {}

impl fmt::Debug for Pool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Pool({:?} on {})", self.name(), self.location())
    }
}

impl<A: Adapter> Device<A> {
    /// A new, empty pool. The name is for reports, and need not be unique.
    pub fn create_pool(&self, name: &str) -> Pool {
        self.open_handle(books::Pool::new(name))
    }

    /// The pool that serves the device unless another is chosen. It is never destroyed.
    pub fn default_pool(&self) -> Pool {
        match self.card() {
            Ok(card) => self.open_handle(Arc::clone(card.default_pool())),
            Err(_) => self.create_pool("default"),
        }
    }

    /// The pinned host memory behind this GPU's [`PinnedBuffer`](crate::PinnedBuffer)s. No other
    /// figure or limit counts it, and it cannot serve tensors.
    ///
    /// # Errors
    ///
    /// If the device is not a GPU, or the driver fails.
    pub fn pinned_pool(&self) -> Result<Pool, Error> {
        let Location::Cuda(ordinal) = self.memory_location() else {
            return Err(Error::NotManaged(self.memory_location()));
        };
        let card = installed()?.open_pinned(ordinal as i32)?.card();
        Ok(Pool(Arc::new(Handle {
            location: Location::Host,
            inner: Arc::clone(card.default_pool()),
            open: Some(OpenPool::new(card, card.default_pool())),
            flush: Box::new(|| ()),
        })))
    }

    /// The pool that this thread's new tensors come from, if one was chosen: that of the innermost
    /// [`Self::with_pool`], or else that of [`Self::set_current_pool`].
    pub fn current_pool(&self) -> Option<Pool> {
        let gpu = self.gpu().ok()?;
        let open = routes::chosen_pool(gpu.card().ordinal())
            .or_else(|| gpu.scopes().pool_of_this_thread());
        open.map(|open| self.handle(Arc::clone(open.pool()), Some(open)))
    }

    /// Makes `pool` serve every thread that is outside [`Self::with_pool`]. The device keeps a
    /// handle to it.
    ///
    /// # Errors
    ///
    /// If the pool is of another device. Nothing has changed then.
    pub fn set_current_pool(&self, pool: &Pool) -> Result<(), Error> {
        self.choose_current_pool(self.open_pool_of(pool)?);
        Ok(())
    }

    /// Goes back to the default pool.
    pub fn clear_current_pool(&self) {
        self.choose_current_pool(None);
    }

    /// Runs `work`. The tensors that it makes on the device come from `pool`, and go back there
    /// whichever thread drops them. Calls may nest.
    ///
    /// The choice is this thread's alone, unless the framework's scopes are
    /// [device-wide](Adapter::SCOPES_ARE_DEVICE_WIDE). To take it along to another thread or a
    /// task, see [`Self::bind`] and [`Self::bind_future`].
    ///
    /// # Errors
    ///
    /// If the pool is of another device, or another thread is in a device-wide scope. `work` has
    /// not run then.
    pub fn with_pool<T>(&self, pool: &Pool, work: impl FnOnce() -> T) -> Result<T, Error> {
        self.choosing(Choice::Pool(self.open_pool_of(pool)?), work)
    }

    /// Ties `work` to the pool and the label that are current now, wherever and whenever it runs.
    ///
    /// ```no_run
    /// # let device = tallow::device(0)?;
    /// # let scratch = device.create_pool("scratch");
    /// # fn decode() {}
    /// let job = device.with_pool(&scratch, || device.bind(decode))?;
    /// std::thread::spawn(job);
    /// # Ok::<(), tallow::Error>(())
    /// ```
    ///
    /// The result fails only if another thread is in a device-wide scope when it is called.
    pub fn bind<T, F>(&self, work: F) -> impl FnOnce() -> Result<T, Error> + use<A, T, F>
    where
        F: FnOnce() -> T,
    {
        let binding = self.binding();
        move || binding.run(work)
    }

    /// Like [`Self::bind`], for a future. They are in force while the future is polled, and
    /// only then, so tasks that share a thread share neither.
    ///
    /// The result fails, and drops `future`, only if another thread is in a device-wide scope when
    /// it is polled.
    pub fn bind_future<F: Future>(
        &self,
        future: F,
    ) -> impl Future<Output = Result<F::Output, Error>> + use<A, F> {
        let binding = self.binding();
        async move {
            let mut future = pin!(future);
            poll_fn(
                |context| match binding.run(|| future.as_mut().poll(context)) {
                    Ok(progress) => progress.map(Ok),
                    Err(error) => Poll::Ready(Err(error)),
                },
            )
            .await
        }
    }

    fn binding(&self) -> Binding<A> {
        let shared = self.gpu().ok().or_else(|| self.observed());
        let shared = shared.filter(|gpu| gpu.scopes().is_held_by_this_thread());
        Binding {
            device: self.clone(),
            pool: self.serving_pool(),
            label: shared.map_or(Label::current(), |gpu| {
                Label::in_force_on(gpu.card().ordinal())
            }),
        }
    }

    /// The current pool, or else the default one.
    pub(crate) fn serving_pool(&self) -> Pool {
        self.current_pool().unwrap_or_else(|| self.default_pool())
    }

    fn choose_current_pool(&self, pool: Option<Arc<OpenPool>>) {
        if let Ok(gpu) = self.gpu() {
            // What the framework has queued was asked for under the outgoing choice.
            A::flush(self);
            gpu.scopes().set_current_pool(pool);
        }
    }

    pub(crate) fn open_pool_of(&self, pool: &Pool) -> Result<Option<Arc<OpenPool>>, Error> {
        if pool.location() != self.memory_location() {
            return Err(Error::ForeignPool {
                pool: pool.name().to_owned(),
                owner: pool.location(),
                device: self.memory_location(),
            });
        }
        Ok(pool.0.open.clone())
    }

    fn open_handle(&self, inner: Arc<books::Pool>) -> Pool {
        let open = self.gpu().ok().map(|gpu| OpenPool::new(gpu.card(), &inner));
        self.handle(inner, open)
    }

    fn handle(&self, inner: Arc<books::Pool>, open: Option<Arc<OpenPool>>) -> Pool {
        let device = A::Device::clone(self);
        Pool(Arc::new(Handle {
            location: self.memory_location(),
            inner,
            open,
            flush: Box::new(move || {
                // The panic may have come from the framework, and a second one would abort.
                if !std::thread::panicking() {
                    A::flush(&device);
                }
            }),
        }))
    }
}
