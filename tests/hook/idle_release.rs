//! The timed release of idle memory. No case depends on how fast the machine is.

use std::collections::VecDeque;
use std::thread;
use std::time::Duration;

use tallow::{Config, PinnedBuffer};

use crate::support::{GIB, MIB, OWN, Rig, card, run, run_with};

const PERIOD: Duration = Duration::from_millis(10);

fn config() -> Config {
    "release_idle_after:10ms".parse().unwrap()
}

/// The test's own time limit ends a wait that would never end.
fn wait_until(mut is_over: impl FnMut() -> bool) {
    while !is_over() {
        thread::sleep(PERIOD / 10);
    }
}

#[test]
fn idle_pages_go_back_with_no_call_from_the_program() {
    run_with(card(GIB), config(), |rig| {
        let kept = rig.allocate(8 * MIB);
        rig.stamp(kept, 8 * MIB);
        let pool = rig.device.create_pool("scratch");
        let burst = || rig.free(rig.allocate(64 * MIB));
        rig.device.with_pool(&pool, burst).unwrap();
        drop(PinnedBuffer::<u8>::zeros(
            &rig.context().default_stream(),
            1,
        ));

        wait_until(|| rig.sim.used_bytes(0) == 8 * MIB && rig.sim.calls("cuMemFreeHost") == 1);
        rig.assert_stamped(kept, 8 * MIB);
    });
}

#[test]
fn a_burst_goes_back_although_light_work_goes_on() {
    run_with(card(GIB), config(), |rig| {
        rig.free(rig.allocate(64 * MIB));
        wait_until(|| {
            rig.free(rig.allocate(4 * MIB));
            rig.sim.finish();
            rig.sim.used_bytes(0) <= 4 * MIB
        });
    });
}

#[test]
fn pages_stay_while_work_uses_them() {
    run_with(card(GIB), config(), |rig| {
        let block = rig.allocate(8 * MIB);
        let held = rig.sim.hold(OWN, &[block]).unwrap();
        rig.free(block);
        wait_until(|| rig.sim.calls("cuEventQuery") > 3);
        assert_eq!(rig.sim.used_bytes(0), 8 * MIB);
        held.release();
        wait_until(|| rig.sim.used_bytes(0) == 0);
    });
}

#[test]
fn nothing_goes_back_unasked_or_early() {
    let stays = |rig: &Rig| {
        rig.free(rig.allocate(8 * MIB));
        rig.sim.finish();
        thread::sleep(5 * PERIOD);
        assert_eq!(rig.sim.used_bytes(0), 8 * MIB);
    };
    run(card(GIB), stays);
    let hour = Duration::from_secs(3600);
    run_with(card(GIB), Config::default().release_idle_after(hour), stays);
}

/// What tallow's thread does by default, once in each period.
fn look_twice(rig: &Rig) {
    for _ in 0..2 {
        rig.sim.finish();
        thread::scope(|scope| scope.spawn(tallow::__private::sweep).join().unwrap());
    }
}

#[test]
fn by_default_a_cache_goes_back_once_nothing_has_used_it_for_a_whole_period() {
    run(card(GIB), |rig| {
        rig.allocate(100 * MIB);
        rig.step(OWN, 600 * MIB);
        tallow::__private::sweep();
        assert_eq!(rig.sim.used_bytes(0), 700 * MIB);
        look_twice(rig);
        assert_eq!(rig.sim.used_bytes(0), 100 * MIB);
    });
}

#[test]
#[ignore = "takes a minute"]
fn by_default_that_happens_with_no_call_from_the_program() {
    run(card(GIB), |rig| {
        let start = std::time::Instant::now();
        rig.step(OWN, 600 * MIB);
        wait_until(|| rig.sim.used_bytes(0) == 0);
        assert!(start.elapsed() >= Duration::from_secs(30));
    });
}

#[test]
fn by_default_light_work_keeps_only_some_room() {
    run(card(GIB), |rig| {
        rig.step(OWN, 600 * MIB);
        for _ in 0..2 {
            rig.step(OWN, 16 * MIB);
            tallow::__private::sweep();
        }
        let kept = rig.sim.used_bytes(0);
        assert!((48 * MIB..=64 * MIB).contains(&kept), "{kept}");
    });
}

#[test]
fn by_default_what_the_program_has_asked_to_keep_stays() {
    const RELEASE_THRESHOLD: u32 = 4;
    let kept_after = |ask: fn(&Rig)| {
        run(card(GIB), move |rig| {
            ask(rig);
            rig.step(OWN, 600 * MIB);
            drop(PinnedBuffer::<u8>::zeros(
                &rig.context().default_stream(),
                1,
            ));
            look_twice(rig);
            let kept = rig.sim.used_bytes(0);
            assert!((380 * MIB..=420 * MIB).contains(&kept), "{kept}");
            assert_eq!(rig.sim.calls("cuMemFreeHost"), 0);
        });
    };
    kept_after(|rig| {
        let pool = rig.cuda.default_pool(0).unwrap();
        (rig.cuda
            .set_pool_attribute(pool, RELEASE_THRESHOLD, 400 * MIB))
        .unwrap();
    });
    kept_after(|rig| (rig.device.default_pool()).set_release_threshold(Some((400 * MIB).into())));
    let never = Config::default().release_idle_after(Duration::MAX);
    assert_eq!("release_idle_after:never".parse(), Ok(never));
}

#[test]
fn by_default_a_busy_server_loses_no_page() {
    /// Each request has a cache that grows, and leaves a small result that outlives many others.
    fn serve(rig: &Rig) -> u64 {
        let (mut random, mut results) = (fastrand::Rng::with_seed(1), VecDeque::new());
        rig.allocate(2 * GIB);
        for request in 1..=1000 {
            let (tokens, mut cache) = (random.u64(16..=512), Vec::new());
            for step in 0..4 {
                let scratch = rig.own(tokens * (512 << 10));
                cache = Vec::from_iter((0..4).map(|_| rig.own((tokens + step) * (96 << 10))));
                drop(scratch);
            }
            results.push_back(rig.own(tokens << 10));
            results.drain(..results.len().saturating_sub(40));
            rig.cuda.synchronize(OWN).unwrap();
            drop(cache);
            if request % 50 == 0 {
                let calls = rig.device.stats().reuse.driver_calls;
                tallow::__private::sweep();
                if rig.device.stats().reuse.driver_calls > calls {
                    return request;
                }
            }
        }
        0
    }
    let settings = card(8 * GIB).contents(false).watch_blocks(false);
    run(settings.clone(), |rig| assert_eq!(serve(rig), 0));
    // The release that a program asks for takes such a server's slack too.
    let asked = Config::default().release_idle_after(Duration::from_secs(3600));
    run_with(settings, asked, |rig| assert_ne!(serve(rig), 0));
}

#[test]
fn a_period_needs_a_unit() {
    let refusal = "release_idle_after:30".parse::<Config>().unwrap_err();
    let refusal = refusal.to_string();
    assert!(
        refusal.contains("\"30\"") && refusal.contains("unit"),
        "{refusal}"
    );
}
