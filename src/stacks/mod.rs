//! The call stacks behind blocks, while backtraces are switched on.
//!
//! A block has one number to say whose it is: its *tag*. Mostly that is just its label. The tag of a
//! block with a stack is a place in a table, so its free has nothing to forget, and the stack is
//! walked before any lock is taken.

mod own_code;
mod sampler;
mod stack;

use std::collections::HashMap;
use std::sync::{Arc, LazyLock};

pub use own_code::is_own_code;
pub(crate) use sampler::{backtraces, set_backtraces};
pub(crate) use stack::{Stack, function_of, load_names};

use crate::sync::{Mutex, Rank};

/// Set in a tag whose other bits are a place in the table.
const SAMPLED: u32 = 1 << 31;
/// Set beside the label of a block that might have been sampled, and was not.
const PASSED_OVER: u32 = 1 << 30;
/// A sample is never forgotten, and recursion can make new stacks without end.
const MAX_SAMPLES: usize = 1 << 17;

static TABLE: LazyLock<Mutex<Table>> = LazyLock::new(|| Mutex::new(Rank::Leaf, Table::default()));

/// What a tag stands for.
#[derive(Clone)]
pub(crate) struct Origin {
    pub(crate) label: u32,
    pub(crate) call: Call,
}

/// What is known of the call that allocated a block.
#[derive(Clone)]
pub(crate) enum Call {
    /// Backtraces were off.
    Unknown,
    /// The samples stand for it.
    PassedOver,
    /// Each byte had one chance in `interval` to be sampled, so a smaller block stands for so many.
    Sampled { stack: Arc<Stack>, interval: u64 },
}

#[derive(Default)]
struct Table {
    stacks: HashMap<Arc<[usize]>, Arc<Stack>>,
    origins: Vec<Origin>,
    /// By label, stack and interval.
    tags: HashMap<(u32, usize, u64), u32>,
}

/// The tag for a block of `bytes` that this thread is about to allocate under `label`.
pub(crate) fn tag(label: u32, bytes: u64) -> u32 {
    if !sampler::is_on() {
        return label;
    }
    let sample = |interval| {
        let addresses = stack::walk();
        TABLE.lock().tag(label, &addresses, interval)
    };
    (sampler::now_and_then(bytes, sample).flatten()).unwrap_or(label | PASSED_OVER)
}

impl Origin {
    pub(crate) fn of(tag: u32) -> Self {
        let call = match tag {
            SAMPLED.. => return TABLE.lock().origins[(tag - SAMPLED) as usize].clone(),
            PASSED_OVER.. => Call::PassedOver,
            _ => Call::Unknown,
        };
        let label = tag & !PASSED_OVER;
        Self { label, call }
    }

    pub(crate) fn stack(&self) -> Option<&Arc<Stack>> {
        match &self.call {
            Call::Sampled { stack, .. } => Some(stack),
            Call::Unknown | Call::PassedOver => None,
        }
    }
}

impl Table {
    /// `None` if it would be a new one, and the table is full.
    fn tag(&mut self, label: u32, addresses: &[usize], interval: u64) -> Option<u32> {
        let known = self.stacks.get(addresses).cloned();
        let id = known.as_ref().map_or(self.stacks.len(), |stack| stack.id());
        if let Some(&tag) = self.tags.get(&(label, id, interval)) {
            return Some(tag);
        } else if self.origins.len() == MAX_SAMPLES {
            return None;
        }
        let stack = known.unwrap_or_else(|| {
            let addresses = Arc::from(addresses);
            let stack = Arc::new(Stack::new(id, Arc::clone(&addresses)));
            self.stacks.insert(addresses, Arc::clone(&stack));
            stack
        });
        let tag = SAMPLED + self.origins.len() as u32;
        let call = Call::Sampled { stack, interval };
        self.origins.push(Origin { label, call });
        self.tags.insert((label, id, interval), tag);
        Some(tag)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_full_table_still_knows_its_old_samples() {
        let mut table = Table::default();
        let first = table.tag(7, &[1, 2], 1);
        assert_ne!(table.tag(8, &[1, 2], 1), first);
        let added = (3..).map_while(|address| table.tag(7, &[address], 1));
        assert_eq!(added.count(), MAX_SAMPLES - 2);
        assert_eq!(table.tag(7, &[1, 2], 1), first);
    }
}
