//! From a trace to a snapshot that PyTorch's viewers can draw.
//!
//! Reserved memory is shown as expandable segments, which is PyTorch's name for pages mapped side
//! by side. All segments claim stream 0, because the viewer merges neighbours only within a stream
//! and a block may span them; blocks keep their own streams in the history.

use std::ops::Range;

use foldhash::HashMap;

use super::document::{Document, Value};
use crate::trace::owners::Frame;
use crate::trace::{Action, Block, Event, OwnerId, Trace};

const BLOCK_ALIGNMENT: u64 = 512;
const LARGEST_SMALL_BLOCK: u64 = 1 << 20;

pub fn export(trace: &Trace) -> (Document, Value) {
    let mut exporter = Exporter {
        trace,
        document: Document::default(),
        frames: HashMap::default(),
        stacks: HashMap::default(),
    };
    let segments = exporter.segments();
    let mut history = Vec::new();
    for event in &trace.events {
        exporter.event(event, &mut history);
    }

    let mut document = exporter.document;
    let mut histories: Vec<_> = (0..ordinal(trace))
        .map(|_| document.list(Vec::new()))
        .collect();
    histories.push(document.list(history));
    let fields = [
        ("segments", document.list(segments)),
        ("device_traces", document.list(histories)),
        ("allocator_settings", document.record(&[])),
    ];
    let root = document.record(&fields);
    (document, root)
}

struct Exporter<'a> {
    trace: &'a Trace,
    document: Document,
    frames: HashMap<Frame<'a>, Value>,
    stacks: HashMap<OwnerId, Value>,
}

impl Exporter<'_> {
    /// The state after the last event.
    fn segments(&mut self) -> Vec<Value> {
        let end = self.trace.events.len();
        let live = self.trace.live_blocks(end);
        let occupied = self.trace.occupied(end);
        let mut rest = &live[..];
        let segment = |range: Range<u64>| {
            let inside;
            (inside, rest) = rest.split_at(rest.partition_point(|block| block.address < range.end));
            self.segment(range, inside)
        };
        occupied.iter().map(segment).collect()
    }

    /// The viewers add up sizes to find addresses, so blocks and gaps must tile the segment.
    fn segment(&mut self, range: Range<u64>, live: &[&Block]) -> Value {
        let mut tiles = Vec::new();
        let (mut covered, mut allocated, mut requested) = (range.start, 0, 0);
        for (index, block) in live.iter().enumerate() {
            if covered < block.address {
                tiles.push(self.tile(covered..block.address, None));
            }
            let next = live.get(index + 1).map_or(range.end, |next| next.address);
            covered = next.min(block.address + block.bytes.next_multiple_of(BLOCK_ALIGNMENT));
            tiles.push(self.tile(block.address..covered, Some(block)));
            allocated += covered - block.address;
            requested += block.bytes;
        }
        if covered < range.end {
            tiles.push(self.tile(covered..range.end, None));
        }
        let is_small =
            !live.is_empty() && live.iter().all(|block| block.bytes <= LARGEST_SMALL_BLOCK);
        let fields = [
            ("device", integer(ordinal(self.trace))),
            ("address", integer(range.start)),
            ("total_size", integer(range.end - range.start)),
            ("allocated_size", integer(allocated)),
            ("active_size", integer(allocated)),
            ("requested_size", integer(requested)),
            ("stream", Value::Integer(0)),
            (
                "segment_type",
                self.document.text(if is_small { "small" } else { "large" }),
            ),
            (
                "segment_pool_id",
                self.document.list(vec![Value::Integer(0); 2]),
            ),
            ("is_expandable", Value::Bool(true)),
            ("frames", self.stack(OwnerId::default())),
            ("blocks", self.document.list(tiles)),
        ];
        self.document.record(&fields)
    }

    fn tile(&mut self, range: Range<u64>, block: Option<&Block>) -> Value {
        let state = if block.is_some() {
            "active_allocated"
        } else {
            "inactive"
        };
        let fields = [
            ("address", integer(range.start)),
            ("size", integer(range.end - range.start)),
            (
                "requested_size",
                integer(block.map_or(0, |block| block.bytes)),
            ),
            ("state", self.document.text(state)),
            (
                "frames",
                self.stack(block.map(|block| block.owner).unwrap_or_default()),
            ),
        ];
        self.document.record(&fields)
    }

    fn event(&mut self, event: &Event, history: &mut Vec<Value>) {
        let trace = self.trace;
        let nobody = OwnerId::default();
        let mut add = |action, place, bytes, stream: u32, owner| {
            let fields = [
                ("action", self.document.text(action)),
                place,
                ("size", integer(bytes)),
                ("stream", integer(stream)),
                ("time_us", integer(event.time_us)),
                ("frames", self.stack(owner)),
                (
                    "user_metadata",
                    self.document.text(trace.owners.label(owner)),
                ),
            ];
            history.push(self.document.record(&fields));
        };
        let at = |address: u64| ("addr", integer(address));
        let mut add_for_block = |actions: &[&'static str], block: &Block| {
            // PyTorch has no empty blocks, and they would all share the address 0.
            for action in actions.iter().filter(|_| block.bytes > 0) {
                add(
                    *action,
                    at(block.address),
                    block.bytes,
                    block.stream,
                    block.owner,
                );
            }
        };
        match event.action {
            Action::Allocate(block) => add_for_block(&["alloc"], trace.block(block)),
            Action::Free { block, .. } => {
                add_for_block(&["free_requested", "free_completed"], trace.block(block))
            }
            Action::Map { address, bytes } => add("segment_map", at(address), bytes, 0, nobody),
            Action::Unmap { address, bytes } => add("segment_unmap", at(address), bytes, 0, nobody),
            Action::OutOfMemory {
                bytes,
                available,
                owner,
            } => add("oom", ("device_free", integer(available)), bytes, 0, owner),
            Action::Wait { .. } => {}
        }
    }

    /// The viewers show stacks and little else, so a label stands in for a stack that is missing.
    fn stack(&mut self, owner: OwnerId) -> Value {
        if let Some(&stack) = self.stacks.get(&owner) {
            return stack;
        }
        let owners = &self.trace.owners;
        let mut frames: Vec<_> = owners.stack(owner).collect();
        if frames.is_empty() && !owners.label(owner).is_empty() {
            frames.push(Frame {
                function: owners.label(owner),
                file: "label",
                line: 0,
            });
        }
        let frame_value = |frame: Frame<'_>, document: &mut Document| {
            let fields = [
                ("filename", document.text(frame.file)),
                ("line", integer(frame.line)),
                ("name", document.text(frame.function)),
            ];
            document.record(&fields)
        };
        let frames = (frames.into_iter())
            .map(|frame| {
                *self
                    .frames
                    .entry(frame)
                    .or_insert_with(|| frame_value(frame, &mut self.document))
            })
            .collect();
        *self
            .stacks
            .entry(owner)
            .or_insert(self.document.list(frames))
    }
}

/// PyTorch's viewers know only GPUs, and show the first.
fn ordinal(trace: &Trace) -> u32 {
    if trace.is_on_cpu() { 0 } else { trace.device }
}

fn integer(number: impl Into<u64>) -> Value {
    Value::Integer(number.into().try_into().unwrap_or(i64::MAX))
}
