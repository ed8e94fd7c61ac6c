//! What tallow does at each of the program's calls.
//!
//! Where a function is given a `call`, that is the program's own call to the driver. Until tallow is
//! installed, these only keep track of contexts, streams and captures, and hand every call on.

pub(crate) mod allocate;
pub(crate) mod by_driver;
pub(crate) mod contexts;
pub(crate) mod events;
pub(crate) mod graphs;
pub(crate) mod peers;
pub(crate) mod pools;
pub(crate) mod streams;
pub(crate) mod waits;
