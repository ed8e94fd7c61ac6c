//! The handles of cuBLAS, cuBLASLt, cuDNN and cuRAND, and the runtime's implicit context.

use super::work::{Job, Touch};
use super::{Driver, thread};
use crate::Result;
use crate::protocol::{Code, MIB};
use crate::support::table::Handle;

/// What a first cuBLAS handle takes on an H100 when it is made, and then at its first product.
pub const BLAS_BYTES: [u64; 2] = [68 * MIB, 2 * MIB];

/// A library's handle.
pub struct Object {
    context: Handle,
    /// The context's id, which tells whether it has been reset since.
    context_id: u64,
    pub stream: Handle,
    charged: u64,
    /// What the first work will take.
    first_use: u64,
}

impl Driver {
    /// The context that a runtime call uses. If none is current, it binds the first card's. A
    /// primary context that has been reset starts again.
    pub fn runtime_context(&mut self) -> Result<Handle> {
        let current = thread::context();
        let card = self.contexts.get(current).map_or(0, |context| context.card);
        if current == 0 || current == self.cards[card].primary {
            self.bind_runtime(card as i32)?;
        }
        self.current_context()
    }

    pub fn bind_runtime(&mut self, device: i32) -> Result {
        let context = self.runtime_primary(device)?;
        self.set_context(context)
    }

    /// A card's primary context. If the runtime starts it, it keeps one reference for good.
    pub fn runtime_primary(&mut self, device: i32) -> Result<Handle> {
        self.active_primary(device)?
            .map_or_else(|| self.retain_primary(device), Ok)
    }

    pub fn create_library(&mut self, [at_once, first_use]: [u64; 2]) -> Result<Handle> {
        let context = self.runtime_context()?;
        let charged = self.charge_context(context, at_once)?;
        Ok(self.libraries.insert(Object {
            context,
            context_id: self.contexts[context].id,
            stream: 0,
            charged,
            first_use,
        }))
    }

    pub fn library(&mut self, handle: Handle) -> Result<&mut Object> {
        self.libraries.get_mut(handle).ok_or(Code::NOT_INITIALIZED)
    }

    pub fn destroy_library(&mut self, handle: Handle) -> Result {
        let object = self.libraries.remove(handle).ok_or(Code::NOT_INITIALIZED)?;
        if self.contexts[object.context].id == object.context_id {
            self.refund_context(object.context, object.charged);
        }
        Ok(())
    }

    /// Queues a library's kernel on `stream`, or on the handle's own.
    pub fn library_work(
        &mut self,
        handle: Handle,
        stream: Option<Handle>,
        touches: Vec<Touch>,
    ) -> Result {
        let &mut Object {
            context,
            context_id,
            first_use,
            stream: own,
            ..
        } = self.library(handle)?;
        if self.contexts[context].id != context_id {
            return Err(self.stale("library handle: its context has ended", handle));
        }
        self.libraries[handle].charged += self.charge_context(context, first_use)?;
        self.libraries[handle].first_use = 0;
        self.runtime_context()?;
        self.submit(stream.unwrap_or(own), Job::kernel(touches))
    }
}
