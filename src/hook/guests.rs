//! Memory that a framework frees as if it had allocated it, although it belongs to an arena.

#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::sync::Arc;

use super::{runtime, streams};
use crate::backend::Outcome;
use crate::backend::cuda::LEGACY_STREAM;
use crate::pool::{Ticket, Timeline};
use crate::sync::Mutex;

/// By address.
static GUESTS: Mutex<BTreeMap<u64, Guest>> = Mutex::new(BTreeMap::new());

struct Guest {
    device: i32,
    users: Vec<Arc<Timeline>>,
    leave: Box<dyn FnOnce(Vec<Ticket>) + Send>,
}

/// Has the next free of `address` call `leave`, with the work that may still use the memory.
///
/// # Safety
///
/// `stream` must be a valid stream, and `address` one that nobody else will free.
pub(crate) unsafe fn admit(
    address: u64,
    device: usize,
    stream: usize,
    leave: impl FnOnce(Vec<Ticket>) + Send + 'static,
) -> Outcome {
    let (device, stream) = (device as i32, stream.max(LEGACY_STREAM));
    let guest = Guest {
        device,
        // SAFETY: the caller vouches for the stream.
        users: unsafe { streams::users(runtime::driver()?, stream, device) }?,
        leave: Box::new(leave),
    };
    GUESTS.lock().insert(address, guest);
    Ok(())
}

pub(super) fn has(address: u64) -> bool {
    GUESTS.lock().contains_key(&address)
}

/// `None` if `address` is no guest's. A free without a stream comes after the work has ended.
///
/// # Safety
///
/// `stream` must be a valid stream.
pub(super) unsafe fn free(address: u64, stream: Option<usize>) -> Option<Outcome> {
    let mut guest = GUESTS.lock().remove(&address)?;
    let mut freeing = Vec::new();
    if let Some(stream) = stream {
        // SAFETY: the caller vouches for the stream.
        let find = |driver| unsafe { streams::users(driver, stream, guest.device) };
        match runtime::driver().and_then(find) {
            Ok(users) => freeing = users,
            Err(status) => {
                // Nothing would tell when its room is safe to use again.
                GUESTS.lock().insert(address, guest);
                return Some(Err(status));
            }
        }
    }
    guest.users.extend(freeing.iter().cloned());
    guest.users.sort_by_key(|stream| stream.id());
    guest.users.dedup_by_key(|stream| stream.id());
    let mut work: Vec<_> = guest.users.iter().map(Timeline::ticket).collect();
    // A fence made now covers nothing that the room need not wait for.
    freeing.iter().for_each(|stream| stream.fence());
    work.retain(|ticket| !ticket.poll());
    (guest.leave)(work);
    Some(Ok(()))
}
