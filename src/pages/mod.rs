//! A card's physical pages and its addresses. It carries out plans, and knows nothing of why.
//!
//! A page's *home* is the address at which its lane has it. An *alias* is an earlier home that is
//! still mapped: queued work may still use it, and the page can return there without a driver call.

mod addresses;
#[cfg(any(test, feature = "test-switches"))]
mod check;
mod idle;
mod mapper;
mod release;
mod table;
mod transfer;

use std::cell::OnceCell;
use std::ops::Range;

pub(crate) use idle::IdlePages;
use table::PageTable;
pub(crate) use transfer::Transfer;

use crate::backend::{Backend, Memory, Outcome, Properties};
use crate::lanes::Lanes;
use crate::policy::{History, IdlePage, View};
use crate::sync::{Mutex, MutexGuard, Rank, RwLock};

pub(crate) struct Pages {
    backend: Box<dyn Backend>,
    table: Mutex<PageTable>,
    /// The addresses that were reserved on demand, where they are rationed. They are not in the
    /// table, because a free must not wait for that.
    reservations: RwLock<Vec<Range<u64>>>,
}

/// The right to change a card's pages, which one thread has at a time.
pub(crate) struct Mapper<'a> {
    pages: &'a Pages,
    lanes: &'a Lanes,
    memory: LazyMemory<'a>,
    table: MutexGuard<'a, PageTable>,
}

/// Readies the thread for the driver only if a call is needed.
struct LazyMemory<'a>(&'a dyn Backend, OnceCell<Box<dyn Memory + 'a>>);

impl LazyMemory<'_> {
    fn get(&self) -> Outcome<&dyn Memory> {
        if let Some(memory) = self.1.get() {
            return Ok(&**memory);
        }
        let memory = self.0.enter()?;
        Ok(&**self.1.get_or_init(|| memory))
    }
}

impl Pages {
    pub(crate) fn new(backend: impl Backend + 'static) -> Self {
        Self {
            table: Mutex::new(Rank::PageTable, PageTable::new(backend.properties())),
            backend: Box::new(backend),
            reservations: RwLock::new(Rank::Leaf, Vec::new()),
        }
    }

    pub(crate) fn backend(&self) -> &dyn Backend {
        &*self.backend
    }

    pub(crate) fn properties(&self) -> &Properties {
        self.backend.properties()
    }

    pub(crate) fn lock<'a>(&'a self, lanes: &'a Lanes) -> Mapper<'a> {
        self.mapper(lanes, self.table.lock())
    }

    pub(crate) fn try_lock<'a>(&'a self, lanes: &'a Lanes) -> Option<Mapper<'a>> {
        Some(self.mapper(lanes, self.table.try_lock()?))
    }

    fn mapper<'a>(&'a self, lanes: &'a Lanes, table: MutexGuard<'a, PageTable>) -> Mapper<'a> {
        Mapper {
            pages: self,
            lanes,
            memory: LazyMemory(self.backend(), OnceCell::new()),
            table,
        }
    }
}

impl Mapper<'_> {
    pub(crate) fn memory(&self) -> Outcome<&dyn Memory> {
        self.memory.get()
    }

    pub(crate) fn view<'a>(
        &'a self,
        idle: &'a [IdlePage],
        free_edges: &'a [Range<u64>],
    ) -> View<'a> {
        View {
            idle,
            mappings: self.table.mappings_of(idle),
            free_edges,
            holes: self.table.holes(),
            granule: self.pages.properties().granule,
        }
    }

    pub(crate) fn history(&mut self) -> &mut History {
        self.table.history()
    }

    /// Repeats [`Memory::grant`] for every mapping, after its meaning has changed.
    pub(crate) fn grant_anew(&self) -> Outcome {
        let mut mappings = self.table.mappings().iter().filter(|_| self.can_map());
        mappings.try_for_each(|(range, _)| self.memory()?.grant(range.clone()))
    }

    /// Forgets pages that cannot be mapped, because they have died with their context.
    pub(crate) fn forget_everything(&mut self) {
        *self.table = PageTable::new(self.pages.properties());
        self.lanes.forget_everything();
    }

    fn can_map(&self) -> bool {
        self.pages.properties().can_map()
    }
}
