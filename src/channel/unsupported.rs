//! The sockets of a system that has no abstract ones: none can be opened.

use std::io::{self, ErrorKind};
use std::time::Instant;

pub(super) enum Listener {}

pub(super) enum Connection {}

pub(super) fn user() -> io::Result<u32> {
    Err(ErrorKind::Unsupported.into())
}

pub(super) fn leave_descriptors() -> io::Result<()> {
    Err(ErrorKind::Unsupported.into())
}

impl Listener {
    pub(super) fn bind(_name: &str) -> io::Result<Self> {
        Err(ErrorKind::Unsupported.into())
    }

    pub(super) fn accept(&self) -> io::Result<Option<Connection>> {
        match *self {}
    }
}

impl Connection {
    pub(super) fn to(_name: &str) -> io::Result<Self> {
        Err(ErrorKind::Unsupported.into())
    }

    pub(super) fn pid(&self) -> Option<u32> {
        match *self {}
    }

    pub(super) fn send_line(&self, _line: &str, _deadline: Instant) -> io::Result<()> {
        match *self {}
    }

    pub(super) fn receive_line(&self, _max_bytes: usize, _deadline: Instant) -> io::Result<String> {
        match *self {}
    }

    pub(super) fn is_abandoned(&self) -> bool {
        match *self {}
    }
}
