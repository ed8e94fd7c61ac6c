//! The driver's own stream-ordered allocator.
//!
//! It is an ideal pool: it grows in steps, never fragments and never waits for a free, so a real
//! driver's pool reserves at least as much.

use super::Driver;
use super::card::{GRANULARITY, round_up};
use super::memory::{ALIGNMENT, Origin};
use crate::protocol::layout::{Access, Location, PoolProperties};
use crate::protocol::{Code, MIB, Quirk};
use crate::support::clock::Stamp;
use crate::support::table::Handle;
use crate::{Result, require, valid};

const STEP: u64 = 32 * MIB;
/// Attributes up to this one are switches held in an `int`; the rest are 64 bits wide.
pub const LAST_SWITCH: u32 = 3;

#[derive(Default)]
pub struct Pool {
    card: usize,
    /// The cards that may touch the pool's memory, as bits.
    pub access: u64,
    switches: [u64; 3],
    threshold: u64,
    reserved: u64,
    reserved_peak: u64,
    pub used: u64,
    used_peak: u64,
    /// For each stream, its last free and the bytes of frees that the host has not seen finish.
    unseen: Vec<(Stamp, u64)>,
    is_destroyed: bool,
}

impl Pool {
    pub fn new(card: usize) -> Self {
        Self {
            card,
            access: 1 << card,
            switches: [1; 3],
            ..Self::default()
        }
    }
}

impl Driver {
    pub fn require_pools(&self) -> Result {
        require(!self.has(Quirk::NoPools), Code::NOT_SUPPORTED)
    }

    fn pool(&mut self, pool: Handle) -> Result<&mut Pool> {
        self.require_pools()?;
        let pool = self.pools.get_mut(pool).filter(|pool| !pool.is_destroyed);
        pool.ok_or(Code::INVALID_VALUE)
    }

    pub fn create_pool(&mut self, properties: PoolProperties) -> Result<Handle> {
        self.require_pools()?;
        valid(properties.kind == 1 && properties.location.kind == Location::DEVICE)?;
        let card = self.card(properties.location.id)?;
        Ok(self.pools.insert(Pool::new(card)))
    }

    /// The pool's memory goes back as its remaining allocations are freed.
    pub fn destroy_pool(&mut self, handle: Handle) -> Result {
        let card = self.pool(handle)?.card;
        let card = &mut self.cards[card];
        valid(handle != card.default_pool)?;
        if card.current_pool == handle {
            card.current_pool = card.default_pool;
        }
        self.pools[handle].is_destroyed = true;
        self.pools[handle].threshold = 0;
        self.release_above(handle, 0);
        Ok(())
    }

    pub fn set_current_pool(&mut self, device: i32, pool: Handle) -> Result {
        let card = self.card(device)?;
        valid(self.pool(pool)?.card == card)?;
        self.cards[card].current_pool = pool;
        Ok(())
    }

    /// Allocates from `pool`, or from the current pool of the stream's card.
    pub fn allocate_async(
        &mut self,
        bytes: u64,
        pool: Option<Handle>,
        stream: Handle,
    ) -> Result<u64> {
        self.require_pools()?;
        let key = self.operate(stream)?;
        let pool = pool.unwrap_or(self.cards[self.card_of(key)].current_pool);
        let &mut Pool {
            card,
            used,
            reserved,
            ..
        } = self.pool(pool)?;
        if bytes == 0 {
            return Ok(0);
        }
        let bytes = round_up(bytes, ALIGNMENT);
        if self.streams[key].capture.is_some() {
            return self.capture_allocation(key, bytes, card);
        }
        self.refuse_unsafe_call()?;

        let used = used.saturating_add(bytes);
        if used > reserved {
            let room = reserved + self.free_bytes(card);
            let step = if round_up(used, STEP) <= room {
                STEP
            } else {
                GRANULARITY
            };
            self.resize(card, reserved, round_up(used, step))?;
            self.pools[pool].reserved = round_up(used, step);
        }
        let allocated = self.enqueue(key, None, false);
        let address = self.place(bytes, card, Origin::Pooled { pool, allocated })?;
        let pool = &mut self.pools[pool];
        pool.used = used;
        pool.used_peak = pool.used_peak.max(used);
        pool.reserved_peak = pool.reserved_peak.max(pool.reserved);
        Ok(address)
    }

    pub fn free_async(&mut self, address: u64, stream: Handle) -> Result {
        self.require_pools()?;
        let key = self.operate(stream)?;
        if address == 0 {
            return Ok(());
        }
        if self.streams[key].capture.is_some() {
            return self.capture_free(key, address);
        }
        self.refuse_unsafe_call()?;
        let origin = self.origin(address)?;
        valid(!matches!(origin, Origin::Pinned { .. }))?;
        require(
            !matches!(origin, Origin::Managed { .. }),
            Code::NOT_SUPPORTED,
        )?;
        let bytes = self.regions[&address].end - address;
        let timeline = self.streams[key].timeline;
        self.free(address, |driver, stamp| {
            driver.timelines.is_behind(timeline, stamp)
        })?;

        let freed = self.enqueue(key, None, false);
        if let Origin::Pooled { pool, .. } = origin {
            let unseen = &mut self.pools[pool].unseen;
            unseen.retain(|&(stamp, _)| !self.timelines.is_known(stamp));
            match unseen.iter_mut().find(|(s, _)| s.timeline == timeline) {
                Some(own) => *own = (freed, own.1.saturating_add(bytes)),
                None => unseen.push((freed, bytes)),
            }
        }
        Ok(())
    }

    pub fn trim_pool(&mut self, pool: Handle, keep: u64) -> Result {
        self.pool(pool)?;
        self.refuse_unsafe_call()?;
        self.release_above(pool, keep);
        Ok(())
    }

    /// Applies every pool's release threshold, as a synchronisation does.
    pub fn release_pools(&mut self) {
        let over = self.pools.iter().filter(|(_, p)| p.reserved > p.threshold);
        for pool in over.map(|(handle, _)| handle).collect::<Vec<_>>() {
            self.release_above(pool, self.pools[pool].threshold);
        }
    }

    fn release_above(&mut self, pool: Handle, keep: u64) {
        let pool = &mut self.pools[pool];
        pool.unseen.retain(|&(s, _)| !self.timelines.is_known(s));
        let unseen = pool.unseen.iter().map(|&(_, bytes)| bytes);
        let busy = unseen.fold(pool.used, u64::saturating_add);
        let released = pool.reserved.saturating_sub(round_up(busy.max(keep), STEP));
        pool.reserved -= released;
        let card = pool.card;
        self.shrink(card, released);
    }

    pub fn pool_attribute(&mut self, pool: Handle, attribute: u32) -> Result<u64> {
        let pool = self.pool(pool)?;
        Ok(match attribute {
            1..=LAST_SWITCH => pool.switches[attribute as usize - 1],
            4 => pool.threshold,
            5 => pool.reserved,
            6 => pool.reserved_peak,
            7 => pool.used,
            8 => pool.used_peak,
            _ => return Err(Code::INVALID_VALUE),
        })
    }

    pub fn set_pool_attribute(&mut self, pool: Handle, attribute: u32, value: u64) -> Result {
        let pool = self.pool(pool)?;
        match (attribute, value) {
            (1..=LAST_SWITCH, _) => pool.switches[attribute as usize - 1] = u64::from(value != 0),
            (4, _) => pool.threshold = value,
            (6, 0) => pool.reserved_peak = pool.reserved,
            (8, 0) => pool.used_peak = pool.used,
            _ => return Err(Code::INVALID_VALUE),
        }
        Ok(())
    }

    pub fn set_pool_access(&mut self, pool: Handle, changes: &[Access]) -> Result {
        let &mut Pool { card, access, .. } = self.pool(pool)?;
        let access = self.changed_access(access, changes)?;
        require(access >> card & 1 == 1, Code::INVALID_DEVICE)?;
        self.check_reach(access, card)?;
        self.pools[pool].access = access;
        Ok(())
    }

    pub fn pool_access(&mut self, pool: Handle, location: Location) -> Result<u32> {
        let card = self.card(location.id)?;
        Ok(3 * (self.pool(pool)?.access >> card & 1) as u32)
    }
}
