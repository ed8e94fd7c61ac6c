//! The asking side.

use std::io::{self, ErrorKind};
use std::time::Instant;

use super::socket::Connection;
use super::{Address, PROTOCOL, Request};

/// A connection to one of this user's processes, for one request.
pub struct Call {
    connection: Connection,
    pid: u32,
    max_answer_bytes: usize,
}

/// Why a process gave no answer.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum CallError {
    /// Nobody of this user's listens there, or it hung up.
    #[error("it has ended, or hung up")]
    Gone,
    /// The deadline passed.
    #[error("it does not answer, and may be stopped")]
    Silent,
    /// It speaks another version of the protocol.
    #[error("it runs another version of tallow; use the `tallow` program of that version")]
    OtherVersion,
    /// The answer is of no protocol.
    #[error("its answer makes no sense")]
    Nonsense,
    /// Holds its reason.
    #[error("{0}")]
    Refused(String),
}

impl Call {
    /// It never waits.
    ///
    /// # Errors
    ///
    /// If no process of this user's listens there, or its queue is full.
    pub fn to(address: &Address) -> Result<Self, CallError> {
        let connection = Connection::to(&address.name()?)?;
        Ok(Self {
            pid: connection.pid().unwrap_or(address.pid()),
            connection,
            max_answer_bytes: 0,
        })
    }

    /// The process's id here, or in its own namespace if it has none here.
    pub fn pid(&self) -> u32 {
        self.pid
    }

    /// It never waits, so that several processes can work on their answers at once.
    ///
    /// # Errors
    ///
    /// If the process has gone.
    pub fn ask(mut self, request: &Request) -> Result<Self, CallError> {
        let line = format!("{PROTOCOL} {request}");
        self.connection.send_line(&line, Instant::now())?;
        self.max_answer_bytes = request.max_answer_bytes();
        Ok(self)
    }

    /// # Errors
    ///
    /// If there is no answer by the `deadline`. A request that has not begun is then dropped.
    pub fn answer(self, deadline: Instant) -> Result<String, CallError> {
        let line = (self.connection).receive_line(self.max_answer_bytes, deadline)?;
        match Vec::from_iter(line.splitn(3, ' '))[..] {
            [PROTOCOL, "ok", answer] => Ok(answer.to_owned()),
            [PROTOCOL, "no", reason] => Err(CallError::Refused(reason.to_owned())),
            [other, ..] if other != PROTOCOL && other.starts_with("tallow/") => {
                Err(CallError::OtherVersion)
            }
            _ => Err(CallError::Nonsense),
        }
    }
}

impl From<io::Error> for CallError {
    fn from(error: io::Error) -> Self {
        match error.kind() {
            ErrorKind::TimedOut | ErrorKind::WouldBlock => Self::Silent,
            ErrorKind::InvalidData => Self::Nonsense,
            _ => Self::Gone,
        }
    }
}
