//! Every decision about sizes and addresses: how far to grow, which pages to move, where to map them.
//!
//! All of it is pure. It takes no lock and knows no driver, so it can be tested alone. The
//! constants are in [`tuning`], and a miss starts at [`plan`].

mod growth;
mod headroom;
mod history;
mod holes;
mod planner;
mod residency;
pub(crate) mod sizes;
pub(crate) mod tuning;
mod view;
mod walk;
mod windows;

pub(crate) use growth::{Budget, Situation};
pub(crate) use headroom::{QueryRate, Refill};
pub(crate) use history::History;
pub(crate) use holes::Holes;
pub(crate) use planner::{Goal, Offer, PagePlan, plan};
pub(crate) use residency::{Residency, room_for_temporaries};
pub(crate) use view::{IdlePage, Mappings, View};
pub(crate) use walk::Walk;
