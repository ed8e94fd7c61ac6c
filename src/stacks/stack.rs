//! One call stack. An allocation only walks it. Names are looked up when a report first needs them.

#![allow(unsafe_code)]

use std::sync::{Arc, OnceLock};
use std::{env, ptr};

use super::own_code::{is_entry_point, is_own_code};

/// The frame below `main` or a thread's function.
const RUNTIME_START: &str = "__rust_begin_short_backtrace";
/// The innermost frames that are kept of a stack.
const MAX_FRAMES: usize = 256;

pub(crate) struct Stack {
    id: usize,
    return_addresses: Arc<[usize]>,
    frames: OnceLock<Vec<String>>,
}

impl Stack {
    pub(super) fn new(id: usize, return_addresses: Arc<[usize]>) -> Self {
        Self {
            id,
            return_addresses,
            frames: OnceLock::new(),
        }
    }

    pub(crate) fn id(&self) -> usize {
        self.id
    }

    /// The calls in the program's own code, innermost first, each as `FUNCTION at FILE:LINE` or as
    /// the function alone.
    pub(crate) fn frames(&self) -> &[String] {
        self.frames.get_or_init(|| {
            let addresses = self.return_addresses.iter().copied();
            let all: Vec<_> = addresses.flat_map(frames_at).collect();
            let folder = env::current_dir().unwrap_or_default();
            let folder = format!("{}/", folder.display());
            own(&all).map(|frame| frame.text(&folder)).collect()
        })
    }
}

/// The function of one of a stack's [frames](Stack::frames). Closures count as the one around them.
pub(crate) fn function_of(frame: &str) -> String {
    let (function, place) = frame.split_once(" at ").unzip();
    let function = function.unwrap_or(frame).trim_end_matches("::{{closure}}");
    let file = place.and_then(|place| place.rsplit_once(':')?.0.rsplit('/').next());
    match file {
        // Line tables alone give no path, and every layer has a `forward`.
        Some(file) if !function.contains("::") => format!("{function} ({file})"),
        _ => function.to_owned(),
    }
}

/// Reads the program's symbols now, which the first look-up would do.
pub(crate) fn load_names() {
    walk()
        .into_iter()
        .for_each(|address| drop(frames_at(address)));
}

/// The calling thread's return addresses.
pub(super) fn walk() -> Vec<usize> {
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

struct Frame {
    function: String,
    /// Empty without line tables.
    file: String,
    line: u32,
}

impl Frame {
    /// With a file that is in `folder` named from there.
    fn text(&self, folder: &str) -> String {
        let Self { function, line, .. } = self;
        match self.file.strip_prefix(folder).unwrap_or(&self.file) {
            "" => function.clone(),
            file => format!("{function} at {file}:{line}"),
        }
    }
}

/// The function that `return_address` is in, after those that were inlined there.
fn frames_at(return_address: usize) -> Vec<Frame> {
    let mut frames = Vec::new();
    backtrace::resolve(ptr::without_provenance_mut(return_address), |symbol| {
        let file = symbol.filename().map(|file| file.to_string_lossy().into());
        frames.extend(symbol.name().map(|function| Frame {
            function: format!("{function:#}"),
            file: file.unwrap_or_default(),
            line: symbol.lineno().unwrap_or_default(),
        }));
    });
    frames
}

fn own(frames: &[Frame]) -> impl Iterator<Item = &Frame> {
    let entry = (frames.iter()).rposition(|frame| is_entry_point(&frame.function));
    (frames[entry.map_or(0, |entry| entry + 1)..].iter())
        .take_while(|frame| !frame.function.contains(RUNTIME_START))
        .filter(|frame| is_own_code(&frame.function, &frame.file))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_programs_own_calls_are_kept() {
        let frames = [
            ("walk", "/remapped/stack.rs"),
            ("tallow::hook::entries::cuMemAllocAsync", ""),
            ("candle_core::tensor::Tensor::matmul", ""),
            ("<app::Layer as candle_core::Module>::forward", "/app/a.rs"),
            ("tallow::report::labels::with_label", ""),
            ("app::main", ""),
            ("std::sys::backtrace::__rust_begin_short_backtrace", ""),
            ("main", ""),
        ];
        let frames = frames.map(|(function, file)| Frame {
            function: function.into(),
            file: file.into(),
            line: 40,
        });
        assert_eq!(
            Vec::from_iter(own(&frames).map(|frame| frame.text("/app/"))),
            [
                "<app::Layer as candle_core::Module>::forward at a.rs:40",
                "app::main"
            ]
        );
    }

    #[test]
    fn a_function_is_named_without_its_line_and_its_closures() {
        for (frame, function) in [
            ("app::serve::{{closure}}::{{closure}}", "app::serve"),
            ("app::serve at src/main.rs:7", "app::serve"),
            ("forward at src/model.rs:7", "forward (model.rs)"),
            ("main", "main"),
        ] {
            assert_eq!(function_of(frame), function);
        }
    }
}
