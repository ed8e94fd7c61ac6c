//! Which other GPUs may touch each card's pages.
//!
//! The driver keeps that for each mapping, so every new one must be told. Access only ever widens.

use std::collections::{BTreeMap, BTreeSet};

use crate::backend::Outcome;
use crate::sync::{Rank, RwLock};

/// By the card's ordinal. A program may ask before the card is first used.
static PEERS: RwLock<BTreeMap<i32, BTreeSet<i32>>> = RwLock::new(Rank::Leaf, BTreeMap::new());

pub(crate) fn of(device: i32) -> BTreeSet<i32> {
    PEERS.read().get(&device).cloned().unwrap_or_default()
}

/// Opens the later mappings of `device` to `peer`, and has `open_earlier` see to the rest.
pub(crate) fn admit(device: i32, peer: i32, open_earlier: impl FnOnce() -> Outcome) -> Outcome {
    let is_new = PEERS.write().entry(device).or_default().insert(peer);
    open_earlier().inspect_err(|_| {
        // A peer that the driver refuses would make every later mapping fail too.
        if is_new {
            PEERS.write().entry(device).or_default().remove(&peer);
        }
    })
}
