//! What a process does when another asks it something. It runs on threads of tallow's own.

mod describe;
mod json;

use json::{Json, object};

use crate::backend::Outcome;
use crate::card::Card;
use crate::channel::{Answer, Request};
use crate::order::Wait;
use crate::report::{late_recording, refusals};
use crate::runtime::{self, Gpus, Holding, Runtime};
use crate::{Error, stacks};
use describe::Detail;

/// Of the program's name, which a neighbour shows in one line.
const MAX_NAME_BYTES: usize = 64;

pub(crate) fn answer(request: Request) -> Answer {
    let (Some(runtime), Some(gpus)) = (Runtime::if_open(), runtime::enabled()) else {
        return Err("tallow is off".into());
    };
    let process = |detail| describe::process(gpus, program(), detail);
    let json = match request {
        Request::Ping => true.into(),
        Request::Status => process(Detail::Brief),
        Request::Snapshot => process(Detail::Full),
        Request::LastOutOfMemory => refusals::newest().map(describe::refusal).into(),
        Request::Backtraces(backtraces) => {
            let before = stacks::backtraces();
            runtime.set_backtraces(backtraces);
            object! { before: before.to_string() }
        }
        Request::Trim { device, keep } => change_cards(runtime, gpus, device, |card| {
            card.empty_waiting(None, keep, Wait::WhileProgressing)
        })?,
        Request::Limit { device, limit } => change_cards(runtime, gpus, device, |card| {
            card.set_limit(limit, Wait::WhileProgressing)
        })?,
        Request::StartRecording {
            max_bytes,
            ring,
            path,
        } => describe::recording(late_recording::start(
            runtime, gpus, &path, max_bytes, ring,
        )?),
        Request::StopRecording => describe::recording(late_recording::stop()?),
        Request::WriteRecordings => (late_recording::write_all()?.into_iter())
            .map(describe::recording)
            .collect(),
        Request::Holding { card } => {
            let card = card_with_id(gpus, card)?;
            return Ok(holding(card, gpus.bytes_to_keep(card)).to_string());
        }
        Request::MakeRoom { card, bytes } => {
            let card = card_with_id(gpus, card)?;
            let make_room = || card.make_room(bytes, gpus.bytes_to_keep(card));
            return Ok(runtime.on_behalf_of(card, make_room).to_string());
        }
    };
    Ok(json.into())
}

/// Runs `change`, which returns the bytes that it has released, on one card or on all.
fn change_cards(
    runtime: &Runtime,
    gpus: &Gpus,
    device: Option<usize>,
    change: impl Fn(&Card) -> Outcome<u64>,
) -> Result<Json, String> {
    if gpus.config().observe_only {
        return Err("tallow only observes it, and so has no cache and no limit there".into());
    }
    let is_meant = |card: &&Card| device.is_none_or(|device| device == card.ordinal());
    let cards: Vec<_> = gpus.cards().filter(is_meant).collect();
    if let (Some(device), []) = (device, &cards[..]) {
        return Err(format!("it does not use GPU {device}"));
    }
    let changed = cards.into_iter().map(|card| {
        let released = runtime.on_behalf_of(card, || change(card));
        Ok(object! {
            ordinal: card.ordinal() as u64,
            released: released.map_err(|status| Error::from(status).to_string())?,
            reserved: card.lanes().reserved(None),
            direct: card.supply().limit().external(),
            limit: describe::limit(card.supply().limit().bytes()),
        })
    });
    changed.collect()
}

fn card_with_id(gpus: &Gpus, id: u128) -> Result<&Card, String> {
    let has_id = |card: &&Card| gpus.driver().device_id(card.ordinal() as i32) == Ok(id);
    (gpus.cards().find(has_id)).ok_or_else(|| "it does not use that card".into())
}

fn holding(card: &Card, kept: u64) -> Holding {
    let live = card.stats(None).allocated;
    Holding {
        // A process that only observes has live blocks and no pages.
        bytes: card.supply().taken().max(live.current),
        spare: card.spare(kept),
        program: program(),
    }
}

fn program() -> String {
    let path = std::path::PathBuf::from(std::env::args_os().next().unwrap_or_default());
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    name[..name.floor_char_boundary(MAX_NAME_BYTES)].to_owned()
}
