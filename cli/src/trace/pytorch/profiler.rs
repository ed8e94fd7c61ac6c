//! Recognises what PyTorch's profiler exports, which is easily mistaken for a snapshot.

use anyhow::{Result, ensure};

use super::document::{Node, Value};

const EVENTS_KEY: &[u8] = b"\"traceEvents\":";

const ADVICE: &str = "this is a profiler's export, which lacks the blocks' streams, and not a \
    PyTorch memory snapshot; call `torch.cuda.memory._record_memory_history()` before the run and \
    `torch.cuda.memory._dump_snapshot(\"run.pickle\")` after it, and give tallow that file";

/// Goes by the start of the JSON, since an export can be past every limit on snapshots.
pub fn refuse_by_start(start: &[u8]) -> Result<()> {
    ensure!(
        !start.windows(EVENTS_KEY.len()).any(|key| key == EVENTS_KEY),
        ADVICE
    );
    Ok(())
}

/// Refuses Chrome trace events, wrapped or bare, and the rows of `export_memory_timeline`.
pub fn refuse(root: Node<'_>) -> Result<()> {
    let first = first_item(root);
    let has_events = (root
        .get("traceEvents")
        .or(first.and_then(|event| event.get("ph"))))
    .is_some();
    let has_rows =
        (first.and_then(first_item)).is_some_and(|time| matches!(time.value, Value::Integer(_)));
    ensure!(!has_events && !has_rows, ADVICE);
    Ok(())
}

fn first_item(list: Node<'_>) -> Option<Node<'_>> {
    (list.parts().next()).filter(|_| matches!(list.value, Value::List(_)))
}
