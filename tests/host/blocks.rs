//! What `GlobalAlloc` promises of each block.

use std::alloc::{self, Layout};
use std::sync::Mutex;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;

use proptest::prelude::RngExt;
use proptest::test_runner::{RngAlgorithm, TestRng};

use crate::support::*;

#[test]
fn large_blocks_are_pooled_and_small_ones_are_not() {
    alone(|| {
        let (pooled, inner) = (allocated(), INNER_BYTES.load(Relaxed));
        let _small = Block::filled(64 * KIB - 1, 1);
        assert_eq!(allocated(), pooled);
        assert!(INNER_BYTES.load(Relaxed) >= inner + 63 * KIB);
        let _large = Block::filled(64 * KIB, 1);
        assert_eq!(allocated(), pooled + 64 * KIB);
    });
}

#[test]
fn every_alignment_is_served_from_the_pool() {
    alone(|| {
        let before = allocated();
        let sized = |power: u8| (100 * KIB + 1, 1 << power, power);
        let blocks = (0..=28).map(sized).map(|(size, alignment, value)| {
            let before = allocated();
            let block = Block::aligned(size, alignment, value);
            assert!(allocated() >= before + size);
            (block.resized(3 * MIB, value), value)
        });
        for (block, value) in blocks.collect::<Vec<_>>() {
            assert!(block.is_all(value));
        }
        assert_eq!(allocated(), before);
    });
}

#[test]
fn zeroing_clears_used_memory_and_leaves_new_memory_untouched() {
    alone(|| {
        let used = Block::filled(5 * MIB + 3, 0xff).address();
        let resident = mapped("Rss");
        let block = Block::zeroed(256 * MIB, 8);
        assert_eq!(block.address(), used);
        assert!(mapped("Rss") < resident + 4 * MIB);
        assert!(block.is_all(0));
    });
}

#[test]
fn zeroing_clears_moved_pages_and_what_a_resize_took() {
    alone(|| {
        let kept = checkerboard();
        assert!(Block::zeroed(60 * MIB, 8).is_all(0));
        assert!(cpu().stats().reuse.pages_moved > 0);
        drop(kept);
        cpu().empty_cache().unwrap();

        drop(Block::filled(2 * MIB + 1, 7).resized(4 * MIB, 7));
        assert!(Block::zeroed(4 * MIB, 8).is_all(0));
    });
}

#[test]
fn a_block_is_resized_in_place_unless_it_has_a_neighbour() {
    alone(|| {
        let before = allocated();
        let block = Block::filled(16 * MIB, 3);
        let address = block.address();
        let block = block.resized(3 * MIB, 3);
        assert_eq!((block.address(), allocated()), (address, before + 3 * MIB));
        let block = block.resized(8 * MIB, 3);
        assert_eq!((block.address(), allocated()), (address, before + 8 * MIB));

        let neighbour = Block::filled(2 * MIB, 4);
        assert_eq!(neighbour.address(), address + 8 * MIB);
        let block = block.resized(9 * MIB, 3);
        assert_ne!(block.address(), address);
        assert!(block.is_all(3) && neighbour.is_all(4));
    });
}

#[test]
fn a_growing_block_takes_idle_and_new_pages_where_it_is() {
    alone(|| {
        let kept = checkerboard();
        let mut block = Block::filled(9 * MIB, 2);
        let (address, before) = (block.address(), cpu().stats().reuse);
        for size in [18, 36, 72, 144] {
            block = block.resized(size * MIB, 2);
            assert_eq!(block.address(), address);
        }
        assert!(block.is_all(2) && kept.iter().all(|block| block.is_all(1)));
        let after = cpu().stats();
        assert!(after.reuse.pages_moved > before.pages_moved, "{after}");
        assert!(after.cached.current < 24 * MIB as u64, "{after}");
    });
}

#[test]
fn a_resized_block_moves_between_the_allocators() {
    alone(|| {
        let before = allocated();
        let block = Block::filled(KIB, 5).resized(MIB, 5);
        assert!(block.is_all(5) && allocated() == before + MIB);
        let block = block.resized(KIB, 5);
        assert!(block.is_all(5) && allocated() == before);
    });
}

#[test]
fn an_impossible_request_gives_null_and_keeps_the_old_block() {
    alone(|| {
        let block = Block::filled(MIB, 6);
        for size in [1 << 50, isize::MAX as usize - 7] {
            let huge = Layout::from_size_align(size, 8).unwrap();
            let old = Layout::from_size_align(MIB, 8).unwrap();
            // SAFETY: the layouts are valid, and a failed `realloc` leaves the block live.
            let results = unsafe {
                let resized = alloc::realloc(block.as_ptr().cast_mut(), old, size);
                [alloc::alloc(huge), alloc::alloc_zeroed(huge), resized]
            };
            assert!(std::hint::black_box(results).iter().all(|p| p.is_null()));
        }
        assert!(block.is_all(6));
    });
}

#[test]
fn a_double_free_stops_the_program() {
    let output = output_of(
        |_| {},
        || {
            let layout = Layout::from_size_align(MIB, 8).unwrap();
            let block = std::hint::black_box(vec![1u8; MIB].leak().as_mut_ptr());
            for _ in 0..2 {
                // SAFETY: not the second time, which is what this throwaway process is for.
                unsafe { alloc::dealloc(block, layout) };
            }
        },
    );
    let output = output.unwrap();
    assert_eq!(output.status.code(), None);
    assert!(String::from_utf8_lossy(&output.stderr).contains("no live block is there"));
}

/// Blocks that any thread may take, each with the value that fills it.
pub type Shelf = Mutex<Vec<(Block, u8)>>;

pub fn churn(shelf: &Shelf, seed: u8, steps: usize) {
    let mut random = TestRng::from_seed(RngAlgorithm::XorShift, &[seed; 16]);
    for _ in 0..steps {
        let scale = random.random_range(15..23);
        let size = random.random_range(1 << scale..2 << scale);
        let alignment = 1 << random.random_range(0..14);
        let value = random.random_range(1..=u8::MAX);
        let old = {
            let mut shelf = shelf.lock().unwrap();
            let index = random.random_range(0..40);
            (index < shelf.len()).then(|| shelf.swap_remove(index))
        };
        assert!(
            old.as_ref()
                .is_none_or(|(block, value)| block.is_all(*value))
        );
        let new = match (old, random.random_range(0..64)) {
            (_, 0) => {
                cpu().empty_cache().unwrap();
                continue;
            }
            (Some((block, value)), 1..32) => (block.resized(size, value), value),
            (Some(_), _) => continue,
            (None, 1..32) => (Block::aligned(size, alignment, value), value),
            (None, _) => {
                let mut block = Block::zeroed(size, alignment);
                assert!(block.is_all(0));
                block.fill(value);
                (block, value)
            }
        };
        shelf.lock().unwrap().push(new);
    }
}

fn churn_on_four_threads() {
    let (before, shelf) = (allocated(), Shelf::default());
    thread::scope(|scope| {
        for seed in 1..=4 {
            let shelf = &shelf;
            scope.spawn(move || churn(shelf, seed, 1000));
        }
    });
    drop(shelf);
    assert_eq!(allocated(), before);
    assert!(cpu().stats().reuse.pages_moved > 0);
}

#[test]
fn threads_that_swap_blocks_never_see_them_change() {
    alone_with(conf("slack:0"), churn_on_four_threads);
}

#[test]
fn nor_do_they_at_the_limit() {
    alone_with(conf("limit:32MiB"), || {
        churn_on_four_threads();
        let stats = cpu().stats();
        assert!(stats.failures > 0 && stats.reserved.peak <= 32 * MIB as u64);
    });
}
