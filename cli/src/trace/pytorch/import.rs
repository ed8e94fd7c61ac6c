//! From a snapshot to a trace.
//!
//! A snapshot holds the state at its end and a history that may lack its start. What was there
//! before the history is worked out from both: a block is older if it is freed, or is live at the
//! end, without having been allocated.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail, ensure};
use foldhash::{HashMap, HashSet};

use super::document::{Node, Value};
use crate::trace::builder::{Builder, Request, check_count, check_extent};
use crate::trace::owners::{Frame, FrameId, StackId};
use crate::trace::{OwnerId, Owners, Ranges, limits};

pub fn import(root: Node<'_>, builder: &mut Builder) -> Result<()> {
    // `torch.cuda.memory_snapshot()` returns the segments alone.
    let is_bare = matches!(root.value, Value::List(_));
    ensure!(
        is_bare || root.get("segments").or(root.get("device_traces")).is_some(),
        "this is not a PyTorch memory snapshot: it has neither `segments` nor `device_traces`"
    );
    let mut cards = BTreeMap::<u64, Card<'_>>::new();
    let segments = if is_bare {
        Some(root)
    } else {
        root.get("segments")
    };
    for (index, segment) in items(segments, "segments")?.enumerate() {
        let device =
            optional_number(segment, "device").with_context(|| format!("segment {index}"))?;
        cards
            .entry(device.unwrap_or(0))
            .or_default()
            .segments
            .push((index, segment));
    }
    for (device, entries) in (0..).zip(items(root.get("device_traces"), "device_traces")?) {
        builder.history(device)?;
        cards.entry(device).or_default().entries = Some(entries);
    }

    let mut importer = Importer {
        builder,
        frames: HashMap::default(),
        stacks: HashMap::default(),
        records: 0,
        mismatches: 0,
    };
    for (device, card) in cards {
        importer.card(device, &card)?;
    }
    if importer.mismatches > 0 {
        importer.builder.warnings.push(format!(
            "{} allocations and frees have no counterpart; was the history paused?",
            importer.mismatches
        ));
    }
    Ok(())
}

#[derive(Default)]
struct Card<'a> {
    /// Each with its place in the file.
    segments: Vec<(usize, Node<'a>)>,
    entries: Option<Node<'a>>,
}

/// What is known of one card while its history is read.
struct Progress {
    device: u64,
    /// Addresses that have held a block.
    seen: HashSet<u64>,
    /// Each change to reserved memory: whether it was mapped, and where.
    changes: Vec<(bool, std::ops::Range<u64>)>,
    reserved_at_end: Ranges,
}

struct Importer<'a> {
    builder: &'a mut Builder,
    frames: HashMap<Value, FrameId>,
    stacks: HashMap<Value, StackId>,
    /// Counted over all cards, since a small pickle can name one long list many times.
    records: usize,
    mismatches: u64,
}

impl Importer<'_> {
    fn card(&mut self, device: u64, card: &Card<'_>) -> Result<()> {
        let mut progress = Progress {
            device,
            seen: HashSet::default(),
            changes: Vec::new(),
            reserved_at_end: Ranges::default(),
        };
        for (index, entry) in items(card.entries, "device_traces")?.enumerate() {
            self.entry(entry, &mut progress)
                .with_context(|| format!("entry {index} in the history of device {device}"))?;
        }
        for &(index, segment) in &card.segments {
            self.segment(segment, &mut progress)
                .with_context(|| format!("segment {index}"))?;
        }

        let mut reserved = progress.reserved_at_end;
        for (was_mapped, range) in progress.changes.into_iter().rev() {
            if was_mapped {
                reserved.remove(range)
            } else {
                reserved.insert(range)
            }
        }
        let history = self.builder.history(device)?;
        if !history.has_events() {
            history.warn(format!(
                "the snapshot has no history of device {device}, so these are the blocks that were \
                 live when it was taken, and the true peak may be higher; call \
                 `torch.cuda.memory._record_memory_history()` before the run"
            ));
        }
        reserved
            .iter()
            .try_for_each(|range| history.predate_map(range.start, range.end - range.start))
    }

    fn entry(&mut self, entry: Node<'_>, progress: &mut Progress) -> Result<()> {
        self.count_record()?;
        let action = entry
            .get("action")
            .and_then(Node::as_text)
            .context("`action` is missing")?;
        let owner = if matches!(action, "alloc" | "oom") {
            self.owner(entry)
        } else {
            OwnerId::default()
        };
        let history = self.builder.history(progress.device)?;
        if let Ok(Some(time_us)) = optional_number(entry, "time_us") {
            history.set_time(time_us);
        }
        let request = || -> Result<Request> {
            let address = number(entry, "addr")?;
            let stream = optional_number(entry, "stream")?.unwrap_or(0);
            Ok(Request {
                key: address,
                bytes: number(entry, "size")?,
                address,
                stream,
                owner,
            })
        };
        match action {
            "alloc" => {
                let request = request()?;
                if history.is_live(request.key) {
                    self.mismatches += 1;
                    history.free(request.key, None)?;
                }
                progress.seen.insert(request.key);
                history.allocate(request)
            }
            // Until then the block waits for other streams and cannot be reused.
            "free_completed" | "free" => {
                let request = request()?;
                if progress.seen.insert(request.key) {
                    history.predate(request)?;
                }
                if !history.is_live(request.key) {
                    self.mismatches += 1;
                    return Ok(());
                }
                history.free(request.key, None)
            }
            "segment_alloc" | "segment_map" | "segment_free" | "segment_unmap" => {
                let Request { address, bytes, .. } = request()?;
                let is_mapped = matches!(action, "segment_alloc" | "segment_map");
                if is_mapped {
                    history.map(address, bytes)?
                } else {
                    history.unmap(address, bytes)?
                }
                progress.changes.push((is_mapped, address..address + bytes));
                Ok(())
            }
            "oom" => {
                let available = optional_number(entry, "device_free")?.unwrap_or(0);
                history.out_of_memory(number(entry, "size")?, available, owner)
            }
            _ => Ok(()),
        }
    }

    fn segment(&mut self, segment: Node<'_>, progress: &mut Progress) -> Result<()> {
        let (start, bytes) = (number(segment, "address")?, number(segment, "total_size")?);
        check_extent(start, bytes)?;
        progress.reserved_at_end.insert(start..start + bytes);
        let stream = optional_number(segment, "stream")?.unwrap_or(0);
        let mut next_address = start;
        for block in items(segment.get("blocks"), "blocks")? {
            self.count_record()?;
            let address = optional_number(block, "address")?.unwrap_or(next_address);
            let size = number(block, "size")?;
            check_extent(address, size)?;
            next_address = address + size;
            let state = block
                .get("state")
                .and_then(Node::as_text)
                .context("a block has no `state`")?;
            if state.starts_with("active") && progress.seen.insert(address) {
                // Before PyTorch 2.1, a block lists its allocations, the latest first.
                let latest = items(block.get("history"), "history")?.next();
                let allocation = latest.unwrap_or(block);
                let bytes = optional_number(block, "requested_size")?
                    .or(optional_number(allocation, "real_size")?)
                    .unwrap_or(size);
                let request = Request {
                    key: address,
                    bytes,
                    address,
                    stream,
                    owner: self.owner(allocation),
                };
                self.builder.history(progress.device)?.predate(request)?;
            }
        }
        Ok(())
    }

    fn count_record(&mut self) -> Result<()> {
        self.records += 1;
        check_count(self.records)
    }

    fn owner(&mut self, record: Node<'_>) -> OwnerId {
        let owners = &mut self.builder.owners;
        let stack = record.get("frames").map_or(StackId::default(), |stack| {
            *self.stacks.entry(stack.value).or_insert_with(|| {
                let frames: Vec<_> = (stack.parts().take(limits::FRAMES))
                    .map(|frame| {
                        *self
                            .frames
                            .entry(frame.value)
                            .or_insert_with(|| add_frame(frame, owners))
                    })
                    .collect();
                owners.add_stack(frames)
            })
        });
        owners.add(text(record, "user_metadata"), "", stack)
    }
}

fn add_frame(frame: Node<'_>, owners: &mut Owners) -> FrameId {
    let line = number(frame, "line")
        .ok()
        .and_then(|line| line.try_into().ok());
    owners.add_frame(Frame {
        function: text(frame, "name"),
        file: text(frame, "filename"),
        line: line.unwrap_or(0),
    })
}

/// The items of a list that may be missing.
fn items<'a>(
    list: Option<Node<'a>>,
    name: &str,
) -> Result<impl Iterator<Item = Node<'a>> + use<'a>> {
    ensure!(
        list.is_none_or(|list| matches!(list.value, Value::List(_))),
        "`{name}` is not a list"
    );
    Ok(list.into_iter().flat_map(Node::parts))
}

fn text<'a>(record: Node<'a>, name: &str) -> &'a str {
    record.get(name).and_then(Node::as_text).unwrap_or_default()
}

fn optional_number(record: Node<'_>, name: &str) -> Result<Option<u64>> {
    match record.get(name).map(|field| field.value) {
        None => Ok(None),
        Some(Value::Integer(number @ 0..)) => Ok(Some(number as u64)),
        Some(Value::Integer(number)) => bail!("`{name}` is {number}, which is negative"),
        Some(_) => bail!("`{name}` is not a number"),
    }
}

fn number(record: Node<'_>, name: &str) -> Result<u64> {
    optional_number(record, name)?
        .with_context(|| format!("`{name}` is missing, or is not a whole number"))
}
