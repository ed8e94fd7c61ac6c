//! What tests and allocators say to the simulator itself. None of it counts as a driver call.

use std::ffi::{OsStr, c_void};
use std::os::unix::ffi::OsStrExt;

use super::driver_status;
use super::pointers::{In, Out, Text};
use crate::Result;
use crate::call::{self, Call};
use crate::model::calls::Failure;
use crate::model::memo;
use crate::model::work::{Job, Touch};
use crate::protocol::{Code, Request, Settings, base_name};
use crate::support::table::Handle;

/// Takes the values of the two environment variables. Returns whether they took effect.
#[unsafe(no_mangle)]
unsafe extern "C" fn tallow_sim_configure(settings: Text, journal: Text) -> bool {
    let (Ok(text), Ok(journal)) = (settings.get(), journal.bytes()) else {
        return false;
    };
    Settings::decode(&text, OsStr::from_bytes(journal).into()).is_ok_and(call::configure)
}

#[unsafe(no_mangle)]
extern "C" fn tallow_sim_watches_blocks() -> i32 {
    Call::unless_forked()
        .is_some_and(|call| call.settings.watch_blocks)
        .into()
}

#[unsafe(no_mangle)]
extern "C" fn tallow_sim_block_begin(address: u64, bytes: u64) {
    if let Some(mut call) = Call::unless_forked().filter(|_| bytes > 0) {
        call.begin_block(address, bytes, false);
    }
}

/// For a block of a pool that graphs share. They may replay over such blocks, and over no other.
#[unsafe(no_mangle)]
extern "C" fn tallow_sim_shared_block_begin(address: u64, bytes: u64) {
    if let Some(mut call) = Call::unless_forked().filter(|_| bytes > 0) {
        call.begin_block(address, bytes, true);
    }
}

#[unsafe(no_mangle)]
extern "C" fn tallow_sim_block_end(address: u64) {
    if let Some(mut call) = Call::unless_forked() {
        call.end_block(address);
    }
}

/// Says that a block which has just begun holds the program's bytes already.
#[unsafe(no_mangle)]
extern "C" fn tallow_sim_block_filled(address: u64) {
    if let Some(mut call) = Call::unless_forked() {
        call.note_filled(address);
    }
}

/// Says that only copies will touch the memory which was registered at `address`.
#[unsafe(no_mangle)]
extern "C" fn tallow_sim_store(address: u64) {
    if let Some(mut call) = Call::unless_forked() {
        call.note_store(address);
    }
}

/// Names the owner of a block that has just begun, in `length` bytes of text.
#[unsafe(no_mangle)]
unsafe extern "C" fn tallow_sim_block_owner(address: u64, bytes: u64, name: In<u8>, length: usize) {
    if let (Some(mut call), Ok(name)) = (Call::unless_forked(), name.slice(length)) {
        // The journal has a line for each message.
        let name = String::from_utf8_lossy(name).replace(char::is_control, " ");
        call.owners
            .set(address..address.saturating_add(bytes), name);
    }
}

/// The driver has just refused the allocator a call, which is no refusal of the program's.
#[unsafe(no_mangle)]
extern "C" fn tallow_sim_refusal_caught() {
    if let Some(mut call) = Call::unless_forked() {
        call.journal.withdraw();
    }
}

/// The allocator has refused the program a call.
#[unsafe(no_mangle)]
extern "C" fn tallow_sim_block_refused() {
    if let Some(mut call) = Call::unless_forked() {
        call.journal.confirm(None);
    }
}

/// The same where it knows what the call asked for.
#[unsafe(no_mangle)]
extern "C" fn tallow_sim_bytes_refused(card: usize, bytes: u64) {
    if let Some(mut call) = Call::unless_forked() {
        let request = call.cards.get(card).map(|card| (card.number, bytes));
        call.journal.confirm(request);
    }
}

/// Queues a kernel with these pointers. If `tick` is not null, it is held until that is released.
#[unsafe(no_mangle)]
unsafe extern "C" fn tallow_sim_kernel(
    stream: Handle,
    pointers: In<u64>,
    count: usize,
    tick: Out<u64>,
) -> u32 {
    let launch = || -> Result {
        let mut call = Call::unless_forked().ok_or(Code::NOT_INITIALIZED)?;
        let touches = pointers.slice(count)?.iter().copied().map(Touch::pointer);
        let key = call.operate(stream)?;
        let stamp = call.submit_to(key, Job::kernel(touches.collect()), !tick.is_null());
        tick.offer(stamp.map_or(0, |stamp| stamp.tick));
        Ok(())
    };
    launch().map_or_else(driver_status, |()| 0)
}

/// Fails the `nth` call from now, or every one for zero, of the function `name`, or of any for
/// null.
#[unsafe(no_mangle)]
unsafe extern "C" fn tallow_sim_fail(name: Text, nth: u64, code: Code) {
    let Some(mut call) = Call::unless_forked() else {
        return;
    };
    call.calls.failures.push(Failure {
        name: name.get().ok().map(|name| base_name(&name).to_owned()),
        countdown: (nth > 0).then_some(nth),
        code,
    });
    memo::void_all();
}

/// Hands `receive` the journal that the process would leave if it exited now.
#[unsafe(no_mangle)]
unsafe extern "C" fn tallow_sim_snapshot(
    receive: unsafe extern "C" fn(*mut c_void, *const u8, usize),
    data: *mut c_void,
) {
    let text = Call::unless_forked()
        .map(|call| call.snapshot())
        .unwrap_or_default();
    // SAFETY: the caller vouches that `receive` takes `data` and any text.
    unsafe { receive(data, text.as_ptr(), text.len()) }
}

/// Returns `u64::MAX` if the request names a card that is not there.
#[unsafe(no_mangle)]
extern "C" fn tallow_sim_control(request: Request, first: u64, second: u64) -> u64 {
    let answer =
        Call::unless_forked().and_then(|mut call| control(&mut call, request, first, second));
    answer.unwrap_or(u64::MAX)
}

fn control(call: &mut Call, request: Request, first: u64, second: u64) -> Option<u64> {
    let card = first as usize;
    match request {
        Request::UsedBytes => return Some(call.cards.get(card)?.used),
        Request::PeakBytes => return Some(call.cards.get(card)?.peak),
        Request::Mappings => return Some(call.mappings),
        Request::Handles => return Some(call.pages() as u64),
        Request::ReservedAddresses => return Some(call.reservations.values().sum()),
        Request::Events => return Some(call.events.len() as u64),
        Request::IsMapped => return Some(call.region_at(first).is_some().into()),
        Request::BlockedThreads => return Some(call.blocked_threads()),
        Request::LaunchesAreOver => {
            let mut launches = call.launches.stamps().iter();
            return Some(launches.all(|&last| call.timelines.is_known(last)).into());
        }
        Request::DriverNanoseconds => {
            return Some((call.calls.modelled_microseconds * 1e3).round() as u64);
        }
        Request::HostWaits => return Some(call.calls.host_waits),
        Request::BytesUploaded => return Some(call.calls.bytes_uploaded),
        Request::InjectedFailures => return Some(call.calls.injected),
        Request::ResetPeaks => call.cards.iter_mut().for_each(|card| card.peak = card.used),
        Request::SetForeignBytes => call.cards.get_mut(card)?.foreign = second,
        Request::ClearFailures => call.calls.failures.clear(),
        Request::ClearViolations => call.journal.clear_violations(),
        Request::Release => call.release(first),
        Request::Finish => call.finish(),
        Request::Fault => call.fault(),
        Request::ShutDown => call.shut_down(),
    }
    Some(0)
}
