//! Which other GPUs may touch each card's pages.
//!
//! The driver keeps that for each mapping, so every new one must be told. Access only ever widens.

#![allow(unsafe_code)]

use std::collections::{BTreeMap, BTreeSet};

use super::{Driver, output};
use crate::backend::Outcome;
use crate::sync::RwLock;

/// By the card's ordinal. A program may ask before the card is first used.
static PEERS: RwLock<BTreeMap<i32, BTreeSet<i32>>> = RwLock::new(BTreeMap::new());

pub(super) fn of(device: i32) -> BTreeSet<i32> {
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

/// Admits every GPU that can reach `device`, which has no mappings yet.
pub(crate) fn admit_all(driver: &Driver, device: i32) -> Outcome {
    for peer in (0..driver.device_count()? as i32).filter(|&peer| peer != device) {
        // SAFETY: the call writes only to its output.
        if output(|out| unsafe { driver.cuDeviceCanAccessPeer(out, peer, device) })? != 0 {
            admit(device, peer, || Ok(()))?;
        }
    }
    Ok(())
}
