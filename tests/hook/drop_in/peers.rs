//! Several cards, with no setting.

#![allow(unsafe_code)]

use std::mem::MaybeUninit;

use cudarc::driver::sys::{self, CUmemorytype::CU_MEMORYTYPE_DEVICE as DEVICE};
use tallow::Config;
use tallow_sim::Quirk;

use crate::support::*;

fn copy_to_the_second_card(rig: &Rig, prepare: impl FnOnce(tallow_sim::cuda::Context)) {
    let (first, source) = (rig.cuda.current().unwrap(), rig.allocate(8 * MIB));
    rig.cuda.fill(source, 7, 8 * MIB, OWN).unwrap();
    rig.cuda.synchronize(OWN).unwrap();
    rig.cuda.bind(1).unwrap();
    prepare(first);
    for target in [rig.allocate(8 * MIB), rig.cuda.alloc(8 * MIB).unwrap()] {
        rig.cuda.copy(target, source, 8 * MIB, OWN).unwrap();
        assert_eq!(rig.cuda.read(target, 1, OWN).unwrap(), [7]);
    }
}

#[test]
fn a_plain_copy_between_cards_works_whether_or_not_they_can_reach_each_other() {
    let two_cards = Settings::new().cards([GIB, GIB]);
    for settings in [two_cards.clone(), two_cards.quirk(Quirk::NoPeerAccess)] {
        run(settings, |rig| copy_to_the_second_card(rig, |_| {}));
    }
}

#[test]
fn rows_and_planes_are_copied_between_cards_whether_or_not_they_can_reach_each_other() {
    let two_cards = Settings::new().cards([GIB, GIB]);
    for settings in [two_cards.clone(), two_cards.quirk(Quirk::NoPeerAccess)] {
        run(settings, |rig| {
            let source = rig.allocate(MIB);
            rig.cuda.write(source, &Vec::from_iter(0..64), OWN).unwrap();
            rig.cuda.synchronize(OWN).unwrap();
            rig.cuda.bind(1).unwrap();
            let (target, stream) = (rig.allocate(MIB), OWN.0 as sys::CUstream);

            let mut flat = MaybeUninit::<sys::CUDA_MEMCPY2D>::zeroed();
            let mut deep = MaybeUninit::<sys::CUDA_MEMCPY3D>::zeroed();
            let (flat, deep) = (flat.as_mut_ptr(), deep.as_mut_ptr());
            // SAFETY: zero suits every field that is not set, and both copies stay in their blocks.
            unsafe {
                ((*flat).srcMemoryType, (*flat).dstMemoryType) = (DEVICE, DEVICE);
                ((*flat).srcDevice, (*flat).dstDevice) = (source, target);
                ((*flat).srcXInBytes, (*flat).srcY, (*flat).srcPitch) = (1, 2, 4);
                ((*flat).WidthInBytes, (*flat).Height, (*flat).dstPitch) = (2, 2, 2);
                sys::cuMemcpy2DAsync_v2(flat, stream).result().unwrap();

                ((*deep).srcMemoryType, (*deep).dstMemoryType) = (DEVICE, DEVICE);
                ((*deep).srcDevice, (*deep).dstDevice) = (source, target + 4);
                ((*deep).srcZ, (*deep).srcPitch, (*deep).srcHeight) = (1, 4, 4);
                ((*deep).dstPitch, (*deep).dstHeight) = (1, 2);
                ((*deep).WidthInBytes, (*deep).Height, (*deep).Depth) = (1, 2, 2);
                sys::cuMemcpy3DAsync_v2(deep, stream).result().unwrap();
            }
            let copied = rig.cuda.read(target, 8, OWN).unwrap();
            assert_eq!(copied, [9, 10, 13, 14, 16, 20, 32, 36]);
        });
    }
}

#[test]
fn asking_for_access_that_a_library_has_enabled_opens_the_pages_too() {
    let config = Config::default().peer_access(false);
    run_with(Settings::new().cards([GIB, GIB]), config, |rig| {
        let block = rig.allocate(MIB);
        copy_to_the_second_card(rig, |first| {
            rig.sim.cuda().enable_peer(first).unwrap();
            assert_eq!(
                rig.cuda.enable_peer(first),
                Err(Code::PEER_ACCESS_ALREADY_ENABLED)
            );
            assert_eq!(rig.cuda.access(block, 1), Ok(3));
        });
    });
}

#[test]
fn a_peer_that_cannot_really_map_pages_does_not_keep_a_card_from_being_served() {
    run(Settings::new().cards([GIB; 2]), |rig| {
        rig.cuda.bind(1).unwrap();
        for nth in [1, 2] {
            rig.sim
                .fail_nth_call("cuMemSetAccess", nth, Code::INVALID_DEVICE);
        }
        let block = rig.allocate(MIB);
        assert_eq!(rig.cuda.access(block, 0), Ok(0));
        assert_eq!(rig.sim.calls("cuMemAllocAsync"), 0);
    });
}
