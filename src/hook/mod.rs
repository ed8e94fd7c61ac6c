//! The C boundary: the driver's entry points that tallow takes over.
//!
//! Neither candle nor Burn lets a program choose its allocator, so tallow stands at the driver's
//! door. There is one table of [`entries`] and three ways in: linked symbols ([`crate::link!`]), a
//! [shim](crate::shim) for a driver that is opened at run time, and the preload library.
//!
//! An entry point only [decodes](decode) its arguments, calls the [runtime](crate::runtime::calls),
//! and encodes the status. The words that the layers below use are explained in [`crate::card`].

mod cudart;
mod decode;
pub mod entries;
mod link;
mod lookup;
mod strided;
