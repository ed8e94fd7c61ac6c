//! Live and reserved bytes over a run, thinned to one sample every pixel or two.

use serde::Serialize;

use super::groups::{COLOURS, Groups};
use crate::trace::{Action, Event, Level, Trace};

const SAMPLES: u64 = 720;

/// The most that was live, and the most that was reserved, in a stretch of the run. Keeping the
/// highest point of each stretch means that no spike is lost, however short.
#[derive(Clone, Copy, Default, Serialize)]
pub struct Sample {
    /// By colour.
    live: [u64; COLOURS],
    reserved: u64,
}

impl Sample {
    fn raise_to(&mut self, other: &Self) {
        if other.live.iter().sum::<u64>() > self.live.iter().sum() {
            self.live = other.live;
        }
        self.reserved = self.reserved.max(other.reserved);
    }
}

/// Cuts the run into equal stretches of `position`, which rises from 0 to `length`.
pub fn sample(
    trace: &Trace,
    groups: &Groups<'_>,
    length: u64,
    position: impl Fn(&Event, Level) -> u64,
) -> Vec<Sample> {
    let count = SAMPLES.min(length);
    let mut samples: Vec<Sample> = Vec::new();
    let mut now = Sample::default();
    for (event, level) in trace.levels() {
        let before = now;
        now.reserved = level.reserved;
        match event.action {
            Action::Allocate(block) => {
                now.live[groups.colour(trace.block(block))] += trace.block(block).bytes
            }
            Action::Free { block, .. } => {
                now.live[groups.colour(trace.block(block))] -= trace.block(block).bytes
            }
            _ => {}
        }
        let index = stretch(position(event, level), length, count);
        if index < samples.len() {
            samples[index].raise_to(&now);
        } else {
            // Nothing changed in the stretches that had no event.
            samples.resize(index, before);
            samples.push(now);
        }
    }
    samples
}

/// Which of `count` equal stretches of `1..=length` holds `position`.
pub fn stretch(position: u64, length: u64, count: u64) -> usize {
    (u128::from(position.saturating_sub(1)) * u128::from(count) / u128::from(length)) as usize
}
