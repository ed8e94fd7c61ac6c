//! The timed release of idle memory. No case depends on how fast the machine is.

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

#[test]
fn a_period_needs_a_unit() {
    let refusal = "release_idle_after:30".parse::<Config>().unwrap_err();
    let refusal = refusal.to_string();
    assert!(
        refusal.contains("\"30\"") && refusal.contains("unit"),
        "{refusal}"
    );
}
