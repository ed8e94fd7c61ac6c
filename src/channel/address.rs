//! The names that processes listen under, and how to find them.

use std::collections::BTreeSet;
use std::hash::{BuildHasher, RandomState};
use std::sync::LazyLock;
use std::{fs, io, process};

use super::socket;

/// The kernel's list of the Unix sockets in this thread's network namespace.
const SOCKETS: &str = "/proc/thread-self/net/unix";
/// A listening socket's flags there.
const LISTENING: &str = "00010000";

/// Whose cards a process uses. Simulated machines all give their cards the same ids.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Machine(u64);

impl Machine {
    pub(crate) const REAL: Self = Self(0);

    /// The one that all processes share which give this name, or else one of this process's own.
    pub(crate) fn simulated(name: Option<&[u8]>) -> Self {
        // Not the standard hash, which differs between compilers.
        let add = |hash: u64, &byte| hash.wrapping_mul(1_000_003).wrapping_add(u64::from(byte));
        Self(
            name.map_or_else(own_token, |name| name.iter().fold(0, add))
                .max(1),
        )
    }

    /// For a real card, its id as `nvidia-smi` writes it.
    pub(crate) fn name_card(self, id: u128) -> String {
        let digits = format!("{id:032x}");
        let id = [0..8, 8..12, 12..16, 16..20, 20..32].map(|group| &digits[group]);
        match self {
            Self::REAL => format!("GPU-{}", id.join("-")),
            Self(machine) => format!("GPU-{}@{machine:x}", id.join("-")),
        }
    }
}

/// Where one of this user's processes listens.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Address {
    pid: u32,
    machine: Machine,
    /// Random, so that nobody can take the name first, and since containers share process ids.
    token: u64,
}

impl Address {
    pub(crate) fn own(machine: Machine) -> Self {
        Self {
            pid: process::id(),
            machine,
            token: own_token(),
        }
    }

    /// All that are in use.
    ///
    /// # Errors
    ///
    /// If the kernel's list cannot be read.
    pub fn all() -> io::Result<BTreeSet<Self>> {
        let (list, start) = (fs::read(SOCKETS)?, format!("@{}", name_start()?));
        let parse = |line: &str| match Vec::from_iter(line.split_whitespace())[..] {
            [_, _, _, LISTENING, _, _, _, name] => Self::parse(name.strip_prefix(&start)?),
            _ => None,
        };
        Ok((String::from_utf8_lossy(&list).lines().filter_map(parse)).collect())
    }

    /// What the name claims. A [`Call`](super::Call) has the kernel's word.
    pub fn pid(&self) -> u32 {
        self.pid
    }

    pub(crate) fn machine(&self) -> Machine {
        self.machine
    }

    pub(super) fn name(&self) -> io::Result<String> {
        let (pid, machine, token) = (self.pid, self.machine.0, self.token);
        Ok(format!("{}{pid}/{machine:x}/{token:x}", name_start()?))
    }

    fn parse(text: &str) -> Option<Self> {
        let mut parts = text.splitn(3, '/');
        Some(Self {
            pid: parts.next()?.parse().ok()?,
            machine: Machine(u64::from_str_radix(parts.next()?, 16).ok()?),
            token: u64::from_str_radix(parts.next()?, 16).ok()?,
        })
    }
}

fn name_start() -> io::Result<String> {
    Ok(format!("tallow/{}/", socket::user()?))
}

/// Tells this process from every other.
pub(crate) fn own_token() -> u64 {
    static TOKEN: LazyLock<u64> = LazyLock::new(|| RandomState::new().hash_one(process::id()));
    *TOKEN
}
