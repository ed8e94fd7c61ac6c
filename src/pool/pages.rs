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
        pool: Arc<Account>,
    },
}

pub(super) struct PageTable {
    /// By home.
    pub(super) pages: BTreeMap<u64, Page>,
    pub(super) holes: Holes,
    pub(super) litter: Vec<Litter>,
    pub(super) repeats: Repeats,
}

impl PageTable {
    pub(super) fn new(abilities: &Abilities) -> Self {
        Self {
            pages: BTreeMap::new(),
            holes: Holes::new(abilities.addresses.clone(), abilities.granule),
            litter: Vec::new(),
            repeats: Repeats::default(),
        }
    }

    /// The pages whose homes lie wholly within `range`, with those homes.
    pub(super) fn within(&self, range: Range<u64>) -> impl Iterator<Item = (Range<u64>, &Page)> {
        self.pages
            .range(range.clone())
            .map(|(&home, page)| (home..home + page.size, page))
            .take_while(move |(home, _)| home.end <= range.end)
    }

    /// Makes `new`, where the page is mapped already, its home, and `old` an alias.
    pub(super) fn rehome(&mut self, old: u64, new: u64, users: Ticket, pool: &Arc<Account>) {
        let mut page = self.pages.remove(&old).expect("a page's home");
        page.aliases.retain(|alias| alias.address != new);
        page.aliases.push(Alias {
            address: old,
            users,
        });
        if page.aliases.len() > MAX_ALIASES {
            self.litter
                .push(page.aliases.remove(0).into_litter(page.size, pool));
        }
        self.pages.insert(new, page);
    }

    /// Marks every alias for unmapping, to win back addresses.
    pub(super) fn discard_aliases(&mut self, pool: &Arc<Account>) {
        for page in self.pages.values_mut() {
            let aliases = page.aliases.drain(..);
            self.litter
                .extend(aliases.map(|alias| alias.into_litter(page.size, pool)));
        }
    }

    /// Marks a finished page for unmapping and release. All who used it through an alias were
    /// ordered before its last owner, so they have finished too.
    pub(super) fn discard(&mut self, home: u64, is_mapped: bool, pool: &Arc<Account>) {
        let page = self.pages.remove(&home).expect("a page's home");
        let aliases = page.aliases.iter().map(|alias| alias.address);
        for address in aliases.chain(is_mapped.then_some(home)) {
            self.litter.push(Litter::Mapping {
                range: address..address + page.size,
                users: None,
                pool: Arc::clone(pool),
            });
        }
        self.litter.push(Litter::Page {
            handle: page.handle,
            size: page.size,
            pool: Arc::clone(pool),
        });
    }

    /// The work that keeps litter from being cleared.
    pub(super) fn litter_users(&self) -> impl Iterator<Item = &Ticket> {
        self.litter.iter().filter_map(|litter| match litter {
            Litter::Mapping { users, .. } => users.as_ref(),
            Litter::Page { .. } => None,
        })
    }
}

impl Alias {
    fn into_litter(self, size: u64, pool: &Arc<Account>) -> Litter {
        Litter::Mapping {
            range: self.address..self.address + size,
            users: Some(self.users),
            pool: Arc::clone(pool),
        }
    }
}
