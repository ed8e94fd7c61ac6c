//! Virtual memory management: reservations, pages and mappings.

use std::ops::Range;

use super::Driver;
use super::calls::Step;
use super::card::GRANULARITY;
use super::memory::{Origin, Physical};
use crate::protocol::layout::{Access, Location, PageProperties};
use crate::protocol::{Code, Quirk, Rule};
use crate::support::table::Handle;
use crate::{Result, require, valid};

/// A real driver has been seen to run out at about this many, with memory to spare.
const MAX_MAPPINGS: u64 = 520_000;

fn is_whole(value: u64) -> bool {
    value.is_multiple_of(GRANULARITY)
}

impl Driver {
    pub fn require_virtual_memory(&self) -> Result {
        require(!self.has(Quirk::NoVirtualMemory), Code::NOT_SUPPORTED)
    }

    /// What every call here checks first.
    fn begin_vmm(&mut self) -> Result {
        self.require_virtual_memory()?;
        self.current_context()?;
        self.refuse_unsafe_call()
    }

    pub fn reserve(&mut self, bytes: u64, alignment: u64, hint: u64, flags: u64) -> Result<u64> {
        self.begin_vmm()?;
        valid(bytes > 0 && is_whole(bytes) && is_whole(hint) && flags == 0)?;
        valid(alignment == 0 || alignment.is_power_of_two())?;
        let total = bytes.saturating_add(self.reservations.values().sum());
        let exceeds = |quirk: &Quirk| matches!(quirk, Quirk::AddressSpace(cap) if total > *cap);
        require(
            !self.settings.quirks.iter().any(exceeds),
            Code::OUT_OF_MEMORY,
        )?;
        let address = self.space.take(bytes, alignment.max(GRANULARITY));
        let address = address.ok_or(Code::OUT_OF_MEMORY)?;
        self.reservations.insert(address, bytes);
        Ok(address)
    }

    pub fn unreserve(&mut self, address: u64, bytes: u64) -> Result {
        self.begin_vmm()?;
        valid(self.reservations.get(&address) == Some(&bytes))?;
        valid(
            self.regions_in(&(address..address + bytes))
                .next()
                .is_none(),
        )?;
        self.reservations.remove(&address);
        self.space.give_back(address..address + bytes);
        Ok(())
    }

    /// The card that a page with these properties would be on, or `None` for the host.
    pub fn page_home(&self, properties: &PageProperties) -> Result<Option<usize>> {
        self.require_virtual_memory()?;
        valid(properties.kind == 1)?;
        let Location { kind, id } = properties.location;
        match kind {
            Location::DEVICE => self.card(id).map(Some),
            Location::HOST_NUMA if id == 0 && self.version() >= 12020 => Ok(None),
            Location::HOST if properties.handle_types == 0 && self.version() >= 13000 => Ok(None),
            _ => Err(Code::INVALID_VALUE),
        }
    }

    pub fn create_page(
        &mut self,
        bytes: u64,
        properties: PageProperties,
        flags: u64,
    ) -> Result<Handle> {
        self.begin_vmm()?;
        self.check_fault()?;
        let card = self.page_home(&properties)?;
        valid(bytes > 0 && is_whole(bytes) && flags == 0)?;
        // Only export by file descriptor is offered.
        require(properties.handle_types <= 1, Code::NOT_PERMITTED)?;
        if let Some(card) = card {
            self.charge(card, bytes)?;
        }
        self.calls.price(&[Step::Create], bytes);
        Ok(self.physical.insert(Physical {
            properties: Some(properties),
            references: 1,
            ..self.new_physical(bytes, card)
        }))
    }

    pub fn page(&mut self, handle: Handle) -> Result<&mut Physical> {
        if self.physical.get(handle).is_none_or(|p| p.references == 0) {
            self.stale("page", handle);
            return Err(Code::INVALID_VALUE);
        }
        Ok(&mut self.physical[handle])
    }

    /// The number of pages that still take memory.
    pub fn pages(&self) -> usize {
        let pages = self.physical.iter().filter(|(_, p)| p.properties.is_some());
        pages.count()
    }

    pub fn retain_page_at(&mut self, address: u64) -> Result<Handle> {
        let (_, region) = self.region_at(address).ok_or(Code::INVALID_VALUE)?;
        valid(matches!(region.origin, Origin::Mapped { .. }))?;
        let handle = region.physical;
        self.physical[handle].references += 1;
        Ok(handle)
    }

    pub fn release_page(&mut self, handle: Handle) -> Result {
        self.begin_vmm()?;
        self.page(handle)?.references -= 1;
        self.calls
            .price(&[Step::Release], self.physical[handle].bytes);
        self.collect_page(handle);
        Ok(())
    }

    /// Returns a page's memory once its last reference and its last mapping are gone.
    fn collect_page(&mut self, handle: Handle) {
        if let Physical {
            references: 0,
            mappings: 0,
            card,
            bytes,
            ..
        } = self.physical[handle]
        {
            self.physical.remove(handle);
            if let Some(card) = card {
                self.refund(card, bytes);
            }
        }
    }

    pub fn map(
        &mut self,
        address: u64,
        bytes: u64,
        offset: u64,
        page: Handle,
        flags: u64,
    ) -> Result {
        self.begin_vmm()?;
        let page_bytes = self.page(page)?.bytes;
        valid(is_whole(address) && is_whole(bytes) && bytes > 0 && flags == 0)?;
        require(offset == 0 && bytes == page_bytes, Code::NOT_SUPPORTED)?;
        let range = address..address.saturating_add(bytes);
        let reservation = self.reservations.range(..=address).next_back();
        valid(reservation.is_some_and(|(start, size)| range.end <= start + size))?;
        let before_end = self.regions.range(..range.end).next_back();
        valid(before_end.is_none_or(|(_, region)| region.end <= address))?;
        let (access, writers) = (0, 0);
        self.insert_region(address, page, Origin::Mapped { access, writers });
        self.physical[page].mappings += 1;
        self.mappings += 1;
        self.calls.price(&[Step::Map], bytes);
        Ok(())
    }

    /// Checks that a range is made of whole mappings with no hole.
    pub fn whole_mappings(&mut self, address: u64, bytes: u64) -> Result<Range<u64>> {
        self.begin_vmm()?;
        let range = address..address.saturating_add(bytes);
        let mut next = address;
        for (&start, region) in self.regions.range(range.clone()) {
            valid(start == next && matches!(region.origin, Origin::Mapped { .. }))?;
            next = region.end;
        }
        valid(bytes > 0 && next == range.end)?;
        Ok(range)
    }

    /// Applies `changes` to a set of cards. Read-only access counts as access.
    pub(super) fn changed_access(&self, mut access: u64, changes: &[Access]) -> Result<u64> {
        valid(!changes.is_empty())?;
        for change in changes {
            require(
                change.location.kind == Location::DEVICE,
                Code::NOT_SUPPORTED,
            )?;
            let card = self.card(change.location.id).or(Err(Code::INVALID_VALUE))?;
            match change.flags {
                0 => access &= !(1 << card),
                1 | 3 => access |= 1 << card,
                _ => return Err(Code::INVALID_VALUE),
            }
        }
        Ok(access)
    }

    pub fn set_access(&mut self, address: u64, bytes: u64, changes: &[Access]) -> Result {
        let range = self.whole_mappings(address, bytes)?;
        let granted = self.changed_access(0, changes)?;
        let kept = self.changed_access(u64::MAX, changes)?;
        let named = changes
            .iter()
            .fold(0, |all, one| all | 1 << one.location.id);
        let writing = changes.iter().filter(|change| change.flags == 3);
        let writing = writing.fold(0, |all, one| all | 1 << one.location.id);
        for home in self
            .regions_in(&range)
            .filter_map(|(_, region)| self.home(region))
        {
            self.check_reach(granted, home)?;
        }
        require(self.mappings <= MAX_MAPPINGS, Code::OUT_OF_MEMORY)?;
        if self.has(Quirk::LateRdmaFailure) {
            let mut pages = self
                .regions_in(&range)
                .map(|r| &self.physical[r.1.physical]);
            let flagged = pages.any(|page| page.properties.is_some_and(|p| p.rdma != 0));
            require(!flagged, Code::UNKNOWN)?;
        }
        for (start, region) in self.regions.range_mut(range) {
            if let Origin::Mapped { access, writers } = &mut region.origin {
                *access = *access & kept | granted;
                *writers = *writers & !named | writing;
            }
            self.calls.price(&[Step::SetAccess], region.end - start);
        }
        Ok(())
    }

    pub fn access(&self, address: u64, location: Location) -> Result<u64> {
        let card = self.card(location.id)?;
        match self.region_at(address).map(|(_, region)| region.origin) {
            Some(Origin::Mapped { access, writers }) => {
                Ok(access >> card & 1 | (writers >> card & 1) << 1)
            }
            _ => Err(Code::INVALID_VALUE),
        }
    }

    /// Unmaps at once. The driver promises no wait, so all work on the range must be known over.
    pub fn unmap(&mut self, address: u64, bytes: u64) -> Result {
        let range = self.whole_mappings(address, bytes)?;
        let mut start = range.start;
        while start < range.end {
            let region = self.regions.remove(&start).expect("the range was checked");
            let mut uses = region.uses.stamps().iter();
            if let Some(pending) = uses.find(|&&stamp| !self.timelines.is_known(stamp)) {
                let stream = self.describe(pending.timeline);
                let message = format_args!("work on {stream} may still touch {start:#x}");
                self.violation(Rule::UnmapUnderWork, message);
            }
            self.calls.price(&[Step::Unmap], region.end - start);
            self.mappings -= 1;
            self.physical[region.physical].mappings -= 1;
            self.collect_page(region.physical);
            start = region.end;
        }
        Ok(())
    }
}
