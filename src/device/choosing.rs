//! Runs work with a pool or a label in force, for one thread or for the whole device.

use crate::runtime::routes;
use crate::runtime::scopes::{self, Choice, DeviceScope};
use crate::{Adapter, Device, Error};

impl<A: Adapter> Device<A> {
    /// Runs `work` with `choice` in force for the tensors that it makes on this device.
    pub(crate) fn choosing<T>(&self, choice: Choice, work: impl FnOnce() -> T) -> Result<T, Error> {
        let gpu = self.gpu().ok().or_else(|| self.observed());
        let Some(card) = gpu.map(|gpu| gpu.card()).or_else(|| self.card().ok()) else {
            return Ok(work());
        };
        let shared = gpu.filter(|_| A::SCOPES_ARE_DEVICE_WIDE);
        let scope = shared.map(|gpu| {
            let device = self.memory_location();
            gpu.scopes().enter().ok_or(Error::ScopeInUse { device })
        });
        let mut chosen = Chosen {
            ordinal: card.ordinal(),
            scope: scope.transpose()?,
            earlier: None,
        };
        // What the framework has queued was asked for under the outgoing choice.
        let flush = || shared.inspect(|_| A::flush(self));
        flush();
        chosen.earlier = Some(chosen.swap(choice));
        let result = work();
        flush();
        Ok(result)
    }
}

/// Puts the earlier choice back, also after a panic of the work or of a flush.
struct Chosen {
    ordinal: usize,
    scope: Option<DeviceScope<'static>>,
    earlier: Option<Choice>,
}

impl Chosen {
    fn swap(&self, choice: Choice) -> Choice {
        match (&self.scope, choice) {
            (Some(scope), choice) => scope.swap(choice),
            (None, Choice::Pool(pool)) => Choice::Pool(routes::choose_pool(self.ordinal, pool)),
            (None, Choice::Label(label)) => Choice::Label(scopes::swap_thread_label(label)),
        }
    }
}

impl Drop for Chosen {
    fn drop(&mut self) {
        if let Some(earlier) = self.earlier.take() {
            self.swap(earlier);
        }
    }
}
