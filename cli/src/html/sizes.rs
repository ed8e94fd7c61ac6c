//! How large the requests were, and how often the cache could serve them.

use serde::Serialize;

use super::timeline::stretch;
use crate::trace::{Action, Block, Trace};

/// Everything up to this is one class, as it is for the allocator.
const SMALLEST_CLASS: u64 = 512;
const REUSE_STRETCHES: u64 = 40;

/// The requests above half of `up_to`, and up to it.
#[derive(Serialize)]
pub struct SizeClass {
    up_to: u64,
    requests: u64,
    bytes_at_peak: u64,
}

/// The requests in one stretch of the run.
#[derive(Clone, Default, Serialize)]
pub struct Reuse {
    requests: u64,
    /// Those for which nothing had to be mapped.
    reused: u64,
    mapped_bytes: u64,
}

/// Every class from the smallest to the largest that was used.
pub fn classes(trace: &Trace, live_at_peak: &[&Block]) -> Vec<SizeClass> {
    let power =
        |block: &Block| block.bytes.max(SMALLEST_CLASS).next_power_of_two().ilog2() as usize;
    let mut classes: Vec<_> = (0..u64::BITS)
        .map(|power| SizeClass {
            up_to: 1 << power,
            requests: 0,
            bytes_at_peak: 0,
        })
        .collect();
    for block in &trace.blocks {
        classes[power(block)].requests += 1;
    }
    for block in live_at_peak {
        classes[power(block)].bytes_at_peak += block.bytes;
    }
    while classes.pop_if(|class| class.requests == 0).is_some() {}
    classes
        .into_iter()
        .skip_while(|class| class.requests == 0)
        .collect()
}

/// Cuts the run into equal numbers of operations. How inherited blocks were served is not known.
pub fn reuse(trace: &Trace, ops: u64) -> Vec<Reuse> {
    let count = REUSE_STRETCHES.min(ops);
    let mut stretches = vec![Reuse::default(); count as usize];
    let mut mapped_bytes = 0u64;
    for (event, level) in trace.levels().skip(trace.inherited) {
        match event.action {
            Action::Map { bytes, .. } => mapped_bytes = mapped_bytes.saturating_add(bytes),
            Action::Allocate(_) => {
                let stretch = &mut stretches[stretch(level.ops, ops, count)];
                stretch.requests += 1;
                stretch.reused += u64::from(mapped_bytes == 0);
                stretch.mapped_bytes = stretch.mapped_bytes.saturating_add(mapped_bytes);
                mapped_bytes = 0;
            }
            _ => {}
        }
    }
    stretches
}
