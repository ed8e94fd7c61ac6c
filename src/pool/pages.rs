//! Which pages a card has, and where each is mapped.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use super::addresses::Holes;
use super::growth::Repeats;
use super::{Account, Ticket};
use crate::backend::{Abilities, Handle};

/// Bounds the driver's page tables, and the time that a miss spends looking.
const MAX_ALIASES: usize = 16;

pub(super) struct Page {
    pub(super) handle: Handle,
    pub(super) size: u64,
    /// Oldest first.
    pub(super) aliases: Vec<Alias>,
    /// Small, and unique among the card's pages.
    number: usize,
}

/// A home or an alias.
pub(super) struct Mapping {
    pub(super) range: Range<u64>,
    /// The page's number.
    pub(super) page: usize,
}

pub(super) struct Alias {
    pub(super) address: u64,
    /// The work that may still use the page through this address.
    pub(super) users: Ticket,
}

/// What is left to tell the driver. It stays on the list until the call has succeeded.
pub(super) enum Litter {
    Mapping {
        range: Range<u64>,
        users: Option<Ticket>,
        pool: Arc<Account>,
    },
    Page {
        handle: Handle,
        size: u64,
        users: Option<Ticket>,
        pool: Arc<Account>,
    },
}

pub(super) struct PageTable {
    /// By home.
    pub(super) pages: BTreeMap<u64, Page>,
    /// In address order. A miss walks all of them, and only one that calls the driver changes them.
    mappings: Vec<Mapping>,
    spare_numbers: Vec<usize>,
    pub(super) holes: Holes,
    pub(super) litter: Vec<Litter>,
    pub(super) repeats: Repeats,
    max_aliases: usize,
}

impl PageTable {
    pub(super) fn new(abilities: &Abilities) -> Self {
        Self {
            pages: BTreeMap::new(),
            mappings: Vec::new(),
            spare_numbers: Vec::new(),
            holes: Holes::new(abilities.addresses.clone(), abilities.granule),
            litter: Vec::new(),
            repeats: Repeats::default(),
            max_aliases: if abilities.has_aliases {
                MAX_ALIASES
            } else {
                0
            },
        }
    }

    pub(super) fn mappings(&self) -> &[Mapping] {
        &self.mappings
    }

    /// More than any page's number.
    pub(super) fn numbers(&self) -> usize {
        self.pages.len() + self.spare_numbers.len()
    }

    /// The mappings that lie wholly within `range`. In a lane's block, they are all homes.
    pub(super) fn within(&self, range: Range<u64>) -> impl Iterator<Item = &Mapping> {
        self.mappings[self.position(range.start)..]
            .iter()
            .take_while(move |mapping| mapping.range.end <= range.end)
    }

    pub(super) fn insert(&mut self, home: u64, handle: Handle, size: u64) {
        let number = self.spare_numbers.pop().unwrap_or(self.pages.len());
        let aliases = Vec::new();
        self.pages.insert(
            home,
            Page {
                handle,
                size,
                aliases,
                number,
            },
        );
        self.add_mapping(home..home + size, number);
    }

    /// Makes `new`, where the page is mapped already, its home, and `old` an alias.
    pub(super) fn rehome(&mut self, old: u64, new: u64, users: Ticket, pool: &Arc<Account>) {
        let mut page = self.pages.remove(&old).expect("a page's home");
        match page.aliases.iter().position(|alias| alias.address == new) {
            Some(revived) => drop(page.aliases.remove(revived)),
            None => self.add_mapping(new..new + page.size, page.number),
        }
        page.aliases.push(Alias {
            address: old,
            users,
        });
        if page.aliases.len() > self.max_aliases {
            let Alias { address, users } = page.aliases.remove(0);
            self.discard_mapping(address, Some(users), pool);
        }
        self.pages.insert(new, page);
    }

    /// Marks every alias for unmapping, to win back addresses.
    pub(super) fn discard_aliases(&mut self, pool: &Arc<Account>) {
        let aliases: Vec<_> = self
            .pages
            .values_mut()
            .flat_map(|page| page.aliases.drain(..))
            .collect();
        for Alias { address, users } in aliases {
            self.discard_mapping(address, Some(users), pool);
        }
    }

    /// Marks an idle page for unmapping and release behind `users`. All who used it through an
    /// alias were ordered before those.
    pub(super) fn discard(
        &mut self,
        home: u64,
        is_mapped: bool,
        users: Option<Ticket>,
        pool: &Arc<Account>,
    ) {
        let Page {
            handle,
            size,
            aliases,
            number,
        } = self.pages.remove(&home).expect("a page's home");
        self.spare_numbers.push(number);
        for alias in aliases {
            self.discard_mapping(alias.address, users.clone(), pool);
        }
        if is_mapped {
            self.discard_mapping(home, users.clone(), pool);
        } else {
            self.mappings.remove(self.position(home));
        }
        let pool = Arc::clone(pool);
        self.litter.push(Litter::Page {
            handle,
            size,
            users,
            pool,
        });
    }

    /// Forgets a finished page, which stays mapped at its home only.
    pub(super) fn take_out(&mut self, home: u64, pool: &Arc<Account>) -> Handle {
        let page = self.pages.remove(&home).expect("a page's home");
        self.spare_numbers.push(page.number);
        self.mappings.remove(self.position(home));
        for alias in page.aliases {
            self.discard_mapping(alias.address, None, pool);
        }
        page.handle
    }

    /// The work that keeps litter from being cleared.
    pub(super) fn litter_users(&self) -> impl Iterator<Item = &Ticket> {
        self.litter.iter().filter_map(Litter::users)
    }

    /// The bytes of pages that are on their way back to the driver.
    pub(super) fn leaving(&self) -> u64 {
        let size = |litter: &Litter| match litter {
            Litter::Page { size, .. } => *size,
            Litter::Mapping { .. } => 0,
        };
        self.litter.iter().map(size).sum()
    }

    fn position(&self, address: u64) -> usize {
        self.mappings
            .partition_point(|mapping| mapping.range.start < address)
    }

    fn add_mapping(&mut self, range: Range<u64>, page: usize) {
        self.mappings
            .insert(self.position(range.start), Mapping { range, page });
    }

    fn discard_mapping(&mut self, address: u64, users: Option<Ticket>, pool: &Arc<Account>) {
        let range = self.mappings.remove(self.position(address)).range;
        let pool = Arc::clone(pool);
        self.litter.push(Litter::Mapping { range, users, pool });
    }
}

impl Litter {
    pub(super) fn users(&self) -> Option<&Ticket> {
        let (Self::Mapping { users, .. } | Self::Page { users, .. }) = self;
        users.as_ref()
    }
}
