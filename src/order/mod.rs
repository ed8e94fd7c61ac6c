//! Stream order: whether queued work may still use some memory, and how to wait until it cannot.
//!
//! Most frees record no event. They only note their stream's current *epoch*. An epoch ends with a
//! *fence*, which is a CUDA event, or with a wait of the host.
//!
//! A *prompt* fence is made right after a free, so it covers only work that the driver's own pool
//! would wait for too. Any other is *late*: it also covers work that was queued after the free,
//! which may itself wait for the one who asks. So a stream is made to wait for memory only behind
//! a prompt fence, and the host waits for a late one only as long as the work makes progress.

mod timeline;
mod wait;
mod work;

pub(crate) use timeline::{BlockingStreams, FenceTimes, Timeline};
pub(crate) use wait::{Wait, Waiter};
pub(crate) use work::Work;
