//! Contexts, resets, fork and exit.
#![allow(unsafe_code)]

use std::sync::OnceLock;

use tallow_sim::cuda::{Context, Cuda};
use tallow_sim::{Code, MIB};

use super::{Answer, NEEDS_TWO_CARDS, OWN, Question, code, fact, says};
use crate::lab::{Lab, PAGE};

static ASK_AT_EXIT: OnceLock<Cuda> = OnceLock::new();

/// Must come before the driver starts, since exit handlers run in reverse order.
pub fn register_exit_handler() {
    extern "C" fn at_exit() {
        if let Some(cuda) = ASK_AT_EXIT.get() {
            println!("{}", code(cuda.current()));
        }
    }
    // SAFETY: the handler uses only a static and standard output.
    unsafe { libc::atexit(at_exit) };
}

/// Frees a block of the first context on the thread's own stream in `other`.
fn free_under(lab: &Lab, other: impl FnOnce() -> Result<Context, Code>) -> Answer {
    let address = lab.alloc_async(MIB, OWN)?;
    lab.synchronize(OWN)?;
    other()?;
    says([code(
        lab.free_async(address, OWN)
            .and_then(|()| lab.synchronize(OWN)),
    )])
}

/// The code that `call` gives in a child of fork.
fn forked(call: impl FnOnce() -> Result<(), Code>) -> String {
    let mut status = 0;
    // SAFETY: the child makes one call of the driver, and ends without running any handler.
    unsafe {
        match libc::fork() {
            -1 => return "no fork".into(),
            0 => libc::_exit(call().err().map_or(0, |code| code.0.min(255) as i32)),
            child => libc::waitpid(child, &mut status, 0),
        }
    };
    match libc::WIFEXITED(status) {
        true => code(Code(libc::WEXITSTATUS(status) as u32).result()),
        false => "crash".into(),
    }
}

pub const QUESTIONS: &[Question] = &[
    (
        "With no context: plain allocation; plain free; memory info",
        |lab| {
            let address = lab.alloc(MIB)?;
            says(lab.unbound(|| {
                [
                    code(lab.alloc(MIB)),
                    code(lab.free(address)),
                    code(lab.memory_info()),
                ]
            }))
        },
    ),
    (
        "With no context: async free on the thread's stream; on a created one",
        |lab| {
            let stream = lab.create_stream()?;
            let frees = [
                (lab.alloc_async(MIB, stream)?, OWN),
                (lab.alloc_async(MIB, stream)?, stream),
            ];
            lab.synchronize(stream)?;
            says(
                lab.unbound(|| {
                    frees.map(|(address, stream)| code(lab.free_async(address, stream)))
                }),
            )
        },
    ),
    (
        "With no context: reserve; create; map; set-access; unmap; release",
        |lab| {
            let (address, pages) = lab.mapped(1)?;
            says(lab.unbound(|| {
                [
                    code(lab.reserve(PAGE)),
                    code(lab.create(PAGE, 0)),
                    code(lab.map(address + PAGE, PAGE, pages[0])),
                    code(lab.set_access(address, PAGE, 0)),
                    code(lab.unmap(address, PAGE)),
                    code(lab.release(pages[0])),
                ]
            }))
        },
    ),
    ("Async free on another context's stream", |lab| {
        free_under(lab, || lab.create_context(0))
    }),
    ("Async free on another card's stream", |lab| {
        match lab.card_count()? {
            1 => Ok(NEEDS_TWO_CARDS.into()),
            _ => free_under(lab, || lab.bind(1)),
        }
    }),
    (
        "After a reset: allocation; the handle is the same; the id is the same",
        |lab| {
            let id = lab.context_id(lab.context)?;
            lab.reset_primary(0)?;
            let before_retain = code(lab.alloc(MIB));
            let context = lab.bind(0)?;
            says([
                before_retain,
                fact(context == lab.context),
                fact(lab.context_id(context)? == id),
            ])
        },
    ),
    (
        "After the last release: still current; allocation; making it current; a further release",
        |lab| {
            lab.release_primary(0)?;
            let (is_current, allocation) = (lab.current()? == lab.context, lab.alloc(MIB));
            says([
                fact(is_current),
                code(allocation),
                code(lab.set_current(lab.context)),
                code(lab.release_primary(0)),
            ])
        },
    ),
    (
        "Between the last release and a retain: unmap; release; freeing the addresses",
        |lab| {
            let (address, pages) = lab.mapped(1)?;
            lab.release_primary(0)?;
            says(
                [
                    lab.unmap(address, PAGE),
                    lab.release(pages[0]),
                    lab.unreserve(address, 2 * PAGE),
                ]
                .map(code),
            )
        },
    ),
    (
        "A mapping after a reset: has access; keeps its bytes; unmap; map again",
        |lab| {
            let (address, pages) = lab.mapped(1)?;
            lab.fill(address, 7, 1, OWN)?;
            lab.synchronize(OWN)?;
            lab.reset_primary(0)?;
            lab.bind(0)?;
            let has_access = lab.access(address, 0) == Ok(3);
            let is_kept = has_access && lab.read(address, 1, OWN) == Ok(vec![7]);
            let (unmap, map) = (lab.unmap(address, PAGE), lab.map(address, PAGE, pages[0]));
            says([fact(has_access), fact(is_kept), code(unmap), code(map)])
        },
    ),
    ("Free after a reset: an async block; a plain one", |lab| {
        let (pooled, plain) = (lab.alloc_async(MIB, OWN)?, lab.alloc(4 * MIB)?);
        lab.synchronize(OWN)?;
        lab.reset_primary(0)?;
        lab.bind(0)?;
        says([code(lab.free_async(pooled, OWN)), code(lab.free(plain))])
    }),
    (
        "In a child of fork: start-up; the current context; allocation",
        |lab| {
            says([
                forked(|| lab.init()),
                forked(|| lab.current().map(drop)),
                forked(|| lab.alloc(1).map(drop)),
            ])
        },
    ),
    (
        "The current context in an exit handler from before the driver's start",
        |lab| {
            ASK_AT_EXIT.get_or_init(|| **lab);
            Ok(String::new())
        },
    ),
];
