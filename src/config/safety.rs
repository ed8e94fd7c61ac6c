//! The settings for graphs, for several GPUs, and for finding faults in kernels.

use super::Config;
use crate::Size;

impl Config {
    /// Whether what a graph capture allocates comes from one pool of tallow's, and not from the
    /// driver as nodes of the graph.
    ///
    /// All graphs on a GPU then share their temporaries. They must never run at the same time,
    /// and the results of one must be read before another is launched.
    pub fn graph_pool(mut self, graph_pool: bool) -> Self {
        self.graph_pool = graph_pool;
        self
    }

    /// Whether every GPU that can reach another's memory may do so from the start, as by default.
    /// With `false` new pages are quicker to map, and only the requests that tallow sees count.
    pub fn peer_access(mut self, peer_access: bool) -> Self {
        self.peer_access = peer_access;
        self
    }

    /// Whether pages are made as NCCL makes its own, so that blocks can be registered with it:
    /// exportable as file descriptors and, where that works, reachable by network cards.
    pub fn registrable(mut self, registrable: bool) -> Self {
        self.registrable = registrable;
        self
    }

    /// Whether freed blocks are filled with NaN and kept out of use for a while, so that a kernel
    /// that reads one too late gives itself away. It is slow.
    pub fn debug(mut self, debug: bool) -> Self {
        self.debug = debug;
        self
    }

    /// How many more bytes must be freed, in [debug](Self::debug) mode, before a block is reused.
    /// A full card or a trim cuts that short. A percentage is of the card.
    pub fn quarantine(mut self, quarantine: impl Into<Size>) -> Self {
        self.quarantine = quarantine.into();
        self
    }

    /// Like [`Self::debug`], and each block ends where unmapped addresses begin, so that a kernel
    /// that runs past it faults. Each block then takes at least 2 MiB, and nothing is cached.
    pub fn guard_pages(mut self, guard_pages: bool) -> Self {
        self.card.guard_pages = guard_pages;
        self
    }

    pub(crate) fn is_debugging(&self) -> bool {
        self.debug || self.card.guard_pages
    }
}
