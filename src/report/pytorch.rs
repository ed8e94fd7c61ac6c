//! The figures under the names that `torch.cuda.memory_stats()` gives them.

use std::collections::BTreeMap;

use crate::card::Card;

/// A key is left out where tallow keeps no such figure, so that none is a made-up zero.
pub(crate) fn memory_stats(card: &Card) -> BTreeMap<&'static str, u64> {
    let (stats, breakdown) = (card.stats(None), card.lanes().breakdown(None));
    let (allocated, requested, reuse) = (stats.allocated, stats.requested, stats.reuse);
    BTreeMap::from([
        ("requested_bytes.all.current", requested.current),
        ("requested_bytes.all.peak", requested.peak),
        ("allocated_bytes.all.current", allocated.current),
        ("allocated_bytes.all.peak", allocated.peak),
        ("allocated_bytes.all.allocated", stats.bytes_allocated),
        (
            "allocated_bytes.all.freed",
            stats.bytes_allocated.wrapping_sub(allocated.current),
        ),
        (
            "active_bytes.all.current",
            allocated.current + breakdown.waiting,
        ),
        ("reserved_bytes.all.current", stats.reserved.current),
        ("reserved_bytes.all.peak", stats.reserved.peak),
        ("inactive_split_bytes.all.current", breakdown.stranded),
        ("allocation.all.current", stats.allocations - stats.frees),
        ("allocation.all.allocated", stats.allocations),
        ("allocation.all.freed", stats.frees),
        (
            "segment.all.current",
            reuse.pages_created.saturating_sub(reuse.pages_released),
        ),
        ("segment.all.allocated", reuse.pages_created),
        ("segment.all.freed", reuse.pages_released),
        ("num_device_alloc", reuse.pages_created),
        ("num_device_free", reuse.pages_released),
        ("num_ooms", stats.failures),
    ])
}
