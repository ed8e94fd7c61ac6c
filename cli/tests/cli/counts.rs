//! Footprint and driver calls on the benchmark's traces. They are counts, so every machine gets
//! the same ones. Lower a ceiling when a change improves on it.

use tallow_sim::MIB;

use crate::support::{Run, tallow};

const TRACES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../benches/traces");

/// The peak of reserved MiB, the calls that take, map or give back memory, those of them in the
/// trace's second half, and the events recorded. A ceiling is at most 0.5% above the measured
/// peak, and 5% above a measured count.
const CEILINGS: [(&str, [u64; 4]); 4] = [
    ("burn-transformer-training", [8260, 1178, 0, 568]),
    ("candle-bert-serving", [1107, 985, 207, 1043]),
    ("candle-llama-decoding", [13450, 2483, 0, 312]),
    ("candle-transformer-training", [4210, 2084, 0, 773]),
];

#[test]
fn no_trace_takes_more_memory_or_driver_calls_than_it_did() {
    assert_eq!(std::fs::read_dir(TRACES).unwrap().count(), CEILINGS.len());
    for (trace, ceilings) in CEILINGS {
        let file = format!("{TRACES}/{trace}.csv.gz");
        let mut replay = tallow(["replay", "--json", &file]);
        let outcome = Run::of(&mut replay).expect_status(0).json();
        let count = |pointer| outcome.pointer(pointer).unwrap().as_u64().unwrap();
        let counts = [
            count("/peak_reserved") / MIB,
            count("/driver_calls"),
            count("/driver_calls_second_half"),
            count("/calls/cuEventRecord"),
        ];
        let is_within = counts
            .iter()
            .zip(ceilings)
            .all(|(&count, most)| count <= most);
        assert!(is_within, "{trace}: {counts:?} is past {ceilings:?}");
    }
}
