//! The figures as Prometheus would name them, through the `metrics` facade.

use std::collections::BTreeMap;
use std::sync::{Mutex, PoisonError};

use metrics::{Unit, counter, describe_counter, describe_gauge, gauge};

use super::pools;
use crate::Location;
use crate::card::Card;

pub(crate) fn publish(card: &Card, location: Location) {
    let (stats, breakdown) = (card.stats(None), card.lanes().breakdown(None));
    let device = match location {
        Location::Cuda(ordinal) => [("device", ordinal.to_string())],
        _ => [("device", "cpu".into())],
    };
    let bytes = |name: &'static str, value: u64, help: &'static str| {
        describe_gauge!(name, Unit::Bytes, help);
        gauge!(name, &device).set(value as f64);
    };
    let total = |name: &'static str, value: u64, help: &'static str| {
        describe_counter!(name, help);
        counter!(name, &device).absolute(value);
    };

    bytes(
        "tallow_capacity_bytes",
        card.properties().capacity,
        "The card's memory",
    );
    if let Ok(info) = card.memory_info() {
        bytes("tallow_free_bytes", info.free, "What no process has taken");
        bytes(
            "tallow_available_bytes",
            info.available,
            "What this process can still allocate",
        );
    }
    bytes(
        "tallow_requested_bytes",
        stats.requested.current,
        "Live blocks, before rounding",
    );
    bytes(
        "tallow_allocated_bytes",
        stats.allocated.current,
        "Live blocks",
    );
    bytes(
        "tallow_allocated_peak_bytes",
        stats.allocated.peak,
        "The most in live blocks",
    );
    bytes(
        "tallow_reserved_bytes",
        stats.reserved.current,
        "Pages taken from the driver",
    );
    bytes(
        "tallow_reserved_peak_bytes",
        stats.reserved.peak,
        "The most in pages",
    );

    describe_gauge!(
        "tallow_cached_bytes",
        Unit::Bytes,
        "Reserved, and in no live block"
    );
    for (state, value) in [
        ("stranded", breakdown.stranded),
        ("waiting", breakdown.waiting),
        ("idle", breakdown.idle),
    ] {
        gauge!(
            "tallow_cached_bytes",
            &[device[0].clone(), ("state", state.into())]
        )
        .set(value as f64);
    }

    publish_pools(card, &device[0]);

    describe_gauge!("tallow_layers", "Layers that were loaded through tallow");
    for (state, value) in [
        ("resident", stats.layers_resident),
        ("streaming", stats.layers_streaming),
    ] {
        let labels = [device[0].clone(), ("state", state.into())];
        gauge!("tallow_layers", &labels).set(value as f64);
    }
    total(
        "tallow_streamed_bytes_total",
        stats.bytes_streamed,
        "Bytes of layers that were copied to the card",
    );

    let reuse = stats.reuse;
    total(
        "tallow_allocations_total",
        stats.allocations,
        "Blocks handed out",
    );
    total("tallow_frees_total", stats.frees, "Blocks freed");
    total(
        "tallow_hits_total",
        reuse.hits,
        "Allocations that needed no memory call to the driver",
    );
    total(
        "tallow_out_of_memory_total",
        stats.failures,
        "Allocations that failed",
    );
    total(
        "tallow_driver_calls_total",
        reuse.driver_calls,
        "Memory calls to the driver",
    );
    total(
        "tallow_moved_pages_total",
        reuse.pages_moved,
        "Idle pages mapped at a new address",
    );
    total(
        "tallow_stream_waits_total",
        reuse.stream_waits,
        "Waits for another stream's memory",
    );
}

/// Pools of one name, such as the scopes of requests, count as one.
fn publish_pools(card: &Card, device: &(&'static str, String)) {
    const SERIES: [(&str, &str); 3] = [
        ("tallow_pool_allocated_bytes", "A pool's live blocks"),
        ("tallow_pool_reserved_bytes", "A pool's pages"),
        (
            "tallow_pool_limit_bytes",
            "The most that a pool may reserve",
        ),
    ];
    /// By device, the pools that held memory last time. A recorder repeats a series' last value for
    /// ever, so one that has gone must be set to 0. The lock keeps two scrapes in order.
    static PUBLISHED: Mutex<BTreeMap<String, Vec<String>>> = Mutex::new(BTreeMap::new());

    let mut published = PUBLISHED.lock().unwrap_or_else(PoisonError::into_inner);
    let most = (card.supply().limit().bytes()).min(card.properties().capacity);
    let mut by_name = BTreeMap::<String, [u64; SERIES.len()]>::new();
    for (pool, stats) in pools::on(card) {
        let [allocated, reserved, limit] = by_name.entry(pool.name().into()).or_default();
        *allocated += stats.allocated.current;
        *reserved += stats.reserved.current;
        *limit = limit.saturating_add(pool.limit()).min(most);
    }
    let earlier = published.insert(device.1.clone(), by_name.keys().cloned().collect());
    for name in earlier.into_iter().flatten() {
        by_name.entry(name).or_default();
    }
    for (index, (series, help)) in SERIES.into_iter().enumerate() {
        describe_gauge!(series, Unit::Bytes, help);
        for (name, values) in &by_name {
            gauge!(series, &[device.clone(), ("pool", name.clone())]).set(values[index] as f64);
        }
    }
}
