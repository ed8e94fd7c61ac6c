//! Living beside memory that tallow does not serve, and answering for the driver's pool.

#![allow(unsafe_code)]

use tallow::Config;
use tallow_sim::Work;
use tallow_sim::cuda::CaptureMode;

use crate::support::*;

const THRESHOLD: u32 = 4;
const RESERVED: u32 = 5;
const RESERVED_PEAK: u32 = 6;
const USED: u32 = 7;
const USED_PEAK: u32 = 8;

fn fill_with_idle_cache(rig: &Rig) {
    for block in rig.fill(64 * MIB) {
        rig.sim.kernel(OWN, &[block]).unwrap();
        rig.free(block);
    }
}

/// Creates a cuBLAS handle and multiplies. Both take memory straight from the driver.
fn first_product(rig: &Rig) -> [u32; 2] {
    type Create = extern "C" fn(&mut usize) -> u32;
    #[rustfmt::skip]
    type Product = extern "C" fn(
        usize, u32, u32, i32, i32, i32, &f32, u64, i32, u64, i32, &f32, u64, i32,
    ) -> u32;
    let find = |name| rig.cuda.symbol(name).unwrap();
    // SAFETY: these are the signatures of cublas_api.h.
    let (create, product) = unsafe {
        (
            std::mem::transmute::<usize, Create>(find(c"cublasCreate_v2")),
            std::mem::transmute::<usize, Product>(find(c"cublasSgemm_v2")),
        )
    };
    let [a, b, c] = [(); 3].map(|()| rig.allocate(16 * 16 * 4));
    let mut handle = 0;
    [
        create(&mut handle),
        product(handle, 0, 0, 16, 16, 16, &1.0, a, 16, b, 16, &0.0, c, 16),
    ]
}

#[test]
fn a_first_matrix_product_succeeds_on_a_card_that_was_full_of_idle_cache() {
    let settings = card(8 * GIB + 524 * MIB).charges(true).contents(false);
    run(settings.clone(), |rig| {
        fill_with_idle_cache(rig);
        assert!(rig.device.stats().cached.current >= 7 * GIB);
        assert_eq!(first_product(rig), [0, 0]);
    });
    run_with(settings, Config::default().headroom(0), |rig| {
        fill_with_idle_cache(rig);
        assert_ne!(first_product(rig)[0], 0, "it is the headroom that does it");
    });
}

#[test]
fn the_cache_yields_to_a_plain_allocation_of_all_that_is_reported_free() {
    run(card(GIB).work(Work::UntilWaited), |rig| {
        rig.allocate(100 * MIB);
        fill_with_idle_cache(rig);
        rig.cuda.synchronize(OWN).unwrap();
        assert!(rig.sim.used_bytes(0) > 900 * MIB);
        assert_eq!(rig.cuda.memory_info(), Ok((924 * MIB, GIB)));
        rig.cuda.alloc(924 * MIB).unwrap();
    });
}

#[test]
fn and_to_a_pool_that_the_program_has_made_current() {
    run(card(GIB), |rig| {
        fill_with_idle_cache(rig);
        let pool = rig.cuda.create_pool(0).unwrap();
        rig.cuda.set_current_pool(0, pool).unwrap();
        rig.free(rig.allocate(512 * MIB));
        assert_eq!(rig.cuda.pool_attribute(pool, USED_PEAK), Ok(512 * MIB));

        rig.cuda.synchronize(OWN).unwrap();
        rig.cuda.destroy_pool(pool).unwrap();
        rig.allocate(512 * MIB);
        assert_eq!(rig.device.stats().allocated.current, 512 * MIB);
    });
}

#[test]
fn and_to_a_graph_before_it_is_instantiated() {
    run(card(GIB), |rig| {
        fill_with_idle_cache(rig);
        let temporary = || rig.free(rig.allocate(600 * MIB));
        let (graph, ()) = rig.capture(OWN, CaptureMode::Global, temporary);
        rig.cuda.launch_graph(graph, OWN).unwrap();
    });
}

#[test]
fn what_is_idle_in_the_drivers_own_pool_yields_to_tallow() {
    run(card(GIB), |rig| {
        let pool = rig.cuda.default_pool(0).unwrap();
        rig.cuda
            .set_pool_attribute(pool, THRESHOLD, u64::MAX)
            .unwrap();
        let runtime = rig.sim.cuda();
        let scratch = runtime.alloc_async(600 * MIB, OWN).unwrap();
        runtime.free_async(scratch, OWN).unwrap();
        runtime.synchronize(OWN).unwrap();
        rig.allocate(600 * MIB);
    });
}

#[test]
fn the_default_pool_reports_tallows_figures_and_trims_its_cache() {
    run(card(GIB), |rig| {
        let pool = rig.cuda.default_pool(0).unwrap();
        let figures = || {
            [USED, USED_PEAK, RESERVED, RESERVED_PEAK]
                .map(|attribute| rig.cuda.pool_attribute(pool, attribute).unwrap() / MIB)
        };
        let large = rig.allocate(100 * MIB);
        rig.allocate(50 * MIB);
        rig.free(large);
        assert_eq!(figures(), [50, 150, 150, 150]);

        rig.cuda.synchronize(OWN).unwrap();
        rig.cuda.trim_pool(pool, 200 * MIB).unwrap();
        assert_eq!(figures(), [50, 150, 150, 150]);
        rig.cuda.trim_pool(pool, 79 * MIB).unwrap();
        assert_eq!(figures(), [50, 150, 80, 150]);
        for peak in [USED_PEAK, RESERVED_PEAK] {
            rig.cuda.set_pool_attribute(pool, peak, 1).unwrap_err();
            rig.cuda.set_pool_attribute(pool, peak, 0).unwrap();
        }
        assert_eq!(figures(), [50, 50, 80, 80]);
    });
}

#[test]
fn a_release_threshold_reads_back_but_even_an_explicit_zero_keeps_the_cache() {
    run(card(GIB), |rig| {
        let pool = rig.cuda.default_pool(0).unwrap();
        assert_eq!(rig.cuda.pool_attribute(pool, THRESHOLD), Ok(0));
        for threshold in [u64::MAX, 0] {
            rig.cuda
                .set_pool_attribute(pool, THRESHOLD, threshold)
                .unwrap();
            assert_eq!(rig.cuda.pool_attribute(pool, THRESHOLD), Ok(threshold));
            rig.free(rig.allocate(100 * MIB));
            rig.cuda.synchronize(OWN).unwrap();
            assert_eq!(rig.sim.used_bytes(0), 100 * MIB);
        }
    });
}
