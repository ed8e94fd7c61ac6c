//! Memory that ends together.

use std::fmt;
use std::ops::{Deref, DerefMut};
use std::sync::{Arc, Weak};

use cudarc::driver::CudaStream;

use crate::sync::{Mutex, Rank};
use crate::{
    Adapter, Buffer, ByOrdinal, Bytes, Device, Element, Error, Location, PinnedBuffer, Pool,
};

/// A pool for one job, such as a request, that gives its memory back to the driver when it ends.
///
/// The buffers that it made and the values that it [keeps](Self::keep) are freed then, whoever
/// has their handles. A tensor that the program still holds stays valid, and is reported.
///
/// Dropping it ends it too, with a warning in the log in place of the report.
///
/// ```no_run
/// # fn generate() -> String { String::new() }
/// let scope = tallow::device(0)?.scope("request");
/// let answer = scope.run(generate)?;
/// let report = scope.end()?;
/// assert!(report.survivors.is_empty(), "{report}");
/// # Ok::<(), tallow::Error>(())
/// ```
pub struct Scope<A: Adapter = ByOrdinal> {
    device: Device<A>,
    pool: Pool,
    /// `None` once it has ended.
    slots: Mutex<Option<Vec<Weak<dyn Close>>>>,
}

/// What became of a [`Scope`]'s memory.
#[derive(Clone, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct ScopeReport {
    /// The scope's name.
    pub name: String,
    /// The bytes that went back to the driver.
    pub released: u64,
    /// The blocks that outlive it, in address order. Their pages go back when they are freed.
    pub survivors: Vec<Survivor>,
}

/// A block that was still in use when its [`Scope`] ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct Survivor {
    /// Where it starts.
    pub address: u64,
    /// The bytes that it was asked to have.
    pub bytes: u64,
}

impl<A: Adapter> Device<A> {
    /// Begins a scope, with a new pool of this name.
    pub fn scope(&self, name: &str) -> Scope<A> {
        Scope {
            device: self.clone(),
            pool: self.create_pool(name),
            slots: Mutex::new(Rank::Leaf, Some(Vec::new())),
        }
    }
}

impl<A: Adapter> Scope<A> {
    /// Its pool, for figures and limits.
    pub fn pool(&self) -> &Pool {
        &self.pool
    }

    /// [`Device::with_pool`] with its pool. It may be called any number of times, on any thread.
    ///
    /// # Errors
    ///
    /// If another thread is in a device-wide scope.
    pub fn run<T>(&self, work: impl FnOnce() -> T) -> Result<T, Error> {
        self.device.with_pool(&self.pool, work)
    }

    /// [`Buffer::zeros`] in its pool, for as long as it lasts.
    ///
    /// # Errors
    ///
    /// As for [`Buffer::zeros`], and if `stream` is of another device.
    pub fn buffer<T: Element>(
        &self,
        stream: &Arc<CudaStream>,
        len: usize,
    ) -> Result<Scoped<Buffer<T>>, Error> {
        // The buffer is allocated on this thread, whichever one the framework uses.
        let gpu: Device = Device {
            inner: Location::Cuda(stream.context().ordinal()),
            gpu: self.device.gpu,
        };
        let buffer = gpu.with_pool(&self.pool, || Buffer::zeros(stream, len))??;
        Ok(self.keep(buffer))
    }

    /// [`PinnedBuffer::zeros`], for as long as it lasts.
    ///
    /// # Errors
    ///
    /// As for [`PinnedBuffer::zeros`].
    pub fn pinned_buffer<T: Element>(
        &self,
        stream: &Arc<CudaStream>,
        len: usize,
    ) -> Result<Scoped<PinnedBuffer<T>>, Error> {
        Ok(self.keep(PinnedBuffer::zeros(stream, len)?))
    }

    /// Has `value` dropped when the scope ends, unless the handle is dropped before.
    pub fn keep<V: Send + 'static>(&self, value: V) -> Scoped<V> {
        let slot = Arc::new(Mutex::new(Rank::Leaf, Slot::Open(Some(value))));
        if let Some(slots) = &mut *self.slots.lock() {
            if slots.len() == slots.capacity() {
                slots.retain(|slot| slot.strong_count() > 0);
                slots.reserve(slots.len());
            }
            slots.push(Arc::downgrade(&slot) as _);
        }
        Scoped(slot)
    }

    /// Drops what it keeps, waits for the work that uses its pages, and unmaps the idle ones.
    ///
    /// # Errors
    ///
    /// If the driver fails. The pages are tried again when the program next waits for the device.
    pub fn end(self) -> Result<ScopeReport, Error> {
        self.close()
    }

    fn close(&self) -> Result<ScopeReport, Error> {
        let slots = self.slots.lock().take().unwrap_or_default();
        for slot in slots.iter().filter_map(Weak::upgrade) {
            slot.close();
        }
        let released = self.pool.empty_cache()?;
        let blocks =
            (self.pool.card()).map(|card| card.lanes().live_blocks(Some(self.pool.inner())));
        let mut survivors: Vec<_> = (blocks.unwrap_or_default().into_iter())
            .map(|(.., block)| Survivor {
                address: block.address,
                bytes: block.requested,
            })
            .collect();
        survivors.sort_unstable_by_key(|block| block.address);
        Ok(ScopeReport {
            name: self.pool.name().to_owned(),
            released,
            survivors,
        })
    }
}

impl<A: Adapter> Drop for Scope<A> {
    fn drop(&mut self) {
        if self.slots.lock().is_none() {
            return;
        }
        match self.close() {
            Ok(report) if report.survivors.is_empty() => {}
            Ok(report) => log::warn!("{report}"),
            Err(error) => log::warn!("scope {:?} keeps its pages: {error}", self.pool.name()),
        }
    }
}

impl<A: Adapter> fmt::Debug for Scope<A> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Scope").field(&self.pool).finish()
    }
}

impl fmt::Display for ScopeReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "scope {:?} released {}", self.name, Bytes(self.released))?;
        let bytes = Bytes(self.survivors.iter().map(|block| block.bytes).sum());
        match self.survivors.len() {
            0 => Ok(()),
            1 => write!(f, "; 1 block of {bytes} outlives it"),
            count => write!(f, "; {count} blocks of {bytes} in all outlive it"),
        }
    }
}

/// A handle to a value that is dropped when its [`Scope`] ends. It is harmless after that.
pub struct Scoped<V>(Arc<Mutex<Slot<V>>>);

/// Access to a [`Scoped`] value. If the scope ends meanwhile, the value lives until this is dropped.
pub struct ScopedGuard<'a, V> {
    slot: &'a Mutex<Slot<V>>,
    /// `None` only while it is dropped.
    value: Option<V>,
}

enum Slot<V> {
    /// Empty while a guard has the value.
    Open(Option<V>),
    Closed,
}

trait Close: Send + Sync {
    fn close(&self);
}

impl<V: Send> Close for Mutex<Slot<V>> {
    fn close(&self) {
        // Dropped after the lock.
        let _value = std::mem::replace(&mut *self.lock(), Slot::Closed);
    }
}

impl<V> Scoped<V> {
    /// Borrows the value.
    ///
    /// # Errors
    ///
    /// If its scope has ended.
    pub fn get(&mut self) -> Result<ScopedGuard<'_, V>, Error> {
        let value = match &mut *self.0.lock() {
            Slot::Open(value) => value.take(),
            Slot::Closed => None,
        };
        Ok(ScopedGuard {
            value: Some(value.ok_or(Error::ScopeEnded)?),
            slot: &self.0,
        })
    }
}

impl<V> Deref for ScopedGuard<'_, V> {
    type Target = V;

    fn deref(&self) -> &V {
        self.value.as_ref().expect("a guard has its value")
    }
}

impl<V> DerefMut for ScopedGuard<'_, V> {
    fn deref_mut(&mut self) -> &mut V {
        self.value.as_mut().expect("a guard has its value")
    }
}

impl<V> Drop for ScopedGuard<'_, V> {
    fn drop(&mut self) {
        if let Slot::Open(value) = &mut *self.slot.lock() {
            *value = self.value.take();
        }
    }
}

impl<V> fmt::Debug for Scoped<V> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let has_ended = matches!(*self.0.lock(), Slot::Closed);
        (f.debug_struct("Scoped").field("has_ended", &has_ended)).finish_non_exhaustive()
    }
}

impl<V: fmt::Debug> fmt::Debug for ScopedGuard<'_, V> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        V::fmt(self, f)
    }
}

#[cfg(all(test, feature = "serde"))]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_report_and_a_location_can_be_serialized() {
        let (address, bytes) = (512, 8);
        let report = ScopeReport {
            name: "request".into(),
            released: 4,
            survivors: vec![Survivor { address, bytes }],
        };
        let survivors = json!([{ "address": 512, "bytes": 8 }]);
        let expected = json!({ "name": "request", "released": 4, "survivors": survivors });
        assert_eq!(json!(report), expected);
        let locations = [Location::Host, Location::Cuda(1)];
        assert_eq!(json!(locations), json!(["host", { "cuda": 1 }]));
    }
}
