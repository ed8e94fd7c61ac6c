//! What a device can tell about its memory.

use std::collections::BTreeMap;
use std::fmt;

use crate::card::Card;
use crate::report::{self, Label, Meter};
use crate::runtime;
use crate::runtime::scopes::Choice;
use crate::{Adapter, Device, Error, Location, OutOfMemory, Snapshot, Usage};

/// What tallow does for a device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(
    feature = "serde",
    derive(serde::Serialize),
    serde(rename_all = "snake_case")
)]
#[non_exhaustive]
pub enum Mode {
    /// It caches memory, and moves idle pages to where they are needed.
    Defragmenting,
    /// It caches memory but cannot move it, since the device has no virtual memory management.
    Caching,
    /// The driver allocates, and tallow keeps figures, traces and reports.
    Observing,
    /// Nothing: it is disabled, or does not reach the device.
    Off,
}

impl<A: Adapter> Device<A> {
    /// What tallow does for it.
    pub fn mode(&self) -> Mode {
        match self.card() {
            Ok(card) if card.properties().can_map() => Mode::Defragmenting,
            Ok(_) => Mode::Caching,
            Err(_) if self.watched().is_some() => Mode::Observing,
            Err(_) => Mode::Off,
        }
    }

    /// The report behind `error`, if that says that the GPU was out of memory.
    ///
    /// The error may be the framework's, of any version, or one of the program's that wraps it.
    ///
    /// ```no_run
    /// # fn forward() -> Result<(), std::io::Error> { Ok(()) }
    /// let device = tallow::device(0)?;
    /// if let Err(error) = forward() {
    ///     match device.explain(&error) {
    ///         Some(report) => eprintln!("{report}"),
    ///         None => eprintln!("{error}"),
    ///     }
    /// }
    /// # Ok::<(), tallow::Error>(())
    /// ```
    pub fn explain(&self, error: &(impl fmt::Debug + ?Sized)) -> Option<OutOfMemory> {
        // Frameworks box, wrap and stringify the driver's error, but its name survives all that.
        let text = format!("{error:?}");
        let is_out_of_memory = A::OUT_OF_MEMORY_MESSAGES
            .iter()
            .any(|message| text.contains(message));
        is_out_of_memory.then(|| self.last_out_of_memory())?
    }

    /// The report of the latest allocation that failed: this thread's own, if it has had one.
    pub fn last_out_of_memory(&self) -> Option<OutOfMemory> {
        report::refusals::latest(self.watched()?.ordinal())
    }

    /// The figures, the use of every reserved byte, and the owners. It visits each live block.
    pub fn snapshot(&self) -> Snapshot {
        self.watched_and_flushed()
            .map(Snapshot::of)
            .unwrap_or_default()
    }

    /// Runs `work`, and says how much memory it needed beyond what was allocated before.
    ///
    /// Every thread's blocks on the device count meanwhile. The device's own peaks are not reset.
    ///
    /// ```no_run
    /// # fn forward(batch: usize) {}
    /// let (logits, usage) = tallow::device(0)?.measure(|| forward(8));
    /// println!("a batch of 8 needs {}", tallow::Bytes(usage.peak));
    /// # Ok::<(), tallow::Error>(())
    /// ```
    pub fn measure<T>(&self, work: impl FnOnce() -> T) -> (T, Usage) {
        let meter = self.watched_and_flushed().map(Meter::start);
        let result = work();
        self.watched_and_flushed();
        (result, meter.map(|meter| meter.usage()).unwrap_or_default())
    }

    /// Like [`with_label`](crate::with_label), but also right for a framework that allocates on a
    /// thread of its own. There the label holds for the whole device.
    ///
    /// # Errors
    ///
    /// With such a framework, if another thread is in a scope on the device.
    pub fn with_label<T>(&self, name: &str, work: impl FnOnce() -> T) -> Result<T, Error> {
        match self.watched().filter(|_| A::SCOPES_ARE_DEVICE_WIDE) {
            Some(card) => {
                let label = Label::in_force_on(card.ordinal()).child(name);
                self.choosing(Choice::Label(label.0), work)
            }
            None => Ok(crate::with_label(name, work)),
        }
    }

    /// The figures under the keys of `torch.cuda.memory_stats()`, such as
    /// `allocated_bytes.all.peak`. It is empty where tallow is off.
    pub fn memory_stats(&self) -> BTreeMap<&'static str, u64> {
        self.watched_and_flushed()
            .map(report::pytorch::memory_stats)
            .unwrap_or_default()
    }

    /// Hands the present figures to the program's [`metrics`] recorder. Call it before each scrape,
    /// or on a timer: allocations themselves publish nothing.
    #[cfg(feature = "metrics")]
    pub fn publish_metrics(&self) {
        if let Some(card) = self.watched() {
            report::metrics::publish(card, self.memory_location());
        }
    }

    /// The GPU, if tallow observes it without serving it.
    pub(super) fn observed(&self) -> Option<&'static runtime::Gpu> {
        let Location::Cuda(ordinal) = self.memory_location() else {
            return None;
        };
        runtime::observing()?.open(ordinal as i32).ok()
    }

    /// The card that has the device's figures, whoever allocates.
    fn watched(&self) -> Option<&'static Card> {
        self.card().ok().or_else(|| Some(self.observed()?.card()))
    }

    pub(super) fn watched_and_flushed(&self) -> Option<&'static Card> {
        self.watched().inspect(|_| A::flush(self))
    }
}

impl fmt::Display for Mode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Defragmenting => "caching and defragmenting",
            Self::Caching => "caching without defragmenting",
            Self::Observing => "observing only",
            Self::Off => "off",
        })
    }
}
