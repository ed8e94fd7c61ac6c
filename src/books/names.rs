//! Pools' names that last as long as the process, so that a [`Shortage`](super::Shortage) can be `Copy`.

use std::collections::BTreeSet;
use std::sync::{Mutex, PoisonError};

/// A name is never forgotten, and a program may make a new one for each request.
const MAX_BYTES: usize = 1 << 20;

struct Names {
    known: BTreeSet<&'static str>,
    bytes: usize,
}

/// It is empty if the name is new, and there is no more room.
pub(super) fn lasting(name: &str) -> &'static str {
    static NAMES: Mutex<Names> = Mutex::new(Names::new());
    (NAMES.lock().unwrap_or_else(PoisonError::into_inner)).keep(name)
}

impl Names {
    const fn new() -> Self {
        Self {
            known: BTreeSet::new(),
            bytes: 0,
        }
    }

    fn keep(&mut self, name: &str) -> &'static str {
        if let Some(known) = self.known.get(name) {
            return known;
        } else if self.bytes + name.len() > MAX_BYTES {
            return "";
        }
        let name = name.to_owned().leak();
        self.bytes += name.len();
        self.known.insert(name);
        name
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_full_table_still_knows_its_old_names() {
        let (mut names, long) = (Names::new(), "x".repeat(MAX_BYTES - 2));
        assert_eq!([names.keep("kv"), names.keep(&long)], ["kv", &long]);
        assert_eq!([names.keep("kv"), names.keep("new")], ["kv", ""]);
    }
}
