//! The call stack behind each live block, if backtraces are switched on.
//!
//! An allocation only walks the stack. Names are looked up when a report first needs them.

#![allow(unsafe_code)]

use std::collections::HashMap;
use std::sync::{Arc, LazyLock, OnceLock};
use std::{env, ptr};

use crate::books::Pool;
use crate::lanes::{Event, Observer};
use crate::sync::{Mutex, Rank};

/// Code between the program and the driver, by the start of its function's name.
const PLUMBING: [&str; 9] = [
    "std::",
    "core::",
    "alloc::",
    "__rust",
    "tallow::",
    "cuMem",
    "cudarc::",
    "candle_core::",
    "cubecl",
];
/// The same by its folder, since a function that was inlined is known only by its last name.
const PLUMBING_FOLDERS: [&str; 4] = ["/rustc/", "/cudarc-", "/candle-core", "/cubecl"];
/// Where a call enters tallow.
const HOOK: &str = "tallow::hook::";
/// The frame below `main` or a thread's function.
const RUNTIME_START: &str = "__rust_begin_short_backtrace";
/// The innermost frames that are kept of a stack.
const MAX_FRAMES: usize = 256;

static STACKS: LazyLock<Mutex<Stacks>> =
    LazyLock::new(|| Mutex::new(Rank::Leaf, Stacks::default()));

#[derive(Default)]
struct Stacks {
    by_return_addresses: HashMap<Vec<usize>, Arc<Stack>>,
    /// Addresses are unique among a process's cards.
    by_block: HashMap<u64, Arc<Stack>>,
}

pub(super) struct Stack {
    pub(super) id: usize,
    return_addresses: Vec<usize>,
    frames: OnceLock<Vec<String>>,
}

impl Stack {
    /// The stack that allocated the live block at `address`.
    pub(super) fn of_block(address: u64) -> Option<Arc<Self>> {
        STACKS.lock().by_block.get(&address).cloned()
    }

    /// Innermost first, each as `FUNCTION at FILE:LINE`, or as the function alone.
    pub(super) fn frames(&self) -> &[String] {
        let addresses = self.return_addresses.iter().copied();
        (self.frames).get_or_init(|| trim(addresses.flat_map(frames_at).collect()))
    }
}

pub(super) struct Tracer;

impl Observer for Tracer {
    fn observe(&self, _: usize, _: &Pool, event: &Event) {
        match event {
            Event::Allocated { block, .. } | Event::AllocatedByDriver(block) => {
                let key = return_addresses();
                let stacks = &mut *STACKS.lock();
                let id = stacks.by_return_addresses.len();
                let stack = stacks.by_return_addresses.entry(key);
                let stack = stack.or_insert_with_key(|key| {
                    Arc::new(Stack {
                        id,
                        return_addresses: key.clone(),
                        frames: OnceLock::new(),
                    })
                });
                stacks.by_block.insert(block.address, Arc::clone(stack));
            }
            Event::Freed { block, .. } | Event::FreedByDriver(block) => {
                STACKS.lock().by_block.remove(&block.address);
            }
            _ => {}
        }
    }
}

fn return_addresses() -> Vec<usize> {
    let mut addresses = Vec::with_capacity(MAX_FRAMES);
    // SAFETY: Linux's unwinder may run on several threads at once. The safe form would take a lock
    // that a thread which looks names up holds while it allocates, and so might wait for this one.
    unsafe {
        backtrace::trace_unsynchronized(|frame| {
            addresses.push(frame.ip().addr());
            addresses.len() < MAX_FRAMES
        });
    }
    addresses
}

/// The function that `return_address` is in, after those that were inlined there.
fn frames_at(return_address: usize) -> Vec<String> {
    let working_directory = env::current_dir().unwrap_or_default();
    let mut frames = Vec::new();
    backtrace::resolve(ptr::without_provenance_mut(return_address), |symbol| {
        let Some(function) = symbol.name() else {
            return;
        };
        frames.push(match symbol.filename().zip(symbol.lineno()) {
            Some((file, line)) => {
                let file = file.strip_prefix(&working_directory).unwrap_or(file);
                format!("{function:#} at {}:{line}", file.display())
            }
            None => format!("{function:#}"),
        });
    });
    frames
}

/// Keeps the program's own frames, and the one call into the framework that they made.
fn trim(mut frames: Vec<String>) -> Vec<String> {
    let end = frames
        .iter()
        .position(|frame| frame.contains(RUNTIME_START));
    frames.truncate(end.unwrap_or(frames.len()));
    let hook = frames.iter().rposition(|frame| frame.starts_with(HOOK));
    let callers = &frames[hook.map_or(0, |hook| hook + 1)..];
    let (inner, outer) = callers.split_at(
        callers
            .iter()
            .take_while(|frame| is_plumbing(frame))
            .count(),
    );
    let own = outer.iter().filter(|frame| !is_plumbing(frame));
    inner.last().into_iter().chain(own).cloned().collect()
}

fn is_plumbing(frame: &str) -> bool {
    let is_known = |path: &str| PLUMBING.iter().any(|start| path.starts_with(start));
    // A trait's method is written `<Type as Trait>::method`, and a built-in type has no crate.
    let name = frame
        .trim_start_matches(['<', '&'])
        .trim_start_matches("mut ");
    let owner = match name.split_once(" as ") {
        Some((kind, of_trait)) if !kind.contains("::") => of_trait,
        _ => name,
    };
    is_known(owner) || PLUMBING_FOLDERS.iter().any(|folder| frame.contains(folder))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn plumbing_is_trimmed_but_for_the_call_that_the_program_made() {
        let frames = [
            "<tallow::Tracer as tallow::Observer>::observe at /t/src/report.rs:5",
            "__rust_try",
            "tallow::hook::entries::cuMemAllocAsync",
            "malloc_async at /home/me/.cargo/registry/cudarc-0.19.10/src/result.rs:7",
            "<f32 as candle_core::Map1>::map",
            "candle_core::Tensor::matmul",
            "<app::Layer as candle_core::Module>::forward at src/layer.rs:40",
            "tallow::with_label",
            "app::main",
            "std::sys::backtrace::__rust_begin_short_backtrace",
            "main",
        ];
        let expected = [
            "candle_core::Tensor::matmul",
            "<app::Layer as candle_core::Module>::forward at src/layer.rs:40",
            "app::main",
        ];
        assert_eq!(trim(frames.map(String::from).into()), expected);
    }

    #[test]
    fn the_entry_points_are_where_trimming_looks_for_them() {
        let entry = std::any::type_name_of_val(&crate::hook::entries::cuMemAllocAsync);
        assert!(entry.starts_with(HOOK), "{entry}");
    }
}
