//! Reserved memory at one moment, in address order, with the holes between ranges closed up.

use indexmap::IndexSet;
use serde::Serialize;

use super::groups::Groups;
use crate::trace::{Block, Ranges};

/// Neighbours are drawn as one until they cover this share of the map, which is about a pixel.
const FINEST_DETAIL: u64 = 10_000;

#[derive(Serialize)]
pub struct AddressMap {
    bytes: u64,
    names: Vec<String>,
    spans: Vec<Span>,
}

/// One block, or a run of blocks that are too small to draw.
#[derive(Serialize)]
struct Span {
    /// From the start of the map.
    offset: u64,
    length: u64,
    /// In hexadecimal, since an address can be too large for a script's numbers.
    address: String,
    blocks: u64,
    bytes: u64,
    /// Of the first block.
    colour: usize,
    name: usize,
}

impl AddressMap {
    /// `live` is in address order and lies within `occupied`.
    pub fn new(occupied: &Ranges, live: &[&Block], groups: &Groups<'_>) -> Self {
        let bytes: u64 = occupied.iter().map(|range| range.end - range.start).sum();
        let detail = bytes / FINEST_DETAIL;
        let mut names = IndexSet::new();
        let mut spans: Vec<Span> = Vec::new();
        let mut live = live.iter().peekable();
        let mut range_offset = 0;
        for range in occupied.iter() {
            while let Some(block) = live.next_if(|block| block.address < range.end) {
                let offset = range_offset + (block.address - range.start);
                match spans.last_mut() {
                    Some(span) if offset + block.bytes <= span.offset + detail => {
                        span.length = offset + block.bytes - span.offset;
                        span.blocks += 1;
                        span.bytes += block.bytes;
                    }
                    _ => spans.push(Span {
                        offset,
                        length: block.bytes,
                        address: format!("{:#x}", block.address),
                        blocks: 1,
                        bytes: block.bytes,
                        colour: groups.colour(block),
                        name: names.insert_full(groups.name(block)).0,
                    }),
                }
            }
            range_offset += range.end - range.start;
        }
        let names = names.into_iter().map(String::from).collect();
        Self {
            bytes,
            names,
            spans,
        }
    }
}
