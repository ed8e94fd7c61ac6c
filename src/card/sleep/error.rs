//! Why a pool could not sleep or wake.

use std::io;
use std::path::PathBuf;

use crate::{Bytes, Error, Status};

/// A failure to sleep, which leaves the pool awake, or to wake, which leaves it asleep.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum SleepError {
    /// The pool is asleep already.
    #[error("the pool is asleep already")]
    AlreadyAsleep,
    /// A graph, or a capture that is under way, may still use the pool's memory.
    #[error("the pool cannot sleep while a graph or a capture may use its memory")]
    InUse,
    /// The card cannot put new memory at old addresses.
    #[error("pools cannot sleep on a card without virtual memory support")]
    Unsupported,
    /// The host has too little memory to take the contents.
    #[error("sleeping needs {} of host memory, and {} can be had", Bytes(*.needed), Bytes(*.available))]
    #[non_exhaustive]
    HostFull {
        /// The bytes to be saved.
        needed: u64,
        /// What is left of the host's memory, or of its budget.
        available: u64,
    },
    /// The card has too little memory to take the contents back.
    #[error("waking needs {} on the card, and {} can be had", Bytes(*.needed), Bytes(*.available))]
    #[non_exhaustive]
    CardFull {
        /// The bytes of the pages to be made.
        needed: u64,
        /// What is left of the card, within the limits.
        available: u64,
    },
    /// A plan spills more than the card has addresses for.
    #[error("the plan spills {}, and the card has addresses for {}", Bytes(*.needed), Bytes(*.available))]
    #[non_exhaustive]
    TooFewAddresses {
        /// The bytes that would sleep at once.
        needed: u64,
        /// The most that can.
        available: u64,
    },
    /// The spill file could not be made, written or read: the disk may be full.
    #[error("cannot use a spill file in {folder:?}")]
    #[non_exhaustive]
    File {
        /// The scratch folder.
        folder: PathBuf,
        /// What the operating system said.
        source: io::Error,
    },
    /// The spill file no longer holds what was written.
    #[error("the spill file in {folder:?} is cut short or altered near byte {offset}")]
    #[non_exhaustive]
    Damaged {
        /// The scratch folder.
        folder: PathBuf,
        /// The start of the first piece that fails its check.
        offset: u64,
    },
    /// The pool is another device's, or the driver failed.
    #[error(transparent)]
    Device(#[from] Error),
}

impl From<Status> for SleepError {
    fn from(status: Status) -> Self {
        Self::Device(status.into())
    }
}
