//! Memory info and the figures of reuse.

use crate::support::{GIB, MIB, on_card, zeros};

#[test]
fn memory_info_follows_a_tensor_from_birth_to_trim() {
    on_card(4 * GIB, |device| {
        device.empty_cache()?;
        let empty = device.memory_info()?;
        assert!(empty.free <= empty.total);
        assert_eq!(empty.reserved.current, 0);

        let tensor = zeros(100 * MIB + 1, &device)?;
        let live = device.memory_info()?;
        assert_eq!(live.total, empty.total);
        assert_eq!(live.requested.current, 100 * MIB + 1);
        assert_eq!(live.allocated.current, 100 * MIB + 512);
        let reserved = live.reserved.current;
        assert_eq!(reserved, live.allocated.current + live.cached.current);
        // A real driver takes a little for its page tables.
        assert!(
            (empty.free - live.free).abs_diff(reserved) <= 4 * MIB,
            "{live}"
        );

        drop(tensor);
        let idle = device.memory_info()?;
        assert_eq!((idle.allocated.current, idle.cached.current), (0, reserved));
        assert!(idle.available > idle.free);

        device.empty_cache()?;
        let trimmed = device.memory_info()?;
        assert_eq!(trimmed.reserved.current, 0);
        assert!(trimmed.free.abs_diff(empty.free) <= 4 * MIB, "{trimmed}");
        Ok(())
    });
}

#[test]
fn peaks_stay_until_they_are_reset() {
    on_card(GIB, |device| {
        let _kept = zeros(4 * MIB, &device)?;
        drop(zeros(60 * MIB, &device)?);
        device.empty_cache()?;
        let stats = device.stats();
        assert_eq!(stats.requested.peak, 64 * MIB);
        assert_eq!(stats.allocated.peak, 64 * MIB);
        assert!(stats.reserved.peak >= 64 * MIB);

        device.reset_peaks();
        let stats = device.stats();
        for gauge in [
            stats.requested,
            stats.allocated,
            stats.reserved,
            stats.cached,
        ] {
            assert_eq!(gauge.peak, gauge.current);
        }
        Ok(())
    });
}

#[test]
fn a_dropped_tensors_memory_is_reused() {
    on_card(GIB, |device| {
        drop(zeros(6 * MIB, &device)?);
        let first = device.stats().reuse;
        assert!(first.misses > 0 && first.driver_calls > 0);
        for _ in 0..20 {
            drop(zeros(6 * MIB, &device)?);
        }
        let last = device.stats().reuse;
        assert_eq!(last.hits - first.hits, 20);
        assert_eq!(last.bytes_reused - first.bytes_reused, 120 * MIB);
        assert_eq!(last.misses, first.misses);
        assert_eq!(last.driver_calls, first.driver_calls);
        Ok(())
    });
}
