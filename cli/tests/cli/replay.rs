use std::io::Write;
use std::path::Path;

use serde_json::Value;
use tallow_sim::MIB;

use crate::support::{Run, tallow};

/// Recorded by the first release, with every kind of row. It is never to be recorded again.
const VERSION_1: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/data/version-1.csv");
/// Likewise for version 2.
const VERSION_2: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/data/version-2.csv");

/// Sixteen blocks of 4 MiB, every other one freed, and then one of 32 MiB.
fn fragmenting() -> String {
    let allocations = (0..16).map(|id| format!("a,{id},{},0\n", 4 * MIB));
    let frees = (0..16).step_by(2).map(|id| format!("f,{id},,0\n"));
    let rows: String = allocations.chain(frees).collect();
    format!("op,id,bytes,stream\n{rows}a,99,{},0\n", 32 * MIB)
}

/// Blocks that pass from stream to stream, with few waits.
fn crossing() -> String {
    let round = |id: u64| {
        let (stream, bytes) = (id % 3, (id % 7 + 1) * MIB / 2);
        let wait = if id.is_multiple_of(50) {
            format!("s,,,{stream}\n")
        } else {
            String::new()
        };
        format!("a,{id},{bytes},{stream}\nf,{},,{}\n{wait}", id - 1, id % 2)
    };
    format!(
        "op,id,bytes,stream\na,0,0,0\n{}",
        (1..200).map(round).collect::<String>()
    )
}

fn replay(trace: &str, options: &[&str], status: i32) -> Value {
    let (reader, mut writer) = std::io::pipe().unwrap();
    writer.write_all(trace.as_bytes()).unwrap();
    drop(writer);
    let run = Run::of(
        tallow(["replay", "-", "--json"])
            .args(options)
            .stdin(reader),
    );
    // A search runs out of memory many times, and says nothing of that.
    assert!(!run.stderr.contains("Next step"), "{run:#?}");
    run.expect_status(status).json()
}

#[test]
fn a_replay_has_every_figure() {
    let figures = replay(&fragmenting(), &[], 0);
    assert_eq!(
        (&figures["ops"], &figures["peak_live"]),
        (&25.into(), &(64 * MIB).into())
    );
    assert!(figures["peak_reserved"].as_u64().unwrap() >= 64 * MIB);
    assert!(figures["driver_calls"].as_u64() > figures["driver_calls_second_half"].as_u64());
    assert!(figures["driver_ms_second_half"].as_f64().unwrap() > 0.0);
    assert!(figures["ns_per_op"].as_f64().unwrap() > 0.0);
    assert_eq!(figures["calls"].get("cuMemAllocAsync"), None);
    assert_eq!(figures["min_capacity"], Value::Null);
}

#[test]
fn a_card_that_is_too_small_fails_and_the_smallest_is_found() {
    let figures = replay(
        &fragmenting(),
        &["--capacity", "62MiB", "--min-capacity"],
        1,
    );
    assert_eq!(
        (&figures["finished"], &figures["refusal"]["op"]),
        (&false.into(), &16.into())
    );
    assert_eq!(figures["min_capacity"], 64 * MIB);
}

#[test]
fn held_work_shows_no_race_on_a_tight_card() {
    for options in [&["--hold-work"][..], &["--hold-work", "--threads"]] {
        let figures = replay(
            &crossing(),
            &[options, &["--capacity", "16MiB"]].concat(),
            0,
        );
        assert_eq!(figures["violations"], Value::Array(Vec::new()));
        assert!(figures["calls"]["cuStreamWaitEvent"].as_u64().unwrap() > 0);
    }
}

#[test]
fn a_recording_of_version_1_replays() {
    let figures = Run::of(&mut tallow(["replay", VERSION_1, "--json"]))
        .expect_status(0)
        .json();
    assert_eq!(
        (&figures["ops"], &figures["peak_live"]),
        (&15.into(), &(60 * MIB + 1000).into())
    );
}

#[test]
fn a_recording_of_version_2_replays() {
    for options in [&[][..], &["--hold-work", "--threads"]] {
        let figures = Run::of(tallow(["replay", VERSION_2, "--json"]).args(options))
            .expect_status(0)
            .json();
        assert_eq!([&figures["ops"], &figures["peak_live"]], [17, 62 * MIB]);
    }
}

#[test]
fn the_setting_that_recorded_a_trace_does_not_overwrite_it() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("run.csv");
    std::fs::write(&path, fragmenting()).unwrap();
    let mut command = tallow([Path::new("replay"), &path]);
    command
        .args(["--capacity", "8MiB"])
        .env("TALLOW_CONF", format!("trace:{}", path.display()));
    Run::of(&mut command).expect_status(1);
    assert_eq!(std::fs::read_to_string(path).unwrap(), fragmenting());
}

#[test]
fn bad_input_is_named() {
    let error = |trace, options| {
        replay(trace, options, 2)["error"]
            .as_str()
            .unwrap()
            .to_owned()
    };
    assert!(error("op,id,bytes,stream\nf,1,,0\n", &[]).contains("standard input: line 2"));
    assert!(error("", &["--capacity", "big"]).contains("big"));
    let missing = Run::of(&mut tallow(["replay", "no-such-file.csv"])).expect_status(2);
    assert!(missing.stderr.contains("no-such-file.csv"));
}
