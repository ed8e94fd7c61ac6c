//! Gives a trace the addresses and pages of a replay of it.

use anyhow::{Context, Result};

use super::{Action, Event, Trace};

impl Trace {
    /// `replayed` is a recording of the same allocations and frees, but for those of no bytes.
    pub fn adopt_layout(&mut self, replayed: &Trace) -> Result<()> {
        let mut theirs = replayed.events.iter();
        let mut events = Vec::with_capacity(self.events.len().max(replayed.events.len()));
        for event in &self.events {
            if let Action::Allocate(id) | Action::Free { block: id, .. } = event.action
                && let block = &mut self.blocks[id as usize]
                && block.bytes > 0
            {
                let twin = loop {
                    let action = theirs.next().map(|their_event| their_event.action);
                    match action.context("the replay ended early")? {
                        Action::Allocate(id) | Action::Free { block: id, .. } => {
                            break replayed.block(id);
                        }
                        action @ (Action::Map { .. } | Action::Unmap { .. }) => {
                            events.push(Event { action, ..*event })
                        }
                        Action::Wait { .. } | Action::OutOfMemory { .. } => {}
                    }
                };
                block.address = twin.address;
            }
            events.push(*event);
        }
        self.events = events;
        // In the replay every block has a history.
        self.inherited = 0;
        Ok(())
    }
}
