//! The limits on input. Each is far above real use; `docs/traces.md` states them.

/// Events on one card.
pub const EVENTS: usize = 100_000_000;
/// Streams on one card.
pub const STREAMS: usize = 65_536;
/// Cards, by ordinal.
pub const DEVICES: u64 = 1024;
/// One block, and all live blocks together. Viewers count in doubles, which are exact up to here.
pub const BYTES: u64 = (1 << 53) - 1;
/// An address. With [`BYTES`] added it still fits a signed 64-bit integer.
pub const ADDRESS: u64 = 1 << 62;

/// A table, once unzipped.
pub const TABLE_BYTES: u64 = 16 << 30;
/// One row of a table, and all that comes before the first.
pub const ROW_BYTES: usize = 64 << 10;
pub const COLUMNS: usize = 1024;
/// Lines in a row that hold no data. A spreadsheet can end in half as many.
pub const IDLE_LINES: u64 = 1 << 21;

/// A snapshot, once unzipped.
pub const SNAPSHOT_BYTES: u64 = 1 << 30;
/// A snapshot's lists, dictionaries and strings.
pub const OBJECTS: usize = 20_000_000;
/// What those lists and dictionaries hold, and a pickle's memo.
pub const VALUES: usize = 150_000_000;
/// Values that a pickle has read but not yet put anywhere. Python writes batches of 1,000.
pub const LOOSE_VALUES: usize = 1 << 22;
/// A real snapshot nests seven deep.
pub const NESTING: usize = 64;

/// Labels, function names and paths are cut to this many bytes.
pub const TEXT_BYTES: usize = 1024;
/// Stacks are cut to their innermost frames.
pub const FRAMES: usize = 256;
