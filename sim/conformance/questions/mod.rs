//! The questions. None does anything that the driver's documentation calls undefined.

mod allocation;
mod capture;
mod contexts;
mod streams;
mod vmm;

use tallow_sim::Code;
use tallow_sim::cuda::Stream;

pub use contexts::register_exit_handler;

use crate::lab::Lab;

pub const OK: &str = "ok";
/// Stands between the parts of an answer.
pub const SEPARATOR: &str = ", ";
pub const NEEDS_TWO_CARDS: &str = "needs two cards";
const OWN: Stream = Stream::PER_THREAD;

/// What the driver said. An error means that the set-up failed, and the question was not reached.
type Answer = Result<String, Code>;
pub type Question = (&'static str, fn(&Lab) -> Answer);

pub fn all() -> impl Iterator<Item = &'static Question> {
    let topics = [
        allocation::QUESTIONS,
        streams::QUESTIONS,
        capture::QUESTIONS,
        vmm::QUESTIONS,
        contexts::QUESTIONS,
    ];
    topics.into_iter().flatten()
}

/// One part of an answer: whether a call succeeded, or its code.
fn code<T>(result: Result<T, Code>) -> String {
    result.map_or_else(|code| code.0.to_string(), |_| OK.into())
}

fn fact(is_so: bool) -> String {
    if is_so { "yes" } else { "no" }.into()
}

fn says<const N: usize>(parts: [String; N]) -> Answer {
    Ok(parts.join(SEPARATOR))
}
