//! The report: one web page that needs nothing but itself.
//!
//! A trace of any length is boiled down here to a few thousand numbers, and the page's script only
//! draws them. Text from the trace travels as JSON and is inserted as text, never as markup.

mod address_map;
mod groups;
mod sizes;
mod timeline;

use serde::Serialize;

use crate::trace::{Action, Block, Trace};
use groups::Groups;
pub use groups::Share;

const TEMPLATE: &str = include_str!("page.html");
const STYLE: &str = include_str!("page.css");
const SCRIPT: &str = concat!(include_str!("draw.js"), include_str!("page.js"));

/// A server that is out of memory refuses request after request, and the first few tell the story.
const SHOWN_REFUSALS: usize = 100;

/// Everything that the page shows.
#[derive(Serialize)]
pub struct Document {
    title: String,
    format: String,
    device: String,
    streams: usize,
    warnings: Vec<String>,
    /// Whether addresses and reserved bytes come from a replay, and not from the file.
    is_simulated: bool,
    duration_us: u64,
    pub ops: u64,
    pub peak_live: u64,
    pub peak_reserved: u64,
    peak: Moment,
    reserved_at_peak: u64,
    /// Whether the trace names no owner, so that sizes stand in for them.
    is_grouped_by_size: bool,
    colour_names: [String; groups::COLOURS],
    pub owners_at_peak: Vec<Share>,
    owners_at_end: Vec<Share>,
    refusals: Vec<Refusal>,
    refusal_count: usize,
    by_op: Vec<timeline::Sample>,
    by_time: Option<Vec<timeline::Sample>>,
    address_map: address_map::AddressMap,
    sizes: Vec<sizes::SizeClass>,
    reuse: Vec<sizes::Reuse>,
}

#[derive(Serialize)]
struct Moment {
    op: u64,
    time_us: u64,
}

#[derive(Serialize)]
struct Refusal {
    #[serde(flatten)]
    moment: Moment,
    bytes: u64,
    live: u64,
    owner: Option<String>,
}

impl Document {
    /// Sums up a trace that has a layout.
    pub fn new(title: String, trace: &Trace, is_simulated: bool) -> Self {
        let peak = trace.peak();
        let live_at_peak = trace.live_blocks(peak.events);
        let groups = Groups::new(trace, &live_at_peak);
        let (ops, duration_us) = (trace.ops(), trace.duration_us());
        let peak_time_us = trace.events[..peak.events]
            .last()
            .map_or(0, |event| event.time_us);
        Self {
            title,
            format: trace.format.to_string(),
            device: trace.device_name(),
            streams: trace.streams,
            warnings: trace.warnings.clone(),
            is_simulated,
            duration_us,
            ops,
            peak_live: peak.level.live,
            peak_reserved: trace
                .levels()
                .map(|(_, level)| level.reserved)
                .max()
                .unwrap_or(0),
            peak: Moment {
                op: peak.level.ops,
                time_us: peak_time_us,
            },
            reserved_at_peak: peak.level.reserved,
            is_grouped_by_size: groups.is_by_size(),
            colour_names: groups.colour_names(),
            owners_at_peak: groups.shares(&live_at_peak),
            owners_at_end: groups.shares(&trace.live_blocks(trace.events.len())),
            refusals: refusals(trace).take(SHOWN_REFUSALS).collect(),
            refusal_count: refusals(trace).count(),
            by_op: timeline::sample(trace, &groups, ops, |_, level| level.ops),
            by_time: (duration_us > 0)
                .then(|| timeline::sample(trace, &groups, duration_us, |event, _| event.time_us)),
            address_map: address_map::AddressMap::new(
                &trace.occupied(peak.events),
                &live_at_peak,
                &groups,
            ),
            sizes: sizes::classes(trace, &live_at_peak),
            reuse: sizes::reuse(trace, ops),
        }
    }

    pub fn to_html(&self) -> serde_json::Result<String> {
        // Without `<`, nothing in the data can close its element or open a comment.
        let data = serde_json::to_string(self)?.replace('<', "\\u003c");
        // The data goes in last, so that a label which looks like a slot stays as it is.
        Ok(TEMPLATE
            .replace("/*STYLE*/", STYLE)
            .replace("/*SCRIPT*/", SCRIPT)
            .replace("/*DATA*/", &data))
    }
}

/// What each owner has of `blocks`, under the names that the page gives them.
pub fn shares(trace: &Trace, blocks: &[&Block]) -> Vec<Share> {
    Groups::new(trace, blocks).shares(blocks)
}

fn refusals(trace: &Trace) -> impl Iterator<Item = Refusal> {
    trace
        .levels()
        .filter_map(|(event, level)| match event.action {
            Action::OutOfMemory { bytes, owner, .. } => Some(Refusal {
                moment: Moment {
                    op: level.ops,
                    time_us: event.time_us,
                },
                bytes,
                live: level.live,
                owner: trace.owners.name(owner),
            }),
            _ => None,
        })
}
