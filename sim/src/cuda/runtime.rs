//! The CUDA runtime's functions. Only the simulated driver has them in the same library.

use super::{CaptureMode, Graph, Stream};

wrappers! {
    fn runtime_set_card(card: usize) = cudaSetDevice(card as i32);
    fn runtime_reset() = cudaDeviceReset();
    fn runtime_enable_peer(card: usize) = cudaDeviceEnablePeerAccess(card as i32, 0);
    /// The stream does not wait for the legacy one.
    fn runtime_create_stream() -> stream: Stream = cudaStreamCreateWithFlags(&mut stream, 1);
    fn runtime_destroy_stream(stream: Stream) = cudaStreamDestroy(stream);
    fn runtime_begin_capture(stream: Stream, mode: CaptureMode)
        = cudaStreamBeginCapture(stream, mode);
    fn runtime_end_capture(stream: Stream) -> graph: Graph
        = cudaStreamEndCapture(stream, &mut graph);
    fn runtime_alloc(bytes: u64) -> address: u64 = cudaMalloc(&mut address, bytes);
    fn runtime_alloc_async(bytes: u64, stream: Stream) -> address: u64
        = cudaMallocAsync(&mut address, bytes, stream);
    fn runtime_free(address: u64) = cudaFree(address);
    fn runtime_free_async(address: u64, stream: Stream) = cudaFreeAsync(address, stream);
}
