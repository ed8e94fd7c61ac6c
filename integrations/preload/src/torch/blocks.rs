//! PyTorch's blocks, and the streams that use each.
//!
//! A block that several streams have used must not be reused until all have passed its free. None
//! of them may be made to wait for that, or the program could deadlock. So each gets an event, and
//! a later call frees the block once those have finished.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::{Arc, Mutex};

use super::driver::{self, Capture, Event, OUT_OF_MEMORY, Outcome, Stream, locked};

/// No driver call is made under this lock.
static BLOCKS: Mutex<Blocks> = Mutex::new(Blocks {
    live: BTreeMap::new(),
    without_events: Vec::new(),
    pending: BTreeMap::new(),
});

struct Blocks {
    /// By address.
    live: BTreeMap<u64, Users>,
    /// Frees that can have no events until a capture has ended, with their addresses.
    without_events: Vec<(u64, Users)>,
    /// The frees of the same users finish in order, so only the first of each queue is polled.
    pending: BTreeMap<Users, VecDeque<Arc<PendingFree>>>,
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
struct Users {
    /// The stream that the block was allocated for.
    owner: Stream,
    others: BTreeSet<Stream>,
}

struct PendingFree {
    address: u64,
    /// One on each user.
    events: Vec<Event>,
}

impl Users {
    /// What all the streams are doing, or `Blocked` if they differ.
    fn capture(&self) -> Outcome<Capture> {
        let capture = self.owner.capture()?;
        for other in &self.others {
            if other.capture()? != capture {
                return Ok(Capture::Blocked);
            }
        }
        Ok(capture)
    }
}

pub fn allocate(bytes: usize, owner: Stream) -> Outcome<u64> {
    collect();
    let address = owner.allocate(bytes).or_else(|status| {
        if status != OUT_OF_MEMORY || !wait_and_collect(owner.device()) {
            return Err(status);
        }
        owner.allocate(bytes)
    })?;
    if address != 0 {
        let others = BTreeSet::new();
        (locked(&BLOCKS).live).insert(address, Users { owner, others });
    }
    Ok(address)
}

/// Ignores memory that is not this allocator's, as PyTorch's own does.
///
/// # Safety
///
/// `handle` must be a stream until the block is freed.
pub unsafe fn record_stream(address: u64, handle: usize) {
    // PyTorch does not say whose default stream it means, so every device's counts.
    let every_device = (handle == 0).then(driver::devices);
    if let Some(users) = locked(&BLOCKS).live.get_mut(&address) {
        let devices = every_device.unwrap_or_else(|| vec![users.owner.device()]);
        // SAFETY: the caller vouches for the handle.
        let streams = devices
            .into_iter()
            .map(|device| unsafe { Stream::new(device, handle) });
        (users.others).extend(streams.filter(|&stream| stream != users.owner));
    }
}

/// # Safety
///
/// The caller must give up the block, which was allocated for `owner`.
pub unsafe fn free(address: u64, owner: Stream) {
    let users = locked(&BLOCKS).live.remove(&address);
    let outcome = match users.filter(|users| !users.others.is_empty()) {
        // SAFETY: no other stream has used it.
        None => unsafe { owner.free(address) },
        Some(users) => users.capture().and_then(|capture| match capture {
            // A graph must free its own memory, and there a wait is only an edge.
            Capture::Active(_) => {
                (users.others.iter()).try_for_each(|other| owner.wait_for(&other.record()?))?;
                // SAFETY: the owner is now behind every user.
                unsafe { owner.free(address) }
            }
            capture => put_off(address, users, capture),
        }),
    };
    log_failure(address, outcome);
    collect();
}

/// Waits for the frees, as PyTorch's own allocators do, and gives idle memory back to the driver.
pub fn empty_cache() {
    collect();
    for device in driver::devices() {
        wait_and_collect(device);
        if let Err(status) = driver::trim(device) {
            log::warn!("the cache of GPU {device} cannot be emptied: CUDA error {status}");
        }
    }
}

/// An event on a capturing stream would say nothing of the work that was queued before the capture.
fn put_off(address: u64, users: Users, capture: Capture) -> Outcome {
    if capture != Capture::None {
        locked(&BLOCKS).without_events.push((address, users));
        return Ok(());
    }
    let streams = users.others.iter().chain([&users.owner]);
    let events = streams
        .map(|stream| stream.record())
        .collect::<Outcome<_>>()?;
    let free = Arc::new(PendingFree { address, events });
    locked(&BLOCKS)
        .pending
        .entry(users)
        .or_default()
        .push_back(free);
    Ok(())
}

/// Frees the blocks whose users have all passed the free.
fn collect() {
    let without_events = std::mem::take(&mut locked(&BLOCKS).without_events);
    for (address, users) in without_events {
        let capture = users.capture();
        log_failure(
            address,
            capture.and_then(|capture| put_off(address, users, capture)),
        );
    }
    let queues: Vec<_> = locked(&BLOCKS).pending.keys().cloned().collect();
    for users in queues {
        while let Some(free) = first_pending(&users)
            && free.events.iter().all(Event::has_finished)
        {
            if remove_first(&users, &free) {
                // SAFETY: all work on the block has finished, and only this thread has removed it.
                let outcome = unsafe { driver::free_unused(users.owner.device(), free.address) };
                log_failure(free.address, outcome);
            }
        }
    }
}

fn first_pending(users: &Users) -> Option<Arc<PendingFree>> {
    locked(&BLOCKS).pending.get(users)?.front().cloned()
}

/// False if another thread has removed it already.
fn remove_first(users: &Users, free: &Arc<PendingFree>) -> bool {
    let pending = &mut locked(&BLOCKS).pending;
    let Some(queue) = pending.get_mut(users) else {
        return false;
    };
    let removed = queue.pop_front_if(|first| Arc::ptr_eq(first, free));
    if queue.is_empty() {
        pending.remove(users);
    }
    removed.is_some()
}

/// Says whether the device had any pending free.
fn wait_and_collect(device: i32) -> bool {
    let frees: Vec<_> = (locked(&BLOCKS).pending.iter())
        .filter(|(users, _)| users.owner.device() == device)
        .flat_map(|(_, queue)| queue.iter().cloned())
        .collect();
    for free in &frees {
        log_failure(
            free.address,
            free.events.iter().try_for_each(Event::synchronize),
        );
    }
    collect();
    !frees.is_empty()
}

fn log_failure(address: u64, outcome: Outcome) {
    if let Err(status) = outcome {
        // Tensors that outlive the driver end here, at every exit.
        log::debug!("PyTorch cannot free {address:#x}: CUDA error {status}");
    }
}
