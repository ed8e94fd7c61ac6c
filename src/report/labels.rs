//! Names for the blocks that a piece of code allocates. A block holds only a number.

use std::collections::HashMap;
use std::sync::{Arc, LazyLock, Once};

use crate::runtime::{self, scopes};
use crate::sync::{Rank, RwLock};

/// A label is never forgotten, so one that is made for each request must not grow without end.
const MAX_LABELS: usize = 1 << 16;
const MAX_PATH_BYTES: usize = 256;

static LABELS: LazyLock<RwLock<Vec<Entry>>> =
    LazyLock::new(|| RwLock::new(Rank::Leaf, vec![Entry::default()]));

#[derive(Default)]
struct Entry {
    /// The names from the outermost scope inwards, as in `decoder/layer 12`.
    path: Arc<str>,
    children: HashMap<Box<str>, Label>,
}

/// A place in the tree of scopes. Its root, 0, is no label.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Label(pub(crate) u32);

/// Runs `work`, and labels the blocks that this thread allocates meanwhile.
///
/// Reports name a block's owner by its label. Labels nest, as in `decoder/layer 12`. Entering a
/// scope costs one look-up in a table, and the allocations in it cost nothing more. Burn allocates
/// on a thread of its own, so there use [`Device::with_label`](crate::Device::with_label).
///
/// There can be 65,536 labels, each cut to 256 bytes. Further ones count as the scope around them.
///
/// ```
/// # fn allocate_the_cache() {}
/// let cache = tallow::with_label("kv-cache", || allocate_the_cache());
/// ```
pub fn with_label<T>(name: &str, work: impl FnOnce() -> T) -> T {
    struct Restore(Label);

    impl Drop for Restore {
        fn drop(&mut self) {
            self.0.make_current();
        }
    }

    let _restore = Restore(Label::current().child(name).make_current());
    work()
}

impl Label {
    /// The calling thread's.
    pub(crate) fn current() -> Self {
        Self(scopes::thread_label())
    }

    /// What the calling thread's allocations on the card with this ordinal get.
    pub(crate) fn in_force_on(device: usize) -> Self {
        Self(runtime::label_on(device))
    }

    /// Makes it the calling thread's, and returns the one before.
    fn make_current(self) -> Self {
        Self(scopes::swap_thread_label(self.0))
    }

    pub(crate) fn child(self, name: &str) -> Self {
        let name = cut(name);
        if name.is_empty() {
            return self;
        }
        let find = |labels: &[Entry]| labels[self.0 as usize].children.get(name).copied();
        if let Some(known) = find(&LABELS.read()) {
            return known;
        }
        let mut labels = LABELS.write();
        if let Some(known) = find(&labels) {
            return known;
        }
        if labels.len() > MAX_LABELS {
            drop(labels);
            static WARNING: Once = Once::new();
            WARNING.call_once(|| log::warn!("there are {MAX_LABELS} labels: new ones are ignored"));
            return self;
        }
        let child = Self(labels.len() as u32);
        let parent = &mut labels[self.0 as usize];
        parent.children.insert(name.into(), child);
        let separator = if parent.path.is_empty() { "" } else { "/" };
        let path = cut(&[&parent.path, separator, name].concat()).into();
        labels.push(Entry {
            path,
            ..Entry::default()
        });
        child
    }

    pub(crate) fn path(self) -> Option<Arc<str>> {
        (self.0 != 0).then(|| Arc::clone(&LABELS.read()[self.0 as usize].path))
    }
}

fn cut(text: &str) -> &str {
    &text[..text.floor_char_boundary(MAX_PATH_BYTES)]
}

/// Shows a user's text on one line, with nothing in it that a terminal would obey.
pub fn printable(text: &str) -> std::borrow::Cow<'_, str> {
    if !text.contains(char::is_control) {
        return text.into();
    }
    let escape = |c: char| {
        if c.is_control() {
            c.escape_default().to_string()
        } else {
            c.into()
        }
    };
    text.chars().map(escape).collect::<String>().into()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn current_path() -> Option<String> {
        Label::current().path().map(|path| path.to_string())
    }

    #[test]
    fn scopes_nest_and_end() {
        with_label("decoder", || {
            assert_eq!(
                with_label("layer 12", current_path).unwrap(),
                "decoder/layer 12"
            );
            assert_eq!(with_label("", current_path).unwrap(), "decoder");
            assert_eq!(std::thread::spawn(current_path).join().unwrap(), None);
        });
        assert_eq!(current_path(), None);
    }

    #[test]
    fn a_panic_ends_the_scope() {
        std::panic::catch_unwind(|| with_label("doomed", || panic!("on purpose"))).unwrap_err();
        assert_eq!(current_path(), None);
    }

    #[test]
    fn a_name_is_stored_once_and_cut_between_characters() {
        assert_eq!(
            with_label("same", Label::current),
            with_label("same", Label::current)
        );
        assert_eq!(
            with_label(&"€".repeat(1000), current_path).unwrap(),
            "€".repeat(85)
        );
    }

    #[test]
    fn control_characters_are_spelled_out() {
        assert_eq!(printable("a\n\x1b[2J \"é\""), "a\\n\\u{1b}[2J \"é\"");
    }
}
