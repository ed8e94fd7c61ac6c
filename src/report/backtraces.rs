//! The call stack behind each live block, if backtraces are switched on.
//!
//! An allocation only walks the stack. Each distinct stack is captured once more for its names,
//! which are looked up when a report first needs them.

use std::backtrace::Backtrace;
use std::collections::HashMap;
use std::sync::{Arc, LazyLock, OnceLock};

use super::system;
use crate::pool::{Account, Card, Event, Observer};
use crate::sync::Mutex;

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

static STACKS: LazyLock<Mutex<Stacks>> = LazyLock::new(Mutex::default);

#[derive(Default)]
struct Stacks {
    by_return_addresses: HashMap<Vec<usize>, Arc<Stack>>,
    /// Addresses are unique among a process's cards.
    by_block: HashMap<u64, Arc<Stack>>,
}

pub(super) struct Stack {
    pub(super) id: usize,
    capture: Backtrace,
    frames: OnceLock<Vec<String>>,
}

impl Stack {
    /// The stack that allocated the live block at `address`.
    pub(super) fn of_block(address: u64) -> Option<Arc<Self>> {
        STACKS.lock().by_block.get(&address).cloned()
    }

    /// Innermost first, each as `FUNCTION at FILE:LINE`, or as the function alone.
    pub(super) fn frames(&self) -> &[String] {
        self.frames
            .get_or_init(|| trim(parse(&self.capture.to_string())))
    }
}

pub(super) struct Tracer;

impl Observer for Tracer {
    fn observe(&self, _: &Card, _: &Account, event: &Event) {
        match event {
            Event::Allocated { block, .. } => {
                let key = system::return_addresses();
                let stacks = &mut *STACKS.lock();
                let id = stacks.by_return_addresses.len();
                let stack = stacks.by_return_addresses.entry(key).or_insert_with(|| {
                    Arc::new(Stack {
                        id,
                        capture: Backtrace::force_capture(),
                        frames: OnceLock::new(),
                    })
                });
                stacks.by_block.insert(block.address, Arc::clone(stack));
            }
            Event::Freed { block, .. } => drop(STACKS.lock().by_block.remove(&block.address)),
            _ => {}
        }
    }
}

/// The standard library gives its frames only as text: `N: FUNCTION`, then `at FILE:LINE:COLUMN`.
fn parse(text: &str) -> Vec<String> {
    let mut frames: Vec<String> = Vec::new();
    for line in text.lines().map(str::trim) {
        if let (Some(place), Some(frame)) = (line.strip_prefix("at "), frames.last_mut()) {
            let without_column = place.rsplit_once(':').map_or(place, |(place, _)| place);
            *frame = format!("{frame} at {without_column}");
        } else if let Some((_, function)) = line.split_once(": ") {
            frames.push(function.to_owned());
        }
    }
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
        let text = "   0: <tallow::Tracer as tallow::Observer>::observe
             at /t/src/report.rs:5:9
   1: __rust_try
   2: tallow::hook::entries::cuMemAllocAsync
   3: malloc_async
             at /home/me/.cargo/registry/cudarc-0.19.10/src/result.rs:7:1
   4: <f32 as candle_core::Map1>::map
   5: candle_core::Tensor::matmul
   6: <app::Layer as candle_core::Module>::forward
             at ./src/layer.rs:40:17
   7: tallow::with_label
   8: app::main
   9: std::sys::backtrace::__rust_begin_short_backtrace
  10: main
";
        let expected = [
            "candle_core::Tensor::matmul",
            "<app::Layer as candle_core::Module>::forward at ./src/layer.rs:40",
            "app::main",
        ];
        assert_eq!(trim(parse(text)), expected);
    }
}
