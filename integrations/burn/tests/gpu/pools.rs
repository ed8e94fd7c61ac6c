//! Named pools, whose scopes hold for the whole device on Burn.

use std::thread;

use burn::prelude::Tensor;
use tallow_burn::Device;
use tallow_burn::tallow::Error;
use tallow_burn::tallow::Pool;
use tallow_sim::Settings;

use crate::support::{GIB, MIB, on_card, simulated, zeros};

/// A tensor that Burn has only queued.
fn queued(bytes: u64, device: &Device) -> Tensor<1> {
    Tensor::ones([bytes as usize / 4], device)
}

fn live(pool: &Pool) -> u64 {
    pool.stats().requested.current
}

#[test]
fn a_queued_tensor_belongs_to_the_scope_that_asked_for_it() {
    on_card(GIB, |device| {
        let [outer, inner] = ["outer", "inner"].map(|name| device.create_pool(name));
        let _before = queued(MIB, &device);
        let _within = device.with_pool(&outer, || {
            let first = queued(2 * MIB, &device);
            let nested = device.with_pool(&inner, || queued(4 * MIB, &device));
            (first, nested, queued(8 * MIB, &device))
        })?;
        let _after = queued(16 * MIB, &device);

        let pools = [&device.default_pool(), &outer, &inner];
        assert_eq!(pools.map(live), [17 * MIB, 10 * MIB, 4 * MIB]);
        Ok(())
    });
}

#[test]
fn a_scope_covers_other_threads_and_refuses_theirs() {
    on_card(GIB, |device| {
        let [ours, theirs] = ["ours", "theirs"].map(|name| device.create_pool(name));
        let beside = || (zeros(MIB, &device), device.with_pool(&theirs, || ()));
        let (tensor, refusal) = device.with_pool(&ours, || {
            thread::scope(|scope| scope.spawn(beside).join().unwrap())
        })?;

        assert!(tensor.is_ok() && live(&ours) >= MIB);
        assert!(
            matches!(refusal, Err(Error::ScopeInUse { .. })),
            "{refusal:?}"
        );
        Ok(device.with_pool(&theirs, || ())?)
    });
}

#[test]
fn the_current_pool_can_be_set_read_and_cleared() {
    on_card(GIB, |device| {
        let pool = device.create_pool("current");
        device.set_current_pool(&pool)?;
        assert_eq!(device.current_pool().as_ref(), Some(&pool));
        let _inside = queued(MIB, &device);

        device.clear_current_pool();
        assert_eq!(device.current_pool(), None);
        let _outside = queued(2 * MIB, &device);
        assert_eq!(live(&pool), MIB);
        Ok(())
    });
}

#[test]
fn bound_work_keeps_its_pool_on_another_thread() {
    on_card(GIB, |device| {
        let pool = device.create_pool("scheduled");
        let job = device.with_pool(&pool, || device.bind(|| queued(MIB, &device)))?;
        let _tensor = thread::scope(|scope| scope.spawn(job).join().unwrap())?;
        assert_eq!(live(&pool), MIB);
        Ok(())
    });
}

#[test]
fn a_pool_has_its_own_limit_and_peak() {
    on_card(GIB, |device| {
        let pool = device.create_pool("bounded");
        pool.set_limit(Some((32 * MIB).into()))?;
        assert!(
            device
                .with_pool(&pool, || zeros(64 * MIB, &device))?
                .is_err()
        );
        zeros(64 * MIB, &device)?;

        device.with_pool(&pool, || zeros(16 * MIB, &device))??;
        assert_eq!(pool.stats().requested.peak / MIB, 16);
        pool.reset_peaks();
        assert_eq!(pool.stats().requested.peak, 0);
        Ok(())
    });
}

#[test]
fn a_pool_s_memory_goes_back_with_its_last_tensor() {
    simulated(Settings::new().cards([GIB]), |sim| {
        let device = Device::new_cuda(0)?;
        device.empty_cache()?;
        let pool = device.create_pool("model");
        let tensor = device.with_pool(&pool, || queued(100 * MIB, &device))?;
        drop(pool);
        assert!(sim.used_bytes(0) >= 100 * MIB);

        drop(tensor);
        device.stats();
        device.sync()?;
        device.stats();
        assert!(sim.used_bytes(0) <= 2 * MIB, "{}", device.stats());
        Ok(())
    });
}

#[test]
fn each_card_has_its_own_pools() {
    simulated(Settings::new().cards([GIB, GIB]), |sim| {
        let [first, second] = [Device::new_cuda(0)?, Device::new_cuda(1)?];
        let _tensor = zeros(100 * MIB, &second)?;
        assert!(sim.used_bytes(0) <= 2 * MIB && sim.used_bytes(1) >= 100 * MIB);

        let error = second.with_pool(&first.create_pool("first"), || ());
        let error = error.unwrap_err();
        assert!(matches!(error, Error::ForeignPool { .. }));
        Ok(())
    });
}
