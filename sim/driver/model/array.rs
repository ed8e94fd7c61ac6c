//! Arrays, which take a card's memory but have no address that a program could use.

use super::Driver;
use crate::protocol::Code;
use crate::protocol::layout::ArrayShape;
use crate::support::table::Handle;
use crate::{Result, valid};

pub struct Array {
    pub context: Handle,
    /// The plain allocation behind it.
    pub address: u64,
}

impl Driver {
    pub fn create_array(&mut self, shape: ArrayShape) -> Result<Handle> {
        let channel_bytes = match shape.format {
            0x01 | 0x08 => 1,
            0x02 | 0x09 | 0x10 => 2,
            0x03 | 0x0a | 0x20 => 4,
            _ => return Err(Code::INVALID_VALUE),
        };
        valid(matches!(shape.channels, 1 | 2 | 4))?;
        let sides = [shape.width, shape.height.max(1), shape.depth.max(1)];
        let element = channel_bytes * u64::from(shape.channels);
        let address = self.allocate_plain(sides.into_iter().fold(element, u64::saturating_mul))?;
        let context = self.current_context()?;
        Ok(self.arrays.insert(Array { context, address }))
    }

    /// Ends an array, and returns its allocation for the caller to free.
    pub fn destroy_array(&mut self, array: Handle) -> Result<u64> {
        self.current_context()?;
        self.refuse_unsafe_call()?;
        let found = self.arrays.remove(array).map(|array| array.address);
        found.ok_or_else(|| self.stale("array", array))
    }
}
