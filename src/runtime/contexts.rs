//! The contexts that tallow has met, and that have not been seen to end.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use crate::backend::cuda::{Context, MAX_DEVICES};
use crate::sync::{Mutex, Rank, RwLock};

pub(crate) struct Contexts {
    list: RwLock<Vec<Arc<Context>>>,
    /// Held while ended ones are forgotten, so that no thread uses their successors before that.
    forgetting: Mutex<()>,
    /// For each device, the holds on its primary context that came through tallow.
    holds: [AtomicU32; MAX_DEVICES],
}

impl Contexts {
    pub(super) fn new() -> Self {
        Self {
            list: RwLock::new(Rank::Registry, Vec::new()),
            forgetting: Mutex::new(Rank::EndedContexts, ()),
            holds: [const { AtomicU32::new(0) }; MAX_DEVICES],
        }
    }

    pub(crate) fn matching(&self, is_wanted: impl Fn(&Context) -> bool) -> Vec<Arc<Context>> {
        let list = self.list.read();
        let wanted = list.iter().filter(|context| is_wanted(context));
        wanted.cloned().collect()
    }

    pub(crate) fn on_device(&self, device: i32) -> Vec<Arc<Context>> {
        self.matching(|context| context.device() == device)
    }

    pub(super) fn get(&self, handle: usize) -> Option<Arc<Context>> {
        let list = self.list.read();
        list.iter().find(|known| known.handle() == handle).cloned()
    }

    /// Returns the record that counts, which is another thread's if that was quicker.
    pub(super) fn add(&self, context: Context) -> Arc<Context> {
        let mut list = self.list.write();
        let raced = list
            .iter()
            .find(|known| known.id() == context.id())
            .cloned();
        raced.unwrap_or_else(|| Arc::clone(list.push_mut(Arc::new(context))))
    }

    /// Removes each context that has ended, after `forget` has dropped what died with it.
    pub(super) fn remove_ended(&self, forget: impl Fn(&Context)) -> Vec<Arc<Context>> {
        let _forgetting = self.forgetting.lock();
        let ended = self.matching(Context::has_ended);
        for context in &ended {
            forget(context);
            (self.list.write()).retain(|known| !Arc::ptr_eq(known, context));
        }
        ended
    }

    pub(super) fn add_hold(&self, device: i32) {
        (self.holds.get(device as usize)).inspect(|holds| _ = holds.fetch_add(1, Relaxed));
    }

    /// Returns how many are left, or `None` if there was none.
    pub(super) fn remove_hold(&self, device: i32) -> Option<u32> {
        let holds = self.holds.get(device as usize)?;
        let before = holds.fetch_update(Relaxed, Relaxed, |holds| holds.checked_sub(1));
        Some(before.ok()? - 1)
    }
}
