//! Stream order, growth, page moves, limits and statistics, over any back end.
//!
//! # Words
//!
//! - A **block** is what one allocation returns.
//! - A **page** is one piece of physical memory. Pages differ in size and cannot be split.
//! - A **card** is one device's memory: its pages, and one range of addresses.
//! - A **pool** is a share of a card with its own limit and figures; inside, an [`Account`].
//! - A **lane** is one pool's heap for one stream. Every page belongs to one lane.
//! - A **timeline** divides a stream's work into **epochs** by fences.
//! - A page is **idle** if no block uses any of it, and **finished** if no queued work does either.
//! - A page's **home** is where its lane has it. An **alias** is an earlier home that is still
//!   mapped, so that the page can return there without a driver call.
//!
//! # The rule
//!
//! A free block is safe for its lane's stream at once, and for all others when its epoch has
//! finished. Whatever brings memory into a lane first makes that true.
//!
//! # Locks
//!
//! In order: the page table, the list of lanes, the ledger, lanes, the owners. A hit or a free
//! needs only its lane. Only the page table's holder may hold several lanes. The page table alone
//! is held across mapping calls, and nothing across a wait for the device. Before a fork,
//! [`Card::freeze`] takes every lock that the host's card uses.

mod account;
mod addresses;
mod adoption;
mod card;
mod census;
mod free;
mod gather;
mod global;
mod growth;
mod guards;
mod headroom;
mod idle;
mod lane;
mod layout;
mod ledger;
mod miss;
#[cfg(all(test, shuttle))]
mod model;
mod observed;
mod observer;
mod outside;
mod pages;
mod placement;
mod plans;
mod release;
mod relief;
mod resize;
mod sleep;
mod stats;
mod stretch;
mod survey;
mod timeline;
mod transfer;
mod waits;

pub(crate) use account::Account;
pub(crate) use card::Card;
pub(crate) use census::Census;
pub(crate) use global::Frozen;
pub(crate) use lane::Lane;
pub use miss::Shortage;
pub(crate) use miss::{Failure, Rescue};
pub(crate) use observer::{Event, Observer};
pub(crate) use release::Patience;
pub(crate) use relief::Trial;
pub use sleep::SleepError;
pub(crate) use sleep::Store;
pub use stats::{Gauge, MemoryInfo, Reuse, Stats};
pub(crate) use stretch::Stretch;
pub(crate) use timeline::{Ticket, Timeline};
