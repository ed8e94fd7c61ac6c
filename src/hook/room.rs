//! Has the cache give way to any call of the driver that runs out of memory.

use super::runtime;
use crate::backend::{Outcome, Status};
use crate::pool::Patience;

/// Makes `call`, and again after releasing idle pages if it fails for lack of memory.
#[inline]
pub(super) fn with_room(call: impl Fn() -> Outcome) -> Outcome {
    match call() {
        Err(Status::OUT_OF_MEMORY) => give_way(&call),
        outcome => outcome,
    }
}

/// Most calls do not say how much they need, or on which card, so all cards give all they can.
#[cold]
fn give_way(call: &dyn Fn() -> Outcome) -> Outcome {
    let Some(runtime) = runtime::active() else {
        return Err(Status::OUT_OF_MEMORY);
    };
    for patience in Patience::BEFORE_FAILING {
        for gpu in runtime.opened_gpus() {
            gpu.card.give_way(0, patience);
        }
        // Even if nothing has gone: another thread may just have released it.
        match call() {
            Err(Status::OUT_OF_MEMORY) => {}
            outcome => return outcome,
        }
    }
    Err(Status::OUT_OF_MEMORY)
}
