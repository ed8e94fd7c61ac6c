//! Generated programs keep to the bounds that the manual states.

#[path = "../../../xtask/src/bench/generate.rs"]
mod generate;

use crate::support::{Run, tallow};

#[test]
fn loops_servers_and_pipelines_stay_within_their_bounds() {
    let file = tempfile::NamedTempFile::new().unwrap();
    for kind in generate::KINDS {
        for seed in 0..12 {
            std::fs::write(&file, kind.trace(seed)).unwrap();
            let mut replay = tallow(["replay", "--json", "--hold-work"]);
            let outcome = Run::of(replay.arg(file.path())).expect_status(0).json();
            let [reserved, live] =
                ["peak_reserved", "peak_live"].map(|key| outcome[key].as_u64().unwrap());
            let name = kind.name;
            assert!(reserved <= kind.bound(live), "{name}, {seed}: {outcome}");
        }
    }
}
