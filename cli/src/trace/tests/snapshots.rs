use serde_json::Value;

use super::*;
use crate::trace::owners::{Frame, Owners};
use crate::trace::{Format, limits, perfetto, pytorch};

#[test]
fn blocks_and_segments_older_than_the_history_count() {
    let trace = parse(SNAPSHOT);
    assert_eq!(outline(&trace), "+10@0 +300@0 +2000@0 -10@0");
    let peak = trace.peak().level;
    assert_eq!(
        (trace.format, peak.live, peak.reserved),
        (Format::PyTorch, 2310, 4096 + 8192)
    );
}

#[test]
fn pytorchs_unwinder_owns_nothing() {
    let owner = |functions: &[&str]| {
        let mut owners = Owners::default();
        let frame = |&function| Frame {
            function,
            file: "??",
            line: 0,
        };
        let frames = Vec::from_iter(functions.iter().map(|name| owners.add_frame(frame(name))));
        let stack = owners.add_stack(frames);
        let owner = owners.add("", "", stack);
        owners.name(owner)
    };
    let stack = [
        "torch::unwind::unwind()",
        "torch::CapturedTraceback::gather(bool, bool, bool)",
        "at::native::empty_cuda(c10::ArrayRef<long>)",
        "engine::Model::step()",
    ];
    assert_eq!(owner(&stack).unwrap(), "engine::Model::step()");
    assert_eq!(owner(&stack[..3]), None);
}

#[test]
fn the_owner_is_the_innermost_frame_outside_libraries() {
    let trace = parse(SNAPSHOT);
    assert_eq!(
        trace.owners.name(trace.blocks[0].owner).unwrap(),
        "forward (model.py:39)"
    );
}

#[test]
fn a_pickle_that_python_wrote() {
    // pickle.dumps({"device_traces": [[{"action": "alloc", "addr": 2**40, "size": 300}]]}, 4)
    let file = b"\x80\x04\x95J\0\0\0\0\0\0\0}\x94\x8c\x0ddevice_traces\x94]\x94]\x94}\x94(\x8c\x06action\x94\
        \x8c\x05alloc\x94\x8c\x04addr\x94\x8a\x06\0\0\0\0\0\x01\x8c\x04size\x94M,\x01uaas.";
    let block = parse(file).blocks[0];
    assert_eq!((block.address, block.bytes), (1 << 40, 300));
}

#[test]
fn a_pickle_cannot_name_code() {
    assert_refused(
        b"\x80\x02cbuiltins\nprint\n)R.",
        "byte 2 of the pickle: it asks to import or call Python code",
    );
    assert_refused(
        b"\x80\x04\x8c\x08builtins\x8c\x05print\x93)R.",
        "import or call Python code",
    );
}

#[test]
fn shared_values_are_not_expanded() {
    // Each tuple holds the one before it twice: 2^200 values, if they were copied.
    let doublings = b"q\0h\0\x86".repeat(200);
    assert_refused([b"\x80\x02N", &doublings[..], b"."].concat(), "segment 0");
    assert_refused(b"\x80\x02]q\0h\0a.", "segment 0");
}

#[test]
fn snapshots_past_a_limit_are_refused() {
    let deep = limits::NESTING + 1;
    assert_refused(
        [b"\x80\x02", &b"(".repeat(deep)[..]].concat(),
        "nest deeper than the limit",
    );
    assert_refused("[".repeat(deep + 1), "nest deeper than the limit");
    assert_refused(
        b"\x80\x04\x8d\xff\xff\xff\xff\xff\xff\xff\x7f",
        "past the limit",
    );
    assert_refused(b"\x80\x04X\xff\xff\xff\x01abc", "cut off");
}

#[test]
fn damage_is_reported_with_its_place() {
    assert_refused(
        SNAPSHOT.replace("\"size\": 2000", "\"size\": -1"),
        "entry 1 in the history of device 0: `size` is -1",
    );
    assert_refused(&SNAPSHOT[..200], "line 4");
    assert_refused(r#"{"weights": []}"#, "not a PyTorch memory snapshot");
}

#[test]
fn an_export_reads_back_as_the_same_history() {
    for file in [RECORDING, SNAPSHOT] {
        let trace = parse(file);
        let mut json = Vec::new();
        pytorch::write_json(&trace, &mut json).unwrap();
        for copy in [parse(pickle(&trace)), parse(json)] {
            assert_eq!(outline(&copy), outline(&trace));
            assert_eq!(
                (copy.device, copy.peak().level),
                (trace.device, trace.peak().level)
            );
            let names = |trace: &Trace| -> Vec<_> {
                trace
                    .live_blocks(trace.peak().events)
                    .iter()
                    .map(|block| (block.address, trace.owners.name(block.owner)))
                    .collect()
            };
            assert_eq!(names(&copy), names(&trace));
        }
    }
}

#[test]
fn the_cpu_is_exported_as_the_first_device() {
    let trace = parse("op,id,bytes,device,address\nmap,,4096,255,4096\na,1,100,255,4096\n");
    assert_eq!(
        (trace.device_name(), parse(pickle(&trace)).device),
        ("CPU".into(), 0)
    );
}

#[test]
fn exported_blocks_tile_their_segment() {
    let mut json = Vec::new();
    pytorch::write_json(&parse(RECORDING), &mut json).unwrap();
    let snapshot: Value = serde_json::from_slice(&json).unwrap();
    let blocks = snapshot["segments"][0]["blocks"].as_array().unwrap();
    let tiles: Vec<_> = blocks
        .iter()
        .map(|block| {
            (
                block["state"].as_str().unwrap(),
                block["size"].as_u64().unwrap(),
            )
        })
        .collect();
    assert_eq!(
        tiles,
        [
            ("inactive", 1024),
            ("active_allocated", 3072),
            ("inactive", (2 << 20) - 4096)
        ]
    );
}

#[test]
fn perfetto_gets_counters_and_closed_slices() {
    let mut json = Vec::new();
    perfetto::write(&parse(RECORDING), &mut json).unwrap();
    let file: Value = serde_json::from_slice(&json).unwrap();
    let events = || file["traceEvents"].as_array().unwrap().iter();
    let live: Vec<_> = events()
        .filter(|event| event["name"] == "live")
        .map(|event| &event["args"]["bytes"])
        .collect();
    assert_eq!(live, [1000, 4000, 3000]);
    for phase in ["b", "e"] {
        let names: Vec<_> = events()
            .filter(|event| event["ph"] == phase)
            .map(|event| &event["name"])
            .collect();
        assert_eq!(names, ["app::load (main.rs:12)", "cache, \"hot\""]);
    }
    assert_eq!(
        events()
            .filter(|event| event["name"] == "out of memory")
            .count(),
        1
    );
}

#[test]
fn stacks_and_sizes_from_before_pytorch_2_1_are_read() {
    let trace = parse(
        r#"[{"device": 0, "address": 512, "total_size": 1024, "blocks": [
          {"size": 512, "state": "active_allocated", "history": [{"addr": 512, "real_size": 300,
            "frames": [{"filename": "model.py", "line": 7, "name": "load"}]}]},
          {"size": 512, "state": "inactive", "history": [{"addr": 1024, "real_size": 9}]}]}]"#,
    );
    assert_eq!(outline(&trace), "+300@0");
    let owner = trace.owners.name(trace.blocks[0].owner);
    assert_eq!(owner.unwrap(), "load (model.py:7)");
}

#[test]
fn the_device_that_ran_out_of_memory_is_taken() {
    let alloc = |address| format!(r#"{{"action": "alloc", "addr": {address}, "size": 8}}"#);
    let (first, second, oom) = (alloc(512), alloc(1024), r#"{"action": "oom", "size": 99}"#);
    let file = |other: &str| format!(r#"{{"device_traces": [[{first}, {second}], [{other}]]}}"#);
    let trace = parse(file(&format!("{first}, {oom}")));
    assert_eq!((trace.device, &*outline(&trace)), (1, "+8@0"));
    assert_eq!(trace.warnings[1], "memory ran out on device 1");
    assert_eq!(parse(file(&first)).device, 0);
    // It has no block to show.
    assert_eq!(parse(file(oom)).warnings, ["memory ran out on device 1"]);
}

#[test]
fn a_device_without_history_gets_a_warning() {
    let file = SNAPSHOT.replace("\"device\": 0", "\"device\": 1");
    let warnings = |device| read(file.as_bytes(), Some(device)).unwrap().warnings;
    assert!(warnings(1)[0].contains("no history of device 1"));
    assert!(warnings(0).is_empty());
}

#[test]
fn the_profilers_exports_are_refused_with_what_to_do() {
    let event = r#"{"ph": "i", "name": "[memory]", "args": {"Bytes": 512, "Addr": 512}}"#;
    for file in [
        format!(r#"{{"schemaVersion": 1, "traceEvents": [{event}, {{"dur": NaN}}]}}"#),
        format!(r#"{{"traceEvents" : [{event}]}}"#),
        format!("[{event}]"),
        "[[1700000000, 1700000001], [[0, 512], [0, 1024]]]".into(),
    ] {
        assert_refused(&file, "a profiler's export");
        assert_refused(&file, "_dump_snapshot");
    }
}
