//! Data structures and parsers that know nothing of the driver's state.

pub mod clock;
pub mod contents;
pub mod history;
pub mod host;
pub mod pace;
pub mod ptx;
pub mod source;
pub mod space;
pub mod table;
pub mod timelines;
