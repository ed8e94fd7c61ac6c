//! Sorts blocks into the groups that the page names and colours.

use std::cmp::Reverse;

use foldhash::HashMap;
use indexmap::IndexSet;
use serde::Serialize;

use crate::trace::{Action, Block, OwnerId, Trace};

/// The largest groups get a colour each, those at the peak first. All others share the last.
pub const COLOURS: usize = 8;
const LISTED_GROUPS: usize = 10;
const UNLABELLED: &str = "unlabelled";

/// What stands in for owners when a trace names none. Each is four times the one before.
const SIZE_GROUPS: [&str; 7] = [
    "Up to 1 MiB",
    "1 to 4 MiB",
    "4 to 16 MiB",
    "16 to 64 MiB",
    "64 to 256 MiB",
    "256 MiB to 1 GiB",
    "Over 1 GiB",
];

pub struct Groups<'a> {
    trace: &'a Trace,
    names: IndexSet<String>,
    /// Empty if blocks are grouped by size.
    group_of_owner: HashMap<OwnerId, usize>,
    colour_of_group: Vec<usize>,
}

/// What one group holds at some moment.
#[derive(Serialize)]
pub struct Share {
    pub name: String,
    pub bytes: u64,
    pub blocks: u64,
    pub colour: usize,
    /// The calls that led to its largest block, innermost first.
    pub stack: Vec<String>,
}

struct Tally<'a> {
    group: usize,
    bytes: u64,
    blocks: u64,
    largest: &'a Block,
}

impl<'a> Groups<'a> {
    pub fn new(trace: &'a Trace, live_at_peak: &[&Block]) -> Self {
        let mut names = IndexSet::new();
        let mut group_of_owner = HashMap::default();
        for block in &trace.blocks {
            group_of_owner.entry(block.owner).or_insert_with(|| {
                let name = trace.owners.name(block.owner);
                names
                    .insert_full(name.unwrap_or_else(|| UNLABELLED.into()))
                    .0
            });
        }
        if names.iter().all(|name| name == UNLABELLED) {
            names = SIZE_GROUPS.map(String::from).into();
            group_of_owner.clear();
        }
        let colour_of_group = vec![COLOURS - 1; names.len()];
        let mut groups = Self {
            trace,
            names,
            group_of_owner,
            colour_of_group,
        };
        let at_peak = groups
            .tally(live_at_peak)
            .into_iter()
            .map(|tally| tally.group);
        let ranked: IndexSet<_> = at_peak.chain(groups.by_own_peak()).collect();
        for (colour, group) in (0..COLOURS).zip(ranked) {
            groups.colour_of_group[group] = colour;
        }
        groups
    }

    /// The groups that ever hold anything, by the most that each does.
    fn by_own_peak(&self) -> Vec<usize> {
        let (mut levels, mut peaks) = (vec![0; self.names.len()], vec![0; self.names.len()]);
        for event in &self.trace.events {
            if let Action::Allocate(id) | Action::Free { block: id, .. } = event.action {
                let block = self.trace.block(id);
                let group = self.group(block);
                match event.action {
                    Action::Allocate(_) => levels[group] += block.bytes,
                    _ => levels[group] -= block.bytes,
                }
                peaks[group] = levels[group].max(peaks[group]);
            }
        }
        let mut groups: Vec<_> = (0..peaks.len()).filter(|&group| peaks[group] > 0).collect();
        groups.sort_by_key(|&group| Reverse(peaks[group]));
        groups
    }

    /// A colour goes by its group's name, but for the one that several share.
    pub fn colour_names(&self) -> [String; COLOURS] {
        let mut names: [_; COLOURS] = std::array::from_fn(|_| "Others".to_owned());
        for (name, &colour) in self.names.iter().zip(&self.colour_of_group) {
            if colour < COLOURS - 1 {
                names[colour].clone_from(name);
            }
        }
        names
    }

    pub fn is_by_size(&self) -> bool {
        self.group_of_owner.is_empty()
    }

    fn group(&self, block: &Block) -> usize {
        self.group_of_owner
            .get(&block.owner)
            .copied()
            .unwrap_or_else(|| {
                let doublings = block.bytes.div_ceil(1 << 20).next_power_of_two().ilog2();
                (doublings.div_ceil(2) as usize).min(SIZE_GROUPS.len() - 1)
            })
    }

    pub fn name(&self, block: &Block) -> &str {
        &self.names[self.group(block)]
    }

    pub fn colour(&self, block: &Block) -> usize {
        self.colour_of_group[self.group(block)]
    }

    /// Largest first. A last entry sums up those that are too many to list.
    pub fn shares(&self, live: &[&Block]) -> Vec<Share> {
        let tallies = self.tally(live);
        let listed = if tallies.len() > LISTED_GROUPS {
            LISTED_GROUPS - 1
        } else {
            tallies.len()
        };
        let (listed, rest) = tallies.split_at(listed);
        let mut shares: Vec<_> = listed.iter().map(|tally| self.share(tally)).collect();
        if !rest.is_empty() {
            shares.push(Share {
                name: format!("{} more owners", rest.len()),
                bytes: rest.iter().map(|tally| tally.bytes).sum(),
                blocks: rest.iter().map(|tally| tally.blocks).sum(),
                colour: COLOURS - 1,
                stack: Vec::new(),
            });
        }
        shares
    }

    fn share(&self, tally: &Tally<'_>) -> Share {
        let frames = self.trace.owners.stack(tally.largest.owner);
        Share {
            name: self.names[tally.group].clone(),
            bytes: tally.bytes,
            blocks: tally.blocks,
            colour: self.colour_of_group[tally.group],
            stack: frames
                .filter(|frame| frame.line > 0 || frame.is_own())
                .map(|frame| frame.short())
                .collect(),
        }
    }

    /// Largest first.
    fn tally<'b>(&self, live: &[&'b Block]) -> Vec<Tally<'b>> {
        let mut tallies = HashMap::default();
        for &block in live {
            let group = self.group(block);
            let tally = tallies.entry(group).or_insert(Tally {
                group,
                bytes: 0,
                blocks: 0,
                largest: block,
            });
            tally.bytes += block.bytes;
            tally.blocks += 1;
            if block.bytes > tally.largest.bytes {
                tally.largest = block;
            }
        }
        let mut tallies: Vec<_> = tallies.into_values().collect();
        tallies.sort_by_key(|tally| (Reverse(tally.bytes), tally.group));
        tallies
    }
}
