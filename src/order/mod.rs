//! Stream order: whether queued work may still use some memory, and how to wait until it cannot.
//!
//! A free makes no driver call. It only notes its stream's current *epoch*. An epoch ends with a
//! fence, which is a CUDA event, or with a wait of the host.
//!
//! A *prompt* fence is made right after a free, so it covers only work that the driver's own pool
//! would wait for too. Any other is *late*: it also covers work that was queued after the free,
//! which may itself wait for the one who asks. So no stream is ever made to wait for a late fence,
//! and the host does so only for as long as the work makes progress.

mod timeline;
mod wait;
mod work;

pub(crate) use timeline::Timeline;
pub(crate) use wait::{Wait, Waiter};
pub(crate) use work::Work;
