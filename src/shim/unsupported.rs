//! The loader of a system that has no shim: nothing can be opened.

use std::ffi::{CStr, CString};

use super::{Error, Object};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Library;

impl Library {
    pub(super) fn open(_name: &CStr) -> Result<Self, Error> {
        Err(Error::Unsupported)
    }

    pub(super) fn load(_object: &Object) -> Result<Self, Error> {
        Err(Error::Unsupported)
    }

    pub(super) fn loaded(_name: &CStr) -> Option<Self> {
        None
    }

    pub(super) fn program() -> Self {
        Self
    }

    pub(super) fn all() -> impl Iterator<Item = Self> {
        std::iter::empty()
    }

    pub(super) fn pin_own() -> Option<Self> {
        None
    }

    pub(super) fn symbol(self, _name: &CStr) -> Option<usize> {
        None
    }

    pub(super) fn path_of_definer(self, _name: &CStr) -> Option<CString> {
        None
    }

    pub(super) fn has_sibling(self, _name: &CStr) -> bool {
        false
    }
}

/// Has `handler` run in the child after each fork.
pub(crate) fn on_fork(_handler: extern "C" fn()) {}

/// Has `handler` run when the process exits normally.
pub(crate) fn on_exit(_handler: extern "C" fn()) {}

/// Writes a message of tallow's to standard error.
pub(crate) fn print_error(text: &str) {
    eprintln!("tallow: {text}");
}

/// Runs `work` with every signal blocked. A thread that it starts keeps them blocked.
pub(crate) fn without_signals<T>(work: impl FnOnce() -> T) -> T {
    work()
}
