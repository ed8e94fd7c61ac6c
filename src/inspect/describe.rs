//! The process's state as JSON, for the `tallow` program.

use std::sync::Arc;
use std::time::Duration;

use super::json::{Json, object};
use crate::books::Pool;
use crate::card::Card;
use crate::channel::own_token;
use crate::report::{Neighbour, RecordingState, late_recording, pools};
use crate::runtime::Gpus;
use crate::{OutOfMemory, Owner, Site, Snapshot, Stats, stacks};

/// Of owners, and of pools, in a brief description.
const LARGEST: usize = 16;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Detail {
    Brief,
    Full,
}

pub(super) fn process(gpus: &Gpus, name: String, detail: Detail) -> Json {
    object! {
        instance: format!("{:016x}", own_token()),
        name: name,
        version: env!("CARGO_PKG_VERSION"),
        observe_only: gpus.config().observe_only,
        backtraces: stacks::backtraces().to_string(),
        recordings: Json::from_iter(late_recording::all().into_iter().map(recording)),
        devices: Json::from_iter(gpus.cards().map(|card| device(gpus, card, detail))),
    }
}

/// It needs no context, so that looking never starts one.
fn device(gpus: &Gpus, card: &Card, detail: Detail) -> Json {
    let Snapshot {
        stats,
        breakdown,
        mut owners,
    } = Snapshot::of(card);
    let mut pools = pools::on(card);
    if detail == Detail::Brief {
        pools.truncate(LARGEST);
        owners.truncate(LARGEST);
        owners.iter_mut().for_each(|owner| owner.sites.clear());
    }
    let (driver, ordinal) = (gpus.driver(), card.ordinal() as i32);
    object! {
        ordinal: ordinal as u64,
        card: gpus.card_identity(ordinal).unwrap_or_default(),
        name: driver.device_name(ordinal).unwrap_or_default(),
        total: card.properties().capacity,
        limit: limit(card.supply().limit().bytes()),
        requested: stats.requested.current,
        allocated: stats.allocated.current,
        reserved: stats.reserved.current,
        cached: stats.cached.current,
        idle: breakdown.idle,
        waiting: breakdown.waiting,
        stranded: breakdown.stranded,
        direct: card.supply().limit().external(),
        peak_allocated: stats.allocated.peak,
        peak_reserved: stats.reserved.peak,
        hits: stats.reuse.hits,
        misses: stats.reuse.misses,
        failures: stats.failures,
        pools: Json::from_iter(pools.iter().map(pool)),
        owners: Json::from_iter(owners.iter().map(owner)),
    }
}

fn pool((pool, stats): &(Arc<Pool>, Stats)) -> Json {
    object! {
        name: pool.name(),
        allocated: stats.allocated.current,
        reserved: stats.reserved.current,
        limit: limit(pool.limit()),
    }
}

fn owner(owner: &Owner) -> Json {
    let site = |site: &Site| {
        let frames = Json::from_iter(site.frames.iter().map(String::as_str));
        object! { frames: frames, blocks: site.blocks, bytes: site.bytes }
    };
    object! {
        label: owner.label.as_deref(),
        function: owner.function.as_deref(),
        pool: owner.pool.as_deref(),
        blocks: owner.blocks,
        bytes: owner.bytes,
        is_estimate: owner.is_estimate,
        sites: Json::from_iter(owner.sites.iter().map(site)),
    }
}

pub(super) fn refusal((report, age): (OutOfMemory, Duration)) -> Json {
    let neighbour = |one: &Neighbour| {
        object! { pid: u64::from(one.pid), name: one.name.as_deref(), bytes: one.bytes }
    };
    object! {
        seconds_ago: age.as_secs(),
        device: report.device as u64,
        requested: report.requested,
        available: report.available,
        pool: report.pool.as_str(),
        label: report.label.as_deref(),
        owners: Json::from_iter(report.owners.iter().map(owner)),
        neighbours: Json::from_iter(report.neighbours.iter().map(neighbour)),
        text: report.to_string(),
    }
}

pub(super) fn recording(state: RecordingState) -> Json {
    object! {
        path: state.path.to_string_lossy().into_owned(),
        is_ring: state.is_ring,
        ended: state.ended,
    }
}

pub(super) fn limit(bytes: u64) -> Option<u64> {
    (bytes != u64::MAX).then_some(bytes)
}
