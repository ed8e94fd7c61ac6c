//! What lies behind each address, and the plain allocation calls.

use std::ops::Range;

use super::Driver;
use super::card::{GRANULARITY, round_up};
use crate::protocol::layout::PageProperties;
use crate::protocol::{Code, MIB, Rule};
use crate::support::clock::{Clock, Stamp};
use crate::support::contents::{Contents, Span};
use crate::support::history::History;
use crate::support::host::HostMemory;
use crate::support::table::Handle;
use crate::{Result, valid};

/// Linux maps nothing here by itself, so a host access to device memory faults, as it should.
pub const DEVICE_ADDRESSES: Range<u64> = 0x1000_0000_0000..0x5000_0000_0000;
pub const ALIGNMENT: u64 = 512;

/// One physical allocation: a page, or what lies behind one of the driver's own allocations.
#[derive(Default)]
pub struct Physical {
    pub bytes: u64,
    /// `None` for host memory.
    pub card: Option<usize>,
    pub contents: Option<Contents>,
    /// Host memory in which an allocator keeps blocks of a card, and which the CPU never touches.
    pub is_store: bool,
    pub history: History,
    /// Set for pages only.
    pub properties: Option<PageProperties>,
    pub references: u64,
    pub mappings: u64,
}

/// How a region came to be.
#[derive(Clone, Copy)]
pub enum Origin {
    /// `cuMemMap`. `access` has a bit for each card that may touch it, and `writers` for each that
    /// may also change it.
    Mapped {
        access: u64,
        writers: u64,
    },
    Plain {
        context: Handle,
    },
    Pooled {
        pool: Handle,
        allocated: Stamp,
    },
    /// A graph's memory node. `owners` counts the graphs that can make it live.
    Graph {
        is_live: bool,
        owners: u64,
    },
    Managed {
        context: Handle,
    },
    Pinned {
        context: Handle,
    },
}

/// A range of addresses with one whole physical allocation behind it.
pub struct Region {
    pub end: u64,
    pub physical: Handle,
    pub origin: Origin,
    /// The work that has touched these addresses.
    pub uses: Clock,
}

impl Driver {
    pub fn region_at(&self, address: u64) -> Option<(u64, &Region)> {
        let (&start, region) = self.regions.range(..=address).next_back()?;
        (address < region.end).then_some((start, region))
    }

    /// The regions that `range` meets, in order, with their starts.
    pub(super) fn regions_in(&self, range: &Range<u64>) -> impl Iterator<Item = (u64, &Region)> {
        let first = self.region_at(range.start).map_or(range.start, |r| r.0);
        let regions = self.regions.range(first..range.end);
        regions.map(|(&start, region)| (start, region))
    }

    /// The card whose memory is behind a region.
    pub fn home(&self, region: &Region) -> Option<usize> {
        self.physical[region.physical].card
    }

    /// The bytes that are behind a range of addresses now.
    pub(super) fn span(&self, address: u64, bytes: u64) -> Span {
        let range = address..address.saturating_add(bytes);
        let mut span = Span::default();
        for (start, region) in self.regions_in(&range) {
            if let Some(contents) = &self.physical[region.physical].contents {
                let (from, to) = (start.max(address), region.end.min(range.end));
                span.push(from - address..to - address, contents.clone(), from - start);
            }
        }
        span
    }

    pub(super) fn new_physical(&self, bytes: u64, card: Option<usize>) -> Physical {
        Physical {
            bytes,
            card,
            contents: self.settings.contents.then(Contents::sparse),
            ..Physical::default()
        }
    }

    pub(super) fn insert_region(&mut self, address: u64, physical: Handle, origin: Origin) {
        let region = Region {
            end: address + self.physical[physical].bytes,
            physical,
            origin,
            uses: Clock::default(),
        };
        self.regions.insert(address, region);
    }

    /// Gives an allocation of the driver's its addresses. The caller accounts for its memory.
    pub(super) fn place(&mut self, bytes: u64, card: usize, origin: Origin) -> Result<u64> {
        let alignment = if bytes > MIB { GRANULARITY } else { ALIGNMENT };
        let address = self.space.take(bytes, alignment);
        let address = address.ok_or_else(|| self.out_of_memory(card, bytes))?;
        let physical = self.physical.insert(self.new_physical(bytes, Some(card)));
        self.insert_region(address, physical, origin);
        Ok(address)
    }

    /// Undoes [`Self::place`] or [`Self::allocate_on_host`].
    pub(super) fn displace(&mut self, address: u64) {
        let region = self.regions.remove(&address).expect("it was checked");
        self.physical.remove(region.physical);
        if DEVICE_ADDRESSES.contains(&address) {
            self.space.give_back(address..region.end);
        }
    }

    pub fn allocate_plain(&mut self, bytes: u64) -> Result<u64> {
        let context = self.current_context()?;
        self.refuse_unsafe_call()?;
        self.check_fault()?;
        valid(bytes > 0)?;
        let (card, bytes) = (self.contexts[context].card, round_up(bytes, ALIGNMENT));
        let address = self.place(bytes, card, Origin::Plain { context })?;
        self.account_plain(card, 0, bytes)
            .inspect_err(|_| self.displace(address))?;
        Ok(address)
    }

    /// Takes or returns the memory of one plain allocation, whose size goes `from` or `to` zero.
    fn account_plain(&mut self, card: usize, from: u64, to: u64) -> Result {
        let pages = |bytes| round_up(bytes, GRANULARITY);
        if from.max(to) > MIB {
            return self.resize(card, pages(from), pages(to));
        }
        let small = self.cards[card].small;
        self.resize(card, pages(small), pages(small + to - from))?;
        self.cards[card].small = small + to - from;
        Ok(())
    }

    /// Pinned or managed memory. The host can touch both, so they are real and cost the card
    /// nothing.
    pub fn allocate_on_host(&mut self, bytes: u64, origin: fn(Handle) -> Origin) -> Result<u64> {
        let context = self.current_context()?;
        self.refuse_unsafe_call()?;
        if bytes == 0 {
            return Ok(0);
        }
        let memory = HostMemory::new(bytes).ok_or(Code::OUT_OF_MEMORY)?;
        Ok(self.insert_host_region(memory, bytes, origin(context)))
    }

    /// Pins memory that stays the program's.
    pub fn adopt_host_memory(&mut self, memory: HostMemory, bytes: u64) -> Result {
        let context = self.current_context()?;
        self.refuse_unsafe_call()?;
        let start = memory.address();
        let last = self
            .regions
            .range(..start.saturating_add(bytes))
            .next_back();
        valid(last.is_none_or(|(_, region)| region.end <= start))?;
        self.insert_host_region(memory, bytes, Origin::Pinned { context });
        Ok(())
    }

    /// From now on the pinned memory at `address` is kept as a card's is, at little cost to the host.
    pub fn note_store(&mut self, address: u64) {
        let region = self.regions.get(&address);
        if let Some(region) = region.filter(|one| matches!(one.origin, Origin::Pinned { .. })) {
            let physical = &mut self.physical[region.physical];
            physical.contents = self.settings.contents.then(Contents::sparse);
            physical.is_store = true;
        }
    }

    fn insert_host_region(&mut self, memory: HostMemory, bytes: u64, origin: Origin) -> u64 {
        let address = memory.address();
        let physical = self.physical.insert(Physical {
            bytes,
            contents: Some(Contents::host(memory)),
            ..Physical::default()
        });
        self.insert_region(address, physical, origin);
        address
    }

    /// The origin of the allocation that starts at `address`.
    pub fn origin(&self, address: u64) -> Result<Origin> {
        let region = self.regions.get(&address).ok_or(Code::INVALID_VALUE)?;
        Ok(region.origin)
    }

    /// What a synchronous free of `address` waits for: its own card, and only for plain memory.
    pub fn work_before_free(&mut self, address: u64) -> Result<Clock> {
        self.current_context()?;
        self.refuse_unsafe_call()?;
        self.check_fault()?;
        Ok(match self.origin(address)? {
            Origin::Plain { context }
            | Origin::Managed { context }
            | Origin::Pinned { context } => self.card_work(self.contexts[context].card),
            _ => Clock::default(),
        })
    }

    /// Frees an allocation whose every use `is_over` must vouch for.
    pub fn free(&mut self, address: u64, is_over: impl Fn(&Self, Stamp) -> bool) -> Result {
        let region = self.regions.get(&address).ok_or(Code::INVALID_VALUE)?;
        let (origin, bytes) = (region.origin, region.end - address);
        let allocated = match origin {
            Origin::Mapped { .. } | Origin::Graph { is_live: false, .. } => {
                return Err(Code::INVALID_VALUE);
            }
            Origin::Pooled { allocated, .. } => Some(allocated),
            _ => None,
        };
        let mut uses = region.uses.stamps().iter().copied().chain(allocated);
        if let Some(pending) = uses.find(|&stamp| !is_over(self, stamp)) {
            let stream = self.describe(pending.timeline);
            let message = format_args!("the free of {address:#x} may overtake work on {stream}");
            self.violation(Rule::FreeUnderWork, message);
        }
        match origin {
            Origin::Graph { .. } => {
                self.set_graph_memory_live(address, false);
                return Ok(());
            }
            Origin::Pooled { pool, .. } => self.pools[pool].used -= bytes,
            Origin::Plain { context } => {
                self.account_plain(self.contexts[context].card, bytes, 0)?
            }
            _ => {}
        }
        self.displace(address);
        Ok(())
    }

    pub(super) fn free_allocations_of(&mut self, owner: Handle) {
        let owned = self
            .regions
            .iter()
            .filter(|(_, region)| match region.origin {
                Origin::Plain { context }
                | Origin::Managed { context }
                | Origin::Pinned { context } => context == owner,
                _ => false,
            });
        for address in owned.map(|(&address, _)| address).collect::<Vec<_>>() {
            self.free(address, |_, _| true).expect("it was just found");
        }
    }
}
