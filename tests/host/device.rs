//! The device's methods on the CPU.

use std::sync::atomic::Ordering::Relaxed;

use tallow::{Error, Size};

use crate::support::*;

#[test]
fn the_figures_are_exact() {
    alone(|| {
        let cpu = cpu();
        assert!(cpu.is_managed());
        cpu.empty_cache().unwrap();
        cpu.reset_peaks();
        let before = cpu.stats();
        for _ in 0..3 {
            drop(Block::filled(10 * MIB - 100, 1));
        }
        let (after, size) = (cpu.stats(), 10 * MIB as u64);
        assert_eq!(after.requested.peak, before.requested.current + size - 100);
        assert_eq!(after.allocated.peak, before.allocated.current + size);
        assert_eq!(after.cached.current, before.cached.current + size);
        assert_eq!(after.reuse.misses, before.reuse.misses + 1);
        assert_eq!(after.reuse.hits, before.reuse.hits + 2);
        assert_eq!(cpu.empty_cache(), Ok(size));
    });
}

#[test]
fn memory_info_has_the_machine_and_the_pool() {
    alone(|| {
        drop(Block::filled(10 * MIB, 1));
        let info = cpu().memory_info().unwrap();
        assert!(0 < info.free && info.free < info.total);
        assert!(info.available >= info.free + 10 * MIB as u64);
        assert_eq!(info.reserved, cpu().stats().reserved);
    });
}

#[test]
fn beyond_the_limit_the_inner_allocator_serves() {
    alone(|| {
        let cpu = cpu();
        drop(Block::filled(40 * MIB, 1));
        cpu.set_limit(Some(Size::bytes(16 * MIB as u64))).unwrap();
        cpu.on_out_of_memory(|_| std::process::abort()).unwrap();
        assert!(cpu.stats().reserved.current <= 16 * MIB as u64);

        let inner = INNER_BYTES.load(Relaxed);
        let blocks = [10, 10].map(|size| Block::filled(size * MIB, 2));
        assert!(INNER_BYTES.load(Relaxed) > inner + 9 * MIB);
        let stats = cpu.stats();
        assert!(stats.failures == 1 && stats.reserved.current <= 16 * MIB as u64);
        drop(blocks);
        assert!(INNER_BYTES.load(Relaxed) < inner + MIB);
    });
}

#[test]
fn when_disabled_it_pools_nothing_but_knows_the_machine() {
    alone_with(conf("enabled:false"), || {
        let _block = Block::filled(8 * MIB, 1);
        assert!(!cpu().is_managed() && INNER_BYTES.load(Relaxed) >= 8 * MIB);
        let info = cpu().memory_info().unwrap();
        assert!(info.total > 0 && info.reserved.peak == 0);
    });
}

#[test]
fn a_wrong_setting_is_reported_by_the_device() {
    alone_with(conf("limit:lots"), || {
        assert!(Block::filled(8 * MIB, 1).is_all(1));
        let error = <tallow::Device>::cpu().unwrap_err();
        assert!(matches!(error, Error::Config(_)) && error.to_string().contains("lots"));
    });
}
