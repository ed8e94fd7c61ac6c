//! The rules that a real driver leaves unchecked.

macro_rules! rules {
    ($($(#[$doc:meta])* $rule:ident = $name:literal,)*) => {
        /// A rule whose breach a real driver would not report, or would report only by luck.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum Rule {
            $($(#[$doc])* $rule,)*
        }

        impl Rule {
            /// The rule's name in reports.
            pub fn name(self) -> &'static str {
                match self {
                    $(Self::$rule => $name,)*
                }
            }

            pub(crate) fn from_name(name: &str) -> Option<Self> {
                match name {
                    $($name => Some(Self::$rule),)*
                    _ => None,
                }
            }
        }
    };
}

rules! {
    /// Work on a block is not ordered behind work on an earlier block with the same physical bytes.
    UnorderedReuse = "unordered-reuse",
    /// Two live blocks have the same physical bytes.
    OverlappingBlocks = "overlapping-blocks",
    /// Work touches bytes that no live block has, or a block ended that never began.
    OutsideBlock = "outside-block",
    /// A graph replays onto bytes that another block has had since the capture.
    ReplayIntoReusedMemory = "replay-into-reused-memory",
    /// Work or a new block meets an address with no memory behind it.
    UnmappedAddress = "unmapped-address",
    /// Work touches memory that its card has not been given access to, or writes where it may only read.
    NoAccess = "no-access",
    /// Memory was unmapped before the host knew that the work on it had finished.
    UnmapUnderWork = "unmap-under-work",
    /// Work on a stream-ordered allocation is not ordered behind the allocation.
    UseBeforeAllocation = "use-before-allocation",
    /// A free is not ordered behind the allocation and all work on it.
    FreeUnderWork = "free-under-work",
    /// A stream, event, page or other handle was used after its end.
    StaleHandle = "stale-handle",
    /// A host function or a user object's destructor called the driver.
    CallFromCallback = "call-from-callback",
}
