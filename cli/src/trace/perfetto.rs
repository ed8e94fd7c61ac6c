//! Chrome's trace JSON, as Perfetto reads it: counters for live and reserved bytes, a slice for
//! each block's life, and a mark for each host wait and out-of-memory.

use std::io::{self, Write};

use foldhash::HashMap;
use serde_json::{Value, json};
use tallow::Bytes;

use super::{Action, BlockId, Trace};

/// Writes the trace, which must have a layout. One without a clock gets a microsecond an event.
pub fn write(trace: &Trace, mut output: impl Write) -> io::Result<()> {
    let pid = trace.device + 1;
    let card = trace.device_name();
    let process =
        json!({ "ph": "M", "name": "process_name", "pid": pid, "args": { "name": card } });
    write!(output, "{{\"traceEvents\":[\n{process}")?;

    let has_clock = trace.duration_us() > 0;
    let mut lives = Lives {
        trace,
        names: HashMap::default(),
    };
    let mut is_live = vec![false; trace.blocks.len()];
    let mut emit = |mut event: Value, time_us: u64| {
        event["pid"] = pid.into();
        event["tid"] = pid.into();
        event["ts"] = time_us.into();
        write!(output, ",\n{event}")
    };
    let counter =
        |name: &str, bytes: u64| json!({ "ph": "C", "name": name, "args": { "bytes": bytes } });
    let mut now = 0;
    for (index, (event, level)) in (0..).zip(trace.levels()) {
        now = if has_clock { event.time_us } else { index };
        match event.action {
            Action::Allocate(block) | Action::Free { block, .. } => {
                let begins = matches!(event.action, Action::Allocate(_));
                is_live[block as usize] = begins;
                emit(lives.edge(block, begins), now)?;
                emit(counter("live", level.live), now)?;
            }
            Action::Map { .. } | Action::Unmap { .. } => {
                emit(counter("reserved", level.reserved), now)?
            }
            Action::Wait { stream } => {
                emit(
                    json!({ "ph": "i", "s": "p", "name": "host wait", "args": { "stream": stream } }),
                    now,
                )?;
            }
            Action::OutOfMemory {
                bytes,
                available,
                owner,
            } => {
                let args = json!({ "bytes": bytes, "available": available, "owner": trace.owners.name(owner) });
                emit(
                    json!({ "ph": "i", "s": "g", "name": "out of memory", "args": args }),
                    now,
                )?;
            }
        }
    }
    // Perfetto draws a slice that never ends as damaged.
    for (block, _) in (0..).zip(is_live).filter(|&(_, is_live)| is_live) {
        emit(lives.edge(block, false), now)?;
    }
    writeln!(output, "\n]}}")
}

/// Lifetimes do not nest, so they are asynchronous slices. Perfetto gives each name one track.
struct Lives<'a> {
    trace: &'a Trace,
    names: HashMap<super::OwnerId, Option<String>>,
}

impl Lives<'_> {
    fn edge(&mut self, id: BlockId, begins: bool) -> Value {
        let block = self.trace.block(id);
        let name = self
            .names
            .entry(block.owner)
            .or_insert_with(|| self.trace.owners.name(block.owner));
        let name = name
            .clone()
            .unwrap_or_else(|| format!("up to {}", Bytes(block.bytes.next_power_of_two())));
        let mut edge =
            json!({ "ph": if begins { "b" } else { "e" }, "cat": "block", "id": id, "name": name });
        if begins {
            edge["args"] = json!({ "bytes": block.bytes, "address": format!("{:#x}", block.address), "stream": block.stream });
        }
        edge
    }
}
