//! The fixed arena on bytes. The first cases run both in host memory and on a card.

#![allow(unsafe_code)]

use std::thread;

use tallow::{Error, FixedArena, Region, Size};
use tallow_sim::Work;

use crate::support::{GIB, MIB, OWN, card, run};

fn on_both(capacity: usize, alignment: usize, test: impl Fn(FixedArena)) {
    test(FixedArena::on_host(capacity, alignment).unwrap());
    run(card(GIB), |rig| {
        let stream = rig.context().default_stream();
        test(FixedArena::on_device(&stream, capacity, alignment).unwrap());
        assert_eq!(rig.sim.used_bytes(0), 0);
    });
}

#[test]
fn a_list_is_placed_largest_first_and_returned_in_order() {
    on_both(1024, 8, |arena| {
        let regions = arena.allocate(&[10, 50, 0, 20, 40]).unwrap();
        let places: Vec<_> = regions.iter().map(|r| (r.len(), r.offset())).collect();
        assert_eq!(places, [(10, 120), (50, 0), (0, 0), (20, 96), (40, 56)]);
        assert!(arena.allocate(&[]).unwrap().is_empty());
    });
}

#[test]
fn regions_hold_their_own_bytes_and_outlive_the_handle() {
    on_both(19, 8, |arena| {
        let mut regions = arena.copy_in(&[b"abc", b"", b"sixteen letters!"]).unwrap();
        drop(arena);
        regions[0].write(b"X").unwrap();
        assert!(matches!(
            regions[0].write(b"four"),
            Err(Error::TooLong { .. })
        ));
        let contents: Vec<_> = regions.iter().map(|r| r.read().unwrap()).collect();
        assert_eq!(contents, [&b"Xbc"[..], b"", b"sixteen letters!"]);
    });
}

#[test]
fn a_list_that_does_not_fit_changes_nothing() {
    on_both(64, 8, |arena| {
        let kept = arena.copy_in(&[b"kept"]).unwrap();
        let refusal = arena.allocate(&[24, 40]).unwrap_err().to_string();
        let figures = "64 bytes were asked for, and 56 are free, at most 56 in one piece";
        assert_eq!(refusal, format!("the arena is out of memory: {figures}"));
        assert!(arena.allocate(&[usize::MAX, usize::MAX]).is_err());
        assert_eq!((arena.free_bytes(), arena.largest_free()), (56, 56));
        assert_eq!(kept[0].read().unwrap(), b"kept");
    });
}

#[test]
fn every_region_has_the_arenas_alignment() {
    for alignment in [8, 256, 1 << 21] {
        on_both(3 * alignment, alignment, |arena| {
            let addresses = arena.addresses();
            for region in arena.copy_in(&[b"a", b"b", b"c"]).unwrap() {
                assert!(region.address().is_multiple_of(alignment as u64));
                assert!(addresses.contains(&region.address()));
            }
        });
    }
}

#[test]
fn impossible_arenas_are_refused() {
    for alignment in [0, 4, 24, 1 << 22] {
        let refusal = FixedArena::on_host(64, alignment).unwrap_err();
        assert_eq!(refusal, Error::Alignment(alignment));
    }
    for capacity in [1 << 60, usize::MAX] {
        let refusal = FixedArena::on_host(capacity, 8).unwrap_err();
        assert_eq!(refusal, Error::HostMemory(capacity as u64));
    }
}

#[test]
fn an_arena_on_a_card_can_be_shared_by_ipc_and_counts_against_the_limit() {
    run(card(GIB), |rig| {
        let stream = rig.context().default_stream();
        rig.device.set_limit(Some(Size::bytes(64 * MIB))).unwrap();
        let arena = FixedArena::on_device(&stream, 48 << 20, 256).unwrap();
        rig.cuda.ipc_handle(arena.addresses().start).unwrap();
        assert!(FixedArena::on_device(&stream, 48 << 20, 256).is_err());
        drop(arena);
        FixedArena::on_device(&stream, 48 << 20, 256).unwrap();
    });
}

#[test]
fn a_slices_room_returns_with_its_free_but_is_used_only_after_its_work() {
    run(card(GIB).work(Work::UntilWaited), |rig| {
        let stream = rig.context().per_thread_stream();
        let arena = FixedArena::on_device(&stream, 8, 8).unwrap();
        let take = || -> Region { arena.allocate(&[8]).unwrap().remove(0) };
        // SAFETY: cudarc goes through the shim, and any bytes are valid.
        let slice = unsafe { take().into_slice::<u8>() }.unwrap();
        rig.cuda.fill(arena.addresses().start, 1, 8, OWN).unwrap();
        assert_eq!(arena.free_bytes(), 0);
        drop(slice);

        let overwrite = || {
            let mut region = take();
            region.write(&[2; 8]).map(|()| region)
        };
        let region = thread::scope(|threads| threads.spawn(overwrite).join());
        assert_eq!(region.unwrap().unwrap().read().unwrap(), [2; 8]);
        assert_eq!(rig.sim.calls("cuMemFreeAsync"), 0);
    });
}
