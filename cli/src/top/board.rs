//! What the view remembers: the latest sample, each row's history, and the chosen row.

use std::collections::{BTreeMap, VecDeque};
use std::time::Instant;

use super::rows::{self, Key, Row};
use crate::process::Sample;

/// Two minutes, at the usual interval.
const HISTORY: usize = 120;

#[derive(Default)]
pub struct Board {
    /// `None` until the first has come.
    sample: Option<Sample>,
    /// Oldest first.
    histories: BTreeMap<Key, VecDeque<Point>>,
    chosen: Option<Key>,
}

pub struct Point {
    pub time: Instant,
    pub live: u64,
    pub reserved: u64,
}

impl Board {
    pub fn add(&mut self, sample: Sample) {
        let mut earlier = std::mem::take(&mut self.histories);
        for row in rows_of(&sample) {
            let mut history = earlier.remove(&row.key()).unwrap_or_default();
            if history.len() == HISTORY {
                history.pop_front();
            }
            history.push_back(Point {
                time: Instant::now(),
                live: row.device.allocated,
                reserved: row.device.reserved,
            });
            self.histories.insert(row.key(), history);
        }
        // One missed answer must not cost a process its history.
        if !sample.unreachable.is_empty() {
            self.histories.append(&mut earlier);
        }
        // Or the panes would change whenever another process came first in the list.
        if !(self.chosen.as_ref()).is_some_and(|key| self.histories.contains_key(key)) {
            self.chosen = rows_of(&sample).next().map(|row| row.key());
        }
        self.sample = Some(sample);
    }

    pub fn sample(&self) -> Option<&Sample> {
        self.sample.as_ref()
    }

    pub fn history(&self, row: &Row<'_>) -> impl DoubleEndedIterator<Item = &Point> + Clone {
        self.histories.get(&row.key()).into_iter().flatten()
    }

    /// The first row stands in for one that has gone.
    pub fn chosen(&self) -> Option<Row<'_>> {
        let (rows, index) = self.rows_and_choice();
        rows.get(index).copied()
    }

    pub fn move_choice(&mut self, step: isize) {
        let (rows, index) = self.rows_and_choice();
        if let Some(row) = rows.get(index.saturating_add_signed(step)) {
            self.chosen = Some(row.key());
        }
    }

    fn rows_and_choice(&self) -> (Vec<Row<'_>>, usize) {
        let rows: Vec<_> = self.sample.iter().flat_map(rows_of).collect();
        let index = rows.iter().position(|row| Some(row.key()) == self.chosen);
        (rows, index.unwrap_or(0))
    }
}

fn rows_of(sample: &Sample) -> impl Iterator<Item = Row<'_>> {
    rows::by_card(sample).into_iter().flat_map(|(_, rows)| rows)
}
