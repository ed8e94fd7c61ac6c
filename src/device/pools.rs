//! Named pools.

use std::fmt;
use std::sync::Arc;

use crate::hook::route;
use crate::hook::runtime::Gpu;
use crate::pool::{Account, Card, Patience};
use crate::{Adapter, Device, Error, Location, Size, Stats};

/// A share of a GPU that is kept, counted and given back apart from the rest.
///
/// It lives as long as any handle or any of its blocks.
#[derive(Clone)]
pub struct Pool(Arc<Handle>);

struct Handle {
    gpu: &'static Gpu,
    account: Arc<Account>,
}

impl Drop for Handle {
    fn drop(&mut self) {
        let card = &self.gpu.card;
        if !Arc::ptr_eq(&self.account, card.default_pool()) {
            route::invalidate();
            card.retire(&self.account);
        }
    }
}

impl Pool {
    /// The name that it was given.
    pub fn name(&self) -> &str {
        self.account().name()
    }

    /// Its device.
    pub fn location(&self) -> Location {
        Location::Cuda(self.card().ordinal())
    }

    /// What it holds, and how well that is reused.
    pub fn stats(&self) -> Stats {
        self.card().stats(Some(self.account()))
    }

    /// Lowers each of its peaks to the current value.
    pub fn reset_peaks(&self) {
        self.card().reset_peaks(Some(self.account()));
    }

    /// Like [`Device::trim_to`], for this pool alone.
    ///
    /// # Errors
    ///
    /// If the driver fails.
    pub fn trim_to(&self, bytes: u64) -> Result<u64, Error> {
        Ok(self.card().empty(Some(self.account()), bytes)?)
    }

    /// Like [`Device::set_limit`], for the bytes that this pool reserves.
    ///
    /// # Errors
    ///
    /// If the driver fails.
    pub fn set_limit(&self, limit: Option<Size>) -> Result<(), Error> {
        let bytes = limit.map_or(u64::MAX, |limit| limit.of(self.card().abilities().capacity));
        self.account().set_limit(bytes);
        self.card()
            .trim(Some(self.account()), bytes, Patience::Full)?;
        Ok(())
    }

    pub(crate) fn card(&self) -> &'static Card {
        &self.0.gpu.card
    }

    pub(crate) fn account(&self) -> &Arc<Account> {
        &self.0.account
    }
}

impl fmt::Debug for Pool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Pool({:?} on {})", self.name(), self.location())
    }
}

impl<A: Adapter> Device<A> {
    /// A new, empty pool.
    ///
    /// # Errors
    ///
    /// If tallow does not manage the device.
    pub fn create_pool(&self, name: &str) -> Result<Pool, Error> {
        let (gpu, account) = (self.gpu()?, Account::new(name));
        Ok(Pool(Arc::new(Handle { gpu, account })))
    }

    /// The pool that serves the device unless another is chosen.
    ///
    /// # Errors
    ///
    /// If tallow does not manage the device.
    pub fn default_pool(&self) -> Result<Pool, Error> {
        let gpu = self.gpu()?;
        let account = Arc::clone(gpu.card.default_pool());
        Ok(Pool(Arc::new(Handle { gpu, account })))
    }

    /// Runs `work`. The tensors that this thread makes on the device meanwhile come from `pool`.
    ///
    /// # Errors
    ///
    /// If the pool is of another device.
    pub fn with_pool<T>(&self, pool: &Pool, work: impl FnOnce() -> T) -> Result<T, Error> {
        struct Restore(usize, Option<Arc<Account>>);

        impl Drop for Restore {
            fn drop(&mut self) {
                route::swap_scope(self.0, self.1.take());
            }
        }

        if pool.location() != self.memory_location() {
            return Err(Error::ForeignPool {
                pool: pool.name().to_owned(),
                owner: pool.location(),
                device: self.memory_location(),
            });
        }
        let ordinal = pool.card().ordinal();
        let _restore = Restore(
            ordinal,
            route::swap_scope(ordinal, Some(Arc::clone(pool.account()))),
        );
        Ok(work())
    }
}
