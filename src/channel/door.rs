//! The listening side.
//!
//! A program may close all its descriptors, open a socket of its own under the same number, or fork.
//! So the threads here have a table of descriptors of their own, and only pass lines on: the
//! requests are carried out by threads that share the program's.

use std::convert::Infallible;
use std::sync::Arc;
use std::sync::mpsc::{self, Sender};
use std::time::{Duration, Instant};
use std::{io, thread};

use super::socket::{Connection, Listener, leave_descriptors};
use super::{Address, Answer, PROTOCOL, Request};
use crate::sync::Inside;

/// Each has a thread. Further callers are hung up on.
const MAX_CALLERS: usize = 64;
/// Room for the longest path.
const MAX_REQUEST_BYTES: usize = 8 << 10;
/// For a caller to say what it wants, and again to take the answer.
const PATIENCE: Duration = Duration::from_secs(5);

/// A request whose caller is waiting.
pub(crate) struct Visit {
    request: Request,
    reply: Sender<Answer>,
}

impl Visit {
    pub(crate) fn answer_with(self, answer: impl FnOnce(Request) -> Answer) {
        // The caller may have gone meanwhile.
        let _ = self.reply.send(answer(self.request));
    }
}

/// Takes over the calling thread for good, and hands each request to `announce`.
pub(crate) fn keep_door(
    address: Address,
    announce: impl Fn(Visit) + Send + Sync + 'static,
) -> io::Result<Infallible> {
    // Keeps this thread's allocations out of the host's pool, whose descriptor it is about to lose.
    let _inside = Inside::enter();
    leave_descriptors()?;
    let (listener, announce) = (Listener::bind(&address.name()?)?, Arc::new(announce));
    loop {
        let has_room = |_: &Connection| Arc::strong_count(&announce) <= MAX_CALLERS;
        let callers = listener.accept()?.filter(has_room);
        if let Some(caller) = callers.filter(|caller| !caller.is_abandoned()) {
            let (announce, thread) = (Arc::clone(&announce), thread::Builder::new());
            // Without a thread, the caller is hung up on.
            let _ = thread.spawn(move || attend(&caller, &*announce));
        }
    }
}

fn attend(caller: &Connection, announce: impl Fn(Visit)) -> io::Result<()> {
    let _inside = Inside::enter();
    let line = caller.receive_line(MAX_REQUEST_BYTES, Instant::now() + PATIENCE)?;
    // The process may have been stopped, and the caller was told that nothing has happened.
    if caller.is_abandoned() {
        return Ok(());
    }
    let request = match line.split_once(' ') {
        Some((PROTOCOL, request)) => Request::parse(request),
        _ => None,
    };
    let request = request.ok_or_else(|| "its version of tallow has no such request".to_owned());
    let answer = request.and_then(|request| {
        let (reply, answer) = mpsc::channel();
        announce(Visit { request, reply });
        (answer.recv()).unwrap_or_else(|_| Err("it is exiting, or has failed".to_owned()))
    });
    let line = match answer {
        Ok(answer) => format!("{PROTOCOL} ok {answer}"),
        Err(reason) => format!("{PROTOCOL} no {reason}"),
    };
    caller.send_line(&line.replace('\n', " "), Instant::now() + PATIENCE)
}
