//! Whose block an address is or was, for the message of a violation.

use std::collections::BTreeMap;
use std::ops::Range;

/// The latest block at each address, by its start: its end, and its owner's name.
#[derive(Default)]
pub struct Owners(BTreeMap<u64, (u64, String)>);

impl Owners {
    pub fn set(&mut self, block: Range<u64>, name: String) {
        while let Some((&start, _)) =
            (self.0.range(..block.end).next_back()).filter(|(_, (end, _))| *end > block.start)
        {
            self.0.remove(&start);
        }
        self.0.insert(block.start, (block.end, name));
    }

    /// Words to put after `address`, or none.
    pub fn describe(&self, address: u64) -> String {
        match self.0.range(..=address).next_back() {
            Some((_, (end, name))) if address < *end => format!(" (last given to {name})"),
            _ => String::new(),
        }
    }
}
