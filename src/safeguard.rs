//! The rules that keep memory safe, named so that a test can prove that each is needed.
//!
//! In a debug build with the `test-switches` feature, `TALLOW_TEST_WITHOUT=Name` switches one off.
//! In every other build [`Safeguard::is_on`] is the constant `true`.

#[derive(Clone, Copy, Debug)]
pub(crate) enum Safeguard {
    /// A page is unmapped only after the work that uses it.
    FenceBeforeUnmap,
    /// So is an address that a page has moved away from.
    FenceBeforeUnmappingAlias,
    /// A stream that takes another's busy page first waits for it.
    WaitBeforeReuse,
    /// Each thread's per-thread stream is a different stream.
    PerThreadIdentity,
    /// A block that is freed on another stream than its own waits for that one too.
    FreeingStream,
    /// A new stream with a destroyed one's handle is a different stream.
    RecycledHandle,
    /// An event that could not be recorded is no fence.
    UnrecordedEvent,
    /// A block that is freed during a capture waits for the graph's end.
    GraphLifetime,
    /// A new peer gets access to the mappings that there are already.
    EarlierMappings,
    /// A layer that streams is used only behind its copy.
    CopyBeforeTurn,
    /// A slot is filled only behind the last use of the layer that it held.
    TurnBeforeCopy,
}

impl Safeguard {
    #[cfg(not(all(feature = "test-switches", debug_assertions)))]
    #[inline(always)]
    pub(crate) fn is_on(self) -> bool {
        true
    }

    #[cfg(all(feature = "test-switches", debug_assertions))]
    pub(crate) fn is_on(self) -> bool {
        use std::sync::LazyLock;
        static OFF: LazyLock<Option<String>> =
            LazyLock::new(|| std::env::var("TALLOW_TEST_WITHOUT").ok());
        OFF.as_ref().is_none_or(|off| *off != format!("{self:?}"))
    }
}
