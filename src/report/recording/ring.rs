//! The latest events, and what the older ones left behind.

use std::collections::{BTreeMap, VecDeque};

use super::format::{Entry, Row};

pub(super) struct Ring {
    capacity: usize,
    recent: VecDeque<Row>,
    /// By address: the rows that mapped the pages which were there before the first recent event.
    pages: BTreeMap<u64, Row>,
    /// By id: likewise for the blocks that were live.
    blocks: BTreeMap<u64, Row>,
}

impl Ring {
    pub(super) fn new(capacity: usize) -> Self {
        Self {
            capacity,
            recent: VecDeque::new(),
            pages: BTreeMap::new(),
            blocks: BTreeMap::new(),
        }
    }

    pub(super) fn push(&mut self, row: Row) {
        if self.recent.len() == self.capacity
            && let Some(oldest) = self.recent.pop_front()
        {
            match &oldest.entry {
                Entry::Allocate { id, .. } => self.blocks.insert(*id, oldest),
                Entry::Free { id, .. } => self.blocks.remove(id),
                Entry::Map(page) => self.pages.insert(page.start, oldest),
                Entry::Unmap(page) => self.pages.remove(&page.start),
                Entry::Wait { .. } | Entry::OutOfMemory { .. } => None,
            };
        }
        self.recent.push_back(row);
    }

    /// A whole trace: the older pages and blocks come first, as if made when the ring begins.
    pub(super) fn rows(&self) -> impl Iterator<Item = Row> {
        let time_us = self.recent.front().map_or(0, |first| first.time_us);
        let older = self.pages.values().chain(self.blocks.values());
        older
            .map(move |row| Row {
                time_us,
                ..row.clone()
            })
            .chain(self.recent.iter().cloned())
    }
}
