//! The simulated driver catches a real candle program once a safety rule of tallow's is off.

use std::process::Command;
use std::thread;

use tallow_candle::Device;
use tallow_sim::{Rule, Settings, Work};

use crate::support::{MIB, zeros};

#[test]
fn two_threads_race_unless_each_has_a_per_thread_stream_of_its_own() {
    for (without, expected) in [
        ("", None),
        ("PerThreadIdentity", Some(Rule::UnorderedReuse)),
    ] {
        let prepare = |child: &mut Command| _ = child.env("TALLOW_TEST_WITHOUT", without);
        tallow_sim::isolated_with(Settings::new().work(Work::UntilWaited), prepare, |sim| {
            let device = Device::new_cuda(0).unwrap();
            let compute = || drop(zeros(8 * MIB, &device).and_then(|x| &x + &x).unwrap());
            compute();
            thread::scope(|scope| _ = scope.spawn(compute));
            let violations = sim.take_violations();
            assert_eq!(violations.first().map(|first| first.rule), expected);
        });
    }
}
