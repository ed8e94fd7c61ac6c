//! The driver calls that put pages at addresses. They take effect wholly or not at all.

use std::ops::Range;
use std::sync::Arc;

use super::Mapper;
use super::table::{Addresses, Call};
use crate::backend::{Handle, Outcome};
use crate::books::{Entry, Pool};

/// Pages to be mapped one after another.
pub(super) struct Row<'a> {
    pub(super) start: u64,
    pub(super) addresses: Addresses,
    /// The homes of the idle pages that come first.
    pub(super) moved: &'a [Range<u64>],
    /// The sizes of the new pages that follow.
    pub(super) created: &'a [u64],
}

/// The driver calls made so far, to be kept or undone.
#[derive(Default)]
struct Progress {
    calls: u64,
    created: Vec<(Handle, u64)>,
    mapped: Vec<Range<u64>>,
}

impl Mapper<'_> {
    /// Maps `row`, and keeps it if `confirm` then succeeds too. Returns the homes of the new pages,
    /// which are in the table but in no lane.
    pub(super) fn map(
        &mut self,
        pool: &Arc<Pool>,
        row: &Row<'_>,
        confirm: impl FnOnce() -> Outcome,
    ) -> Outcome<Vec<Range<u64>>> {
        if row.moved.is_empty() && row.created.is_empty() {
            return confirm().map(|()| Vec::new());
        }
        let mut progress = Progress::default();
        let outcome = self.make_calls(row, &mut progress).and_then(|()| confirm());
        let Progress {
            calls,
            created,
            mapped,
        } = progress;
        if let (Some(last), Addresses::Common) = (mapped.last(), row.addresses) {
            self.table.holes_mut().take(row.start..last.end);
        }
        let pages = Entry::PagesCreated {
            count: created.len() as u64,
            bytes: created.iter().map(|&(_, size)| size).sum(),
        };
        self.lanes.record(pool, [Entry::DriverCalls(calls), pages]);

        if let Err(status) = outcome {
            // Nothing has used what was made, so it can go at once.
            let unmaps = (mapped.into_iter()).map(|range| Call::Unmap(range, row.addresses));
            let releases = (created.into_iter()).map(|(page, size)| Call::Release(page, size));
            (unmaps.chain(releases)).for_each(|call| self.table.add_garbage(call, None, pool));
            let _ = self.collect_garbage();
            return Err(status);
        }
        let mut mapped = mapped.into_iter().skip(row.moved.len());
        let homes = created.into_iter().map(|(page, size)| {
            // A page that cannot be mapped is at the address that its handle is.
            let home = mapped.next().unwrap_or(page.0..page.0 + size);
            self.table.insert(home.clone(), page);
            home
        });
        Ok(homes.collect())
    }

    /// Maps one new page at addresses that are kept. It is in no lane.
    pub(crate) fn map_kept(&mut self, pool: &Arc<Pool>, home: Range<u64>) -> Outcome {
        let row = Row {
            start: home.start,
            addresses: Addresses::Kept,
            moved: &[],
            created: &[home.end - home.start],
        };
        self.map(pool, &row, || Ok(())).map(drop)
    }

    /// Maps the pages whose homes make up `homes` once more, for reading, at kept addresses from
    /// `start` on. The table does not follow these views, so the pages must stay in use until
    /// [`Self::unmap_views`]. Each view is added to `views`, also if a later call fails.
    pub(crate) fn map_views(
        &mut self,
        pool: &Pool,
        homes: Range<u64>,
        start: u64,
        views: &mut Vec<Range<u64>>,
    ) -> Outcome {
        let (memory, mut end) = (self.memory()?, start);
        let pages = self.table.mappings().above(homes.start);
        for (home, _) in pages.take_while(|(home, _)| home.start < homes.end) {
            let view = end..end + (home.end - home.start);
            self.lanes.record(pool, [Entry::DriverCalls(1)]);
            memory.map_again(self.table.handle(home.start), home.start, view.clone())?;
            end = view.end;
            views.push(view);
        }
        self.lanes.record(pool, [Entry::DriverCalls(1)]);
        memory.grant_reading(start..end)
    }

    /// No work may use them. What fails is tried again at the next miss.
    pub(crate) fn unmap_views(&mut self, pool: &Arc<Pool>, views: Vec<Range<u64>>) {
        for view in views {
            (self.table).add_garbage(Call::Unmap(view, Addresses::Kept), None, pool);
        }
        let _ = self.collect_garbage();
    }

    fn make_calls(&self, row: &Row<'_>, progress: &mut Progress) -> Outcome {
        let memory = self.memory()?;
        // First, since this is the call that is likely to fail.
        for &size in row.created {
            progress.calls += 1;
            progress.created.push((memory.create(size)?, size));
        }
        if !self.can_map() {
            return Ok(());
        }
        let moved = row.moved.iter().map(|home| {
            let page = self.table.handle(home.start);
            (page, home.end - home.start, Some(home.start))
        });
        let created = (progress.created.iter()).map(|&(page, size)| (page, size, None));
        let mut end = row.start;
        for (page, size, home) in moved.chain(created) {
            progress.calls += 1;
            match home {
                Some(home) => memory.map_again(page, home, end..end + size)?,
                None => memory.map(page, end..end + size)?,
            }
            progress.mapped.push(end..end + size);
            end += size;
        }
        progress.calls += 1;
        memory.grant(row.start..end)
    }
}
