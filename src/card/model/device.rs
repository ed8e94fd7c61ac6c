//! A device that does nothing but check order, with vector clocks.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard};

use shuttle::rand::{Rng, thread_rng};

use crate::backend::{
    Backend, Fence, FenceMode, Handle, Memory, Outcome, Properties, Status, Stream,
};

/// Blocks are whole units. One is a small block, and two are a page.
pub(crate) const UNIT: u64 = 1 << 20;
const GRANULE: u64 = 2 * UNIT;
const MAX_QUEUES: usize = 10;

/// For each queue, how much of its work comes before some point.
#[derive(Clone, Copy, Default)]
struct Clock([u32; MAX_QUEUES]);

impl Clock {
    fn joined(self, other: Self) -> Self {
        Self(std::array::from_fn(|queue| {
            self.0[queue].max(other.0[queue])
        }))
    }

    fn covers(self, other: Self) -> bool {
        self.joined(other).0 == self.0
    }
}

#[derive(Clone, Copy, Default)]
struct Unit {
    is_live: bool,
    uses: Clock,
}

struct Mapping {
    page: u64,
    is_granted: bool,
    uses: Clock,
}

#[derive(Default)]
struct State {
    queues: Vec<Clock>,
    /// What the host has seen finish.
    known: Clock,
    /// The clock of each fence.
    fences: Vec<Clock>,
    /// By handle. A released page is empty.
    pages: Vec<Vec<Unit>>,
    mappings: BTreeMap<u64, Mapping>,
}

impl State {
    fn used_bytes(&self) -> u64 {
        self.pages.iter().map(|page| page.len() as u64 * UNIT).sum()
    }

    /// Queues work on a block, and shows `check` each unit with what that work is behind.
    fn work(&mut self, queue: usize, address: u64, units: u64, check: fn(&mut Unit, Clock)) {
        self.queues[queue].0[queue] += 1;
        let now = self.queues[queue];
        for address in (0..units).map(|unit| address + unit * UNIT) {
            let (start, mapping) = self.mappings.range_mut(..=address).next_back().unwrap();
            assert!(mapping.is_granted);
            mapping.uses = mapping.uses.joined(now);
            let unit = &mut self.pages[mapping.page as usize][((address - start) / UNIT) as usize];
            check(unit, now.joined(self.known));
            unit.uses = unit.uses.joined(now);
        }
    }
}

#[derive(Clone)]
pub(super) struct Device {
    properties: Properties,
    state: Arc<Mutex<State>>,
}

impl Device {
    pub(super) fn new(units: u64) -> Self {
        Self {
            properties: Properties {
                capacity: units * UNIT,
                granule: GRANULE,
                // So few that aliases must make way.
                addresses: Some(1 << 30..(1 << 30) + 16 * units * UNIT),
                spare_addresses: 0,
                shares_host_memory: false,
                has_aliases: true,
                faults_pages_in: false,
            },
            state: Arc::default(),
        }
    }

    pub(super) fn queue(&self) -> Queue {
        let queues = &mut self.call().queues;
        queues.push(Clock::default());
        Queue(self.clone(), queues.len() - 1)
    }

    pub(super) fn assert_empty(&self) {
        let state = self.call();
        assert!(state.used_bytes() == 0 && state.mappings.is_empty());
    }

    /// Any other thread may run first.
    fn call(&self) -> MutexGuard<'_, State> {
        shuttle::thread::sleep(std::time::Duration::ZERO);
        self.state.lock().unwrap()
    }
}

impl Backend for Device {
    fn properties(&self) -> &Properties {
        &self.properties
    }

    fn enter(&self) -> Outcome<Box<dyn Memory + '_>> {
        Ok(Box::new(self.clone()))
    }
}

impl Memory for Device {
    fn free_bytes(&self) -> Outcome<Option<u64>> {
        Ok(Some(self.properties.capacity - self.call().used_bytes()))
    }

    fn create(&self, size: u64) -> Outcome<Handle> {
        let mut state = self.call();
        if state.used_bytes() + size > self.properties.capacity {
            return Err(Status::OUT_OF_MEMORY);
        }
        state
            .pages
            .push(vec![Unit::default(); (size / UNIT) as usize]);
        Ok(Handle(state.pages.len() as u64 - 1))
    }

    fn release(&self, Handle(page): Handle, size: u64) -> Outcome {
        let mut state = self.call();
        let units = std::mem::take(&mut state.pages[page as usize]);
        assert_eq!(units.len() as u64 * UNIT, size, "released twice");
        let is_over = |unit: &Unit| !unit.is_live && state.known.covers(unit.uses);
        assert!(units.iter().all(is_over), "released under work");
        Ok(())
    }

    fn map(&self, Handle(page): Handle, range: Range<u64>) -> Outcome {
        let mut state = self.call();
        assert!(state.mappings.range(range.clone()).next().is_none());
        let mapping = Mapping {
            page,
            is_granted: false,
            uses: Clock::default(),
        };
        state.mappings.insert(range.start, mapping);
        Ok(())
    }

    fn grant(&self, range: Range<u64>) -> Outcome {
        for (_, mapping) in self.call().mappings.range_mut(range) {
            mapping.is_granted = true;
        }
        Ok(())
    }

    fn unmap(&self, range: Range<u64>) -> Outcome {
        let mut state = self.call();
        let mapping = state.mappings.remove(&range.start).unwrap();
        assert!(state.known.covers(mapping.uses), "unmapped under work");
        Ok(())
    }
}

#[derive(Clone)]
pub(super) struct Queue(Device, usize);

impl Queue {
    /// The first work on a new block.
    pub(super) fn begin(&self, address: u64, units: u64) {
        self.0.call().work(self.1, address, units, |unit, behind| {
            assert!(!unit.is_live, "two live blocks share bytes");
            assert!(behind.covers(unit.uses), "reused ahead of earlier work");
            unit.is_live = true;
        });
    }

    /// The last work on a block.
    pub(super) fn end(&self, address: u64, units: u64) {
        let end = |unit: &mut Unit, _| assert!(std::mem::take(&mut unit.is_live));
        self.0.call().work(self.1, address, units, end);
    }
}

impl Stream for Queue {
    fn fence(&self, _: FenceMode) -> Option<Arc<dyn Fence>> {
        let mut state = self.0.call();
        let now = state.queues[self.1];
        state.fences.push(now);
        Some(Arc::new(Point(self.0.clone(), state.fences.len() - 1)))
    }

    fn wait_for(&self, fence: &dyn Fence) -> Outcome {
        fence.with_event(&|event| {
            let mut state = self.0.call();
            state.queues[self.1] = state.queues[self.1].joined(state.fences[event]);
            Ok(())
        })
    }

    fn is_default(&self) -> bool {
        self.1.is_multiple_of(2)
    }
}

struct Point(Device, usize);

impl Fence for Point {
    fn has_passed(&self) -> bool {
        let is_known = {
            let state = self.0.call();
            state.known.covers(state.fences[self.1])
        };
        is_known || (thread_rng().gen_ratio(1, 3) && self.wait().is_ok())
    }

    fn wait(&self) -> Outcome {
        let mut state = self.0.call();
        state.known = state.known.joined(state.fences[self.1]);
        Ok(())
    }

    fn with_event(&self, order: &dyn Fn(usize) -> Outcome) -> Outcome {
        order(self.1)
    }
}
