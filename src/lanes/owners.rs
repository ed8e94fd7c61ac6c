//! Which lane has each page. A free looks here, since it must not wait for the page table.

use std::ops::Range;
use std::sync::Arc;

use super::lane::Lane;

/// Each page's home and lane, in address order.
#[derive(Default)]
pub(super) struct Owners(Vec<(Range<u64>, Arc<Lane>)>);

impl Owners {
    pub(super) fn get(&self, address: u64) -> Option<&Arc<Lane>> {
        let (page, lane) = self.0[..self.position(address.checked_add(1)?)].last()?;
        page.contains(&address).then_some(lane)
    }

    /// The pages that lie wholly within `range`.
    pub(super) fn within(&self, range: Range<u64>) -> &[(Range<u64>, Arc<Lane>)] {
        let above = &self.0[self.position(range.start)..];
        &above[..above.partition_point(|(page, _)| page.end <= range.end)]
    }

    pub(super) fn insert(&mut self, page: Range<u64>, lane: &Arc<Lane>) {
        self.0
            .insert(self.position(page.start), (page, Arc::clone(lane)));
    }

    pub(super) fn remove(&mut self, home: u64) -> Option<Arc<Lane>> {
        let position = self.position(home);
        let (page, _) = self.0.get(position)?;
        (page.start == home).then(|| self.0.remove(position).1)
    }

    fn position(&self, address: u64) -> usize {
        self.0.partition_point(|(page, _)| page.start < address)
    }
}
