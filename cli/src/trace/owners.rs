//! Who asked for a block: a label, a pool and a call stack. Each distinct one is stored once.

use std::hash::Hash;

use tallow::__private::is_own_code;

use super::limits;

type Set<T> = indexmap::IndexSet<T, foldhash::fast::RandomState>;

/// An index into [`Owners`]. The default has no label, pool or stack.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct OwnerId(u32);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct FrameId(u32);

/// The default is the empty stack.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct StackId(u32);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
struct TextId(u32);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
struct Owner {
    label: TextId,
    pool: TextId,
    stack: StackId,
    is_by_driver: bool,
}

/// One call in a stack. What is not known is empty or 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Frame<'a> {
    pub function: &'a str,
    pub file: &'a str,
    pub line: u32,
}

/// The owners of a trace's blocks.
#[derive(Debug)]
pub struct Owners {
    texts: Set<Box<str>>,
    frames: Set<(TextId, TextId, u32)>,
    stacks: Set<Vec<FrameId>>,
    owners: Set<Owner>,
}

impl Default for Owners {
    fn default() -> Self {
        Self {
            texts: Set::from_iter([Box::default()]),
            frames: Set::default(),
            stacks: Set::from_iter([Vec::new()]),
            owners: Set::from_iter([Owner::default()]),
        }
    }
}

impl Owners {
    pub(super) fn add_frame(&mut self, frame: Frame<'_>) -> FrameId {
        let frame = (
            self.add_text(frame.function),
            self.add_text(frame.file),
            frame.line,
        );
        FrameId(intern(&mut self.frames, frame))
    }

    /// Takes the frames innermost first.
    pub(super) fn add_stack(&mut self, frames: impl IntoIterator<Item = FrameId>) -> StackId {
        let frames = frames.into_iter().take(limits::FRAMES).collect();
        StackId(intern(&mut self.stacks, frames))
    }

    pub(super) fn add(&mut self, label: &str, pool: &str, stack: StackId) -> OwnerId {
        let owner = Owner {
            label: self.add_text(label),
            pool: self.add_text(pool),
            stack,
            is_by_driver: false,
        };
        OwnerId(intern(&mut self.owners, owner))
    }

    fn add_text(&mut self, text: &str) -> TextId {
        let text = &text[..text.floor_char_boundary(limits::TEXT_BYTES)];
        TextId(match self.texts.get_index_of(text) {
            Some(index) => index as u32,
            None => intern(&mut self.texts, text.into()),
        })
    }

    fn text(&self, id: TextId) -> &str {
        &self.texts[id.0 as usize]
    }

    /// The same owner, for a block that the driver served.
    pub(super) fn by_driver(&mut self, id: OwnerId) -> OwnerId {
        let owner = Owner {
            is_by_driver: true,
            ..self.owners[id.0 as usize]
        };
        OwnerId(intern(&mut self.owners, owner))
    }

    /// Empty if there is none.
    pub fn label(&self, id: OwnerId) -> &str {
        self.text(self.owners[id.0 as usize].label)
    }

    /// Empty for the default pool.
    pub fn pool(&self, id: OwnerId) -> &str {
        self.text(self.owners[id.0 as usize].pool)
    }

    /// Innermost first.
    pub fn stack(&self, id: OwnerId) -> impl Iterator<Item = Frame<'_>> + Clone {
        let stack = &self.stacks[self.owners[id.0 as usize].stack.0 as usize];
        stack.iter().map(|frame| {
            let (function, file, line) = self.frames[frame.0 as usize];
            Frame {
                function: self.text(function),
                file: self.text(file),
                line,
            }
        })
    }

    /// What a person would call the owner: its label, else the innermost call that the program
    /// itself made, else the innermost in a Python library, else its kind or its pool.
    pub fn name(&self, id: OwnerId) -> Option<String> {
        if !self.label(id).is_empty() {
            return Some(self.label(id).to_owned());
        }
        let stack = || self.stack(id);
        let in_python = stack().filter(|frame| frame.file.ends_with(".py"));
        // Under Python, the compiled frames are its own and PyTorch's, whatever they are called.
        let call = (in_python.clone().find(Frame::is_own))
            .or_else(|| in_python.clone().next())
            .or_else(|| stack().find(Frame::is_own));
        match call {
            Some(frame) => Some(frame.short()),
            None if self.owners[id.0 as usize].is_by_driver => Some("plain allocations".into()),
            None => Some(self.pool(id))
                .filter(|pool| !pool.is_empty())
                .map(|pool| format!("pool {pool}")),
        }
    }
}

impl Frame<'_> {
    pub fn is_own(&self) -> bool {
        is_own_code(self.function, self.file)
    }

    /// As in `forward (model.py:39)`.
    pub fn short(&self) -> String {
        match self.file.rsplit(['/', '\\']).next() {
            Some(file) if self.line > 0 => format!("{} ({file}:{})", self.function, self.line),
            _ => self.function.trim_end_matches("::{{closure}}").to_owned(),
        }
    }
}

fn intern<T: Hash + Eq>(set: &mut Set<T>, value: T) -> u32 {
    // The limits on input keep every set far smaller than 2^32.
    set.insert_full(value).0 as u32
}
