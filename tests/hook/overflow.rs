//! Host pages in place of a failure.

use tallow::{Config, Size};
use tallow_sim::Quirk;

use crate::support::*;

const BLOCK: u64 = 16 * MIB;

fn overflowing(settings: Settings, body: impl FnOnce(&Rig)) {
    run_with(settings, "overflow:50%".parse::<Config>().unwrap(), body);
}

#[test]
fn a_full_card_overflows_up_to_the_setting_and_the_figures_show_it() {
    overflowing(card(128 * MIB), |rig| {
        let blocks = rig.fill(BLOCK);
        assert_eq!(blocks.len(), 8 + 4);
        blocks.iter().for_each(|&block| rig.stamp(block, BLOCK));
        blocks.iter().for_each(|&b| rig.assert_stamped(b, BLOCK));

        let stats = rig.device.stats();
        assert_eq!(stats.allocated.current, 128 * MIB);
        assert_eq!((stats.overflow.current, stats.failures), (64 * MIB, 1));
        assert!(
            stats.to_string().contains("overflow     64.00 MiB"),
            "{stats}"
        );

        blocks.iter().for_each(|&block| rig.free(block));
        rig.device.empty_cache().unwrap();
        assert_eq!(rig.device.stats().overflow.current, 0);
        assert_eq!(rig.sim.handles(), 0);
    });
}

#[test]
fn blocks_return_to_the_card_as_soon_as_it_has_room() {
    overflowing(card(128 * MIB), |rig| {
        let blocks = rig.fill(BLOCK);
        rig.free(blocks[0]);
        rig.free(blocks[11]);
        rig.allocate(BLOCK);
        assert_eq!(rig.device.stats().overflow.current, 3 * BLOCK);
    });
}

#[test]
fn host_pages_pass_between_streams_in_order() {
    overflowing(card(128 * MIB), |rig| {
        rig.allocate(128 * MIB);
        let first = rig.allocate(64 * MIB);
        let held = rig.sim.hold(OWN, &[first]).unwrap();
        rig.free(first);
        rig.allocate_on(rig.cuda.create_stream().unwrap(), 64 * MIB);
        held.release();
    });
}

#[test]
fn neither_a_pools_limit_nor_a_probe_is_got_round() {
    overflowing(card(128 * MIB), |rig| {
        assert_eq!(rig.device.largest_block(), Ok(128 * MIB));
        let attempt = |batch| {
            let block = rig.cuda.alloc_async(batch as u64 * BLOCK, OWN);
            block.map(|block| rig.free(block))
        };
        rig.allocate(6 * BLOCK);
        assert_eq!(rig.device.largest_batch(100, attempt), Ok(Ok(2)));

        let pool = rig.device.create_pool("tenant");
        pool.set_limit(Some(Size::bytes(BLOCK))).unwrap();
        let blocks = rig.device.with_pool(&pool, || rig.fill(BLOCK));
        assert_eq!(blocks.unwrap().len(), 1);
    });
}

#[test]
fn a_driver_without_host_pages_just_runs_out() {
    for quirk in [Quirk::DriverVersion(12000), Quirk::NoVirtualMemory] {
        overflowing(card(128 * MIB).quirk(quirk), |rig| {
            assert_eq!(rig.fill(BLOCK).len(), 8);
        });
    }
}
