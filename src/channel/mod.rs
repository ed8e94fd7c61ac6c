//! How `tallow` commands and other programs reach a running process.
//!
//! Each process listens on an abstract Unix socket. That is no file and no network port, and it ends
//! with its process however that ends. Anybody can connect to one or take a name, so both sides ask
//! the kernel who the other is, and hang up on any other user.
//!
//! A call is one line each way, and every wait has a deadline.

mod address;
mod call;
mod door;
mod request;
#[cfg_attr(not(target_os = "linux"), path = "unsupported.rs")]
mod socket;

pub use address::Address;
pub(crate) use address::{Machine, own_token};
pub use call::{Call, CallError};
pub(crate) use door::{Visit, keep_door};
pub use request::Request;

/// The first word of every line. It changes whenever an old line would mean something else.
const PROTOCOL: &str = "tallow/1";

/// A line of text, or why there is none.
pub(crate) type Answer = Result<String, String>;
