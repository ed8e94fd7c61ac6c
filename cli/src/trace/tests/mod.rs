//! The readers and writers, on small files and on seeded damage to them.

mod damage;
mod snapshots;
mod tables;

use std::io::Write;

use super::{Action, Trace, read};

const PLAIN: &str = "op,id,bytes,stream\na,1,4096,0\na,2,1048576,7\nf,1,,7\ns,,,7\na,3,512,0\n";

const RECORDING: &str = r#"# tallow trace 1
op,id,bytes,stream,device,address,time_us,available,pool,stack,label
map,,2097152,,1,0x7f0000000000,10,,,,
frame,,,,,,,,,1,alloc at /home/me/.cargo/registry/cudarc/core.rs:9
frame,,,,,,,,,1,app::load at src/main.rs:12
a,1,1000,1,1,0x7f0000000000,20,,,1,
a,2,3000,1,1,0x7f0000000400,30,,kv,,"cache, ""hot"""
f,1,,1,1,,40,,,,
oom,,9000000,,1,,50,123,,,logits
"#;

const WITH_DRIVER: &str = "# tallow trace 2 run 7
op,id,bytes,stream,device,address,time_us,available,pool,stack,label
map,,4096,,0,0x1000,10,,,,
d,1,4096,,0,0x1000,10,,,,'=für
map,,2097152,,0,0x200000,20,,,,
a,2,512,5,0,0x200000,20,,'-kv,,''s
f,1,,,0,,30,,,,
unmap,,4096,,0,0x1000,30,,,,
";

const RMM: &str = "Thread,Time,Action,Pointer,Size,Stream
7,23:59:59.999990,allocate,0x1000,256,0
7,00:00:00.000010,free,0x9000,1000,0x55aa
7,00:00:00.000020,allocate failure,(nil),99999,0
7,00:00:00.000030,free,0x1000,256,0x0
";

const MINIMALLOC: &str = "id,lower,upper,size\nb1,0,3,4\nb2,3,9,8\nb3,0,9,16\n";

/// Block 0x100 is older than the history and freed in it; block 0x300 is older and never freed.
const SNAPSHOT: &str = r#"{
  "segments": [{"device": 0, "address": 256, "total_size": 4096, "stream": 0, "blocks": [
    {"size": 512, "requested_size": 0, "state": "inactive"},
    {"size": 512, "requested_size": 300, "state": "active_allocated"},
    {"size": 3072, "requested_size": 2000, "state": "active_pending_free"}]}],
  "device_traces": [[
    {"action": "segment_alloc", "addr": 8192, "size": 8192, "stream": 0, "time_us": 100},
    {"action": "alloc", "addr": 1280, "size": 2000, "stream": 0, "time_us": 105, "frames": [
      {"filename": "??", "line": 0, "name": "at::empty"},
      {"filename": "/env/site-packages/torch/nn.py", "line": 5, "name": "linear"},
      {"filename": "C:\\work\\model.py", "line": 39, "name": "forward"}]},
    {"action": "free_requested", "addr": 256, "size": 10, "stream": 0},
    {"action": "free_completed", "addr": 256, "size": 10, "stream": 0},
    {"action": "segment_free", "addr": 8192, "size": 8192, "stream": 0}]]
}"#;

#[track_caller]
fn parse(file: impl AsRef<[u8]>) -> Trace {
    read(file.as_ref(), None).unwrap()
}

#[track_caller]
fn assert_refused(file: impl AsRef<[u8]>, expected: &str) {
    let message = format!("{:#}", read(file.as_ref(), None).unwrap_err());
    assert!(
        message.contains(expected),
        "{expected:?} is not in {message:?}"
    );
}

/// The allocations, frees and waits in short, as in `+4096@0 -4096@1 wait@1`.
fn outline(trace: &Trace) -> String {
    let words = trace.events.iter().filter_map(|event| match event.action {
        Action::Allocate(id) => Some(format!(
            "+{}@{}",
            trace.block(id).bytes,
            trace.block(id).stream
        )),
        Action::Free { block, stream } => Some(format!("-{}@{stream}", trace.block(block).bytes)),
        Action::Wait { stream } => Some(format!("wait@{stream}")),
        _ => None,
    });
    words.collect::<Vec<_>>().join(" ")
}

/// Each block's label.
fn labels(trace: &Trace) -> Vec<&str> {
    let blocks = trace.blocks.iter();
    blocks
        .map(|block| trace.owners.label(block.owner))
        .collect()
}

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

fn pickle(trace: &Trace) -> Vec<u8> {
    let mut bytes = Vec::new();
    super::pytorch::write_pickle(trace, &mut bytes).unwrap();
    bytes
}
