//! Programs that are right on the driver alone, and so must be right with tallow's defaults.

mod blind_spots;
mod deadlocks;
mod peers;
mod pointers;
mod starving;
mod unified;

use tallow_sim::cuda::Stream;

use crate::support::*;

impl Rig {
    fn stream(&self) -> Stream {
        self.cuda.create_stream().unwrap()
    }

    /// Uses `bytes` on `stream`, frees them, and waits.
    fn step(&self, stream: Stream, bytes: u64) {
        self.use_and_free(stream, bytes);
        self.cuda.synchronize(stream).unwrap();
    }

    fn use_and_free(&self, stream: Stream, bytes: u64) {
        let block = self.allocate_on(stream, bytes);
        self.cuda.free_async(block, stream).unwrap();
    }

    fn reported_free(&self) -> u64 {
        self.cuda.memory_info().unwrap().0
    }
}
