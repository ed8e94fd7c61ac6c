//! The whole-structure checker, and a shadow model that judges random operations.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

impl Heap {
    /// Panics unless every invariant holds.
    pub(crate) fn check(&self) {
        let (mut free, mut live, mut gaps, mut bytes) = (0, 0, 0, 0);
        let mut previous = NodeId::END;
        for (id, node) in self.nodes.in_address_order() {
            let below = &self.nodes[previous];
            assert_eq!(node.below, previous);
            assert_eq!(node.address, below.range().end, "nodes tile the addresses");
            assert_eq!(node.size == 0, node.state == State::Wall);
            match node.state {
                State::Free => {
                    assert!(!below.is_free_in(node.zone), "free neighbours merge");
                    free += 1;
                }
                State::Live => live += 1,
                State::Gap => {
                    assert_ne!(below.state, State::Gap, "gaps merge");
                    assert_eq!(self.gaps[&node.address], id);
                    gaps += 1;
                }
                State::Held | State::Wall => {}
            }
            if node.state != State::Gap {
                assert_eq!((node.address | node.size) % ALIGNMENT, 0);
                bytes += node.size;
            }
            previous = id;
        }
        assert_eq!(self.nodes[previous].range().end, u64::MAX);
        assert_eq!(self.free.check(&self.nodes), free);
        assert_eq!(self.live.check(&self.nodes), live);
        assert_eq!(self.gaps.len(), gaps);
        assert_eq!(self.bytes, bytes);
    }
}

const BASE: u64 = 1 << 30;
/// Coarse, so that a few hundred cells span both zones' sizes.
const CELL: u64 = 128 << 10;
const CELLS: usize = 192;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Cell {
    Outside,
    Free(Zone, u64),
    Used(Zone),
}

#[derive(Clone, Debug)]
enum Step {
    Add(Zone, usize, usize),
    Withdraw(usize, usize),
    Allocate(u64, bool),
    Resize(usize, u64),
    Free(usize),
    FreeWild(u64),
}

/// What each cell is, with no lists, buckets or merging to get wrong.
struct Shadow {
    cells: [Cell; CELLS],
    live: Vec<Block>,
}

fn addresses(cells: Range<usize>) -> Range<u64> {
    BASE + cells.start as u64 * CELL..BASE + cells.end as u64 * CELL
}

fn cells(range: Range<u64>) -> Range<usize> {
    ((range.start - BASE) / CELL) as usize..((range.end - BASE) / CELL) as usize
}

impl Shadow {
    fn free_runs(&self) -> Vec<(Zone, Range<usize>)> {
        let mut runs: Vec<(Zone, Range<usize>)> = Vec::new();
        for (index, cell) in self.cells.iter().enumerate() {
            let &Cell::Free(zone, _) = cell else {
                continue;
            };
            match runs.last_mut() {
                Some((last, run)) if *last == zone && run.end == index => run.end += 1,
                _ => runs.push((zone, index..index + 1)),
            }
        }
        runs
    }

    fn apply(&mut self, heap: &mut Heap, step: Step, epoch: u64) {
        match step {
            Step::Add(zone, start, most) => {
                let outside = self.cells[start..].iter().take(most);
                let run = start..start + outside.take_while(|&&c| c == Cell::Outside).count();
                if !run.is_empty() {
                    heap.add(zone, addresses(run.clone()), epoch);
                    self.cells[run].fill(Cell::Free(zone, epoch));
                }
            }
            Step::Withdraw(start, stride) => {
                let chosen: Vec<_> = (start..CELLS)
                    .step_by(stride)
                    .filter(|&index| matches!(self.cells[index], Cell::Free(..)))
                    .take(6)
                    .collect();
                let ranges: Vec<_> = chosen.iter().map(|&i| addresses(i..i + 1)).collect();
                heap.withdraw(&ranges);
                for index in chosen {
                    self.cells[index] = Cell::Outside;
                }
            }
            Step::Allocate(bytes, thoroughly) => self.allocate(heap, bytes, thoroughly),
            Step::Free(_) | Step::Resize(..) if self.live.is_empty() => {}
            Step::Resize(choice, bytes) => {
                self.resize(heap, choice % self.live.len(), bytes, epoch)
            }
            Step::Free(choice) => {
                let block = self.live.swap_remove(choice % self.live.len());
                let held = heap.hold(block.address).unwrap();
                assert_eq!(heap.block(&held), block);
                assert!(heap.hold(block.address).is_none());
                heap.release(held, epoch);
                for cell in &mut self.cells[cells(block.address..block.address + block.size)] {
                    let Cell::Used(zone) = *cell else { panic!() };
                    *cell = Cell::Free(zone, epoch);
                }
            }
            Step::FreeWild(address) => {
                if self.live.iter().all(|block| block.address != address) {
                    assert!(heap.hold(address).is_none());
                }
            }
        }
    }

    fn allocate(&mut self, heap: &mut Heap, bytes: u64, thoroughly: bool) {
        let request = Request::new(bytes, 7).unwrap();
        let (zone, size) = (request.zone(), request.size());
        let (block, sure_fit) = if thoroughly {
            (heap.allocate_thoroughly(request, zone, u64::MAX), size)
        } else {
            (heap.allocate(request), size + size / 32 + 1)
        };
        let Some(block) = block else {
            let fits = |(a, run): &(_, Range<_>)| *a == zone && run.len() as u64 * CELL >= sure_fit;
            assert!(!self.free_runs().iter().any(fits), "{bytes} bytes fit");
            return;
        };
        assert_eq!((block.size, block.requested, block.label), (size, bytes, 7));
        for cell in &mut self.cells[cells(block.address..block.address + size)] {
            assert!(matches!(*cell, Cell::Free(a, _) if a == zone));
            *cell = Cell::Used(zone);
        }
        self.live.push(block);
    }

    fn resize(&mut self, heap: &mut Heap, index: usize, bytes: u64, epoch: u64) {
        let (old, request) = (self.live[index], Request::new(bytes, 8).unwrap());
        let was = cells(old.address..old.address + old.size);
        let wanted = cells(old.address..old.address + request.size());
        let zone = request.zone();
        let is_free = |cell| matches!(self.cells.get(cell), Some(Cell::Free(a, _)) if *a == zone);
        let fits = self.cells[was.start] == Cell::Used(zone) && (was.end..wanted.end).all(is_free);
        let new = Block {
            size: request.size(),
            requested: bytes,
            label: 8,
            ..old
        };
        assert_eq!(
            heap.resize(old.address, request, epoch),
            fits.then_some((old, new))
        );
        if fits {
            self.cells[was].fill(Cell::Free(zone, epoch));
            self.cells[wanted].fill(Cell::Used(zone));
            self.live[index] = new;
        }
    }

    fn agrees_with(&self, heap: &mut Heap) {
        let mut free: Vec<_> = heap.free_blocks(0).collect();
        free.sort_by_key(|block| block.range.start);
        let runs: Vec<_> = free
            .iter()
            .map(|b| (b.zone, cells(b.range.clone())))
            .collect();
        assert_eq!(runs, self.free_runs());
        // Not after every step, so that changes add up between measurements.
        if free.len() % 3 == 0 {
            let measure = |range: Range<u64>| (range.start / CELL + range.end / CELL) as u32;
            let each = free.iter().map(|block| measure(block.range.clone()));
            let sum: u64 = each.map(u64::from).sum();
            assert_eq!(heap.measure_free_blocks(0, measure), sum);
        }
        for block in free {
            for cell in &self.cells[cells(block.range)] {
                assert!(matches!(*cell, Cell::Free(_, epoch) if epoch <= block.epoch));
            }
        }
        let mut live = self.live.clone();
        live.sort_by_key(|block| block.address);
        assert_eq!(heap.live_blocks().collect::<Vec<_>>(), live);
    }
}

fn step() -> impl Strategy<Value = Step> {
    let zone = prop_oneof![Just(Zone::Small), Just(Zone::Large)];
    let bytes =
        (prop_oneof![1..9u64, 9..80u64], 0..ALIGNMENT).prop_map(|(n, less)| n * CELL - less);
    prop_oneof![
        3 => (zone, 0..CELLS, 1..96usize).prop_map(|(a, at, most)| Step::Add(a, at, most)),
        1 => (0..CELLS, 1..4usize).prop_map(|(at, stride)| Step::Withdraw(at, stride)),
        3 => (any::<usize>(), bytes.clone()).prop_map(|(which, to)| Step::Resize(which, to)),
        6 => (bytes, any::<bool>()).prop_map(|(bytes, all)| Step::Allocate(bytes, all)),
        4 => any::<usize>().prop_map(Step::Free),
        1 => (0..CELLS as u64 * 2).prop_map(|half| Step::FreeWild(BASE + half * CELL / 2)),
    ]
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 64,
        rng_seed: RngSeed::Fixed(0x7a11),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn the_heap_agrees_with_its_shadow(steps in prop::collection::vec(step(), 1..300)) {
        let mut heap = Heap::new();
        let mut shadow = Shadow { cells: [Cell::Outside; CELLS], live: Vec::new() };
        for (epoch, step) in (1..).zip(steps) {
            shadow.apply(&mut heap, step, epoch);
            heap.check();
            shadow.agrees_with(&mut heap);
        }
    }
}

#[test]
fn many_blocks_are_found_again_and_merge_into_one() {
    let mut heap = Heap::new();
    heap.add(Zone::Small, BASE..BASE + 5000 * ALIGNMENT, 0);
    let request = Request::new(1, 0).unwrap();
    let blocks: Vec<_> = std::iter::from_fn(|| heap.allocate(request)).collect();
    assert_eq!(blocks.len(), 5000);
    heap.check();
    for block in blocks
        .iter()
        .step_by(2)
        .chain(blocks[1..].iter().step_by(2))
    {
        let held = heap.hold(block.address).unwrap();
        heap.release(held, 1);
    }
    heap.check();
    assert_eq!(heap.free_blocks(0).count(), 1);
}

#[test]
fn ranges_added_apart_never_merge() {
    let mut heap = Heap::new();
    let ranges = [16..32, 0..16, 32..48].map(addresses);
    for range in ranges.clone() {
        heap.add_apart(Zone::Large, range, 0);
    }
    heap.check();
    assert!(heap.allocate(Request::new(17 * CELL, 0).unwrap()).is_none());
    for range in ranges {
        heap.withdraw(&[range]);
        heap.check();
    }
    assert_eq!(heap.nodes.in_address_order().count(), 1);
}

#[test]
fn a_thorough_search_skips_blocks_freed_too_late() {
    let mut heap = Heap::new();
    heap.add(Zone::Large, addresses(0..16), 5);
    heap.add(Zone::Large, addresses(20..60), 3);
    let request = Request::new(16 * CELL, 0).unwrap();
    assert!(heap.allocate_thoroughly(request, Zone::Large, 2).is_none());
    let block = heap.allocate_thoroughly(request, Zone::Large, 4).unwrap();
    assert_eq!(block.address, addresses(20..60).start);
}

#[test]
fn empty_and_absurd_requests_cannot_be_made() {
    for bytes in [0, MAX_BYTES + 1, u64::MAX] {
        assert!(Request::new(bytes, 0).is_none());
    }
}
