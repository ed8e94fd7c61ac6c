//! Streams, events, kernels and graphs.

use std::ffi::{CStr, c_void};
use std::ptr;

use super::{
    CaptureMode, Cuda, Event, Executable, Function, Graph, LaunchAttribute, LaunchConfig, Module,
    Stream, UserObject,
};
use crate::Code;

type Closure = Box<dyn FnOnce() + Send>;

wrappers! {
    /// The stream does not wait for the legacy one.
    fn create_stream() -> stream: Stream = cuStreamCreate(&mut stream, 1);
    fn create_blocking_stream() -> stream: Stream = cuStreamCreate(&mut stream, 0);
    fn destroy_stream(stream: Stream) = cuStreamDestroy_v2(stream);
    fn stream_id(stream: Stream) -> id: u64 = cuStreamGetId(stream, &mut id);
    fn query_stream(stream: Stream) = cuStreamQuery(stream);
    fn synchronize(stream: Stream) = cuStreamSynchronize(stream);

    /// The event does no timing.
    fn create_event() -> event: Event = cuEventCreate(&mut event, 2);
    fn destroy_event(event: Event) = cuEventDestroy_v2(event);
    fn record(event: Event, stream: Stream) = cuEventRecord(event, stream);
    fn wait_event(stream: Stream, event: Event) = cuStreamWaitEvent(stream, event, 0);
    /// Pending work gives `CUDA_ERROR_NOT_READY`.
    fn query_event(event: Event) = cuEventQuery(event);
    fn synchronize_event(event: Event) = cuEventSynchronize(event);

    fn load_module(ptx: &CStr) -> module: Module = cuModuleLoadData(&mut module, ptx.as_ptr());
    fn function(module: Module, name: &CStr) -> function: Function
        = cuModuleGetFunction(&mut function, module, name.as_ptr());

    fn begin_capture(stream: Stream, mode: CaptureMode) = cuStreamBeginCapture_v2(stream, mode);
    fn begin_capture_to(stream: Stream, graph: Graph, mode: CaptureMode)
        = cuStreamBeginCaptureToGraph(stream, graph, 0, 0, 0, mode);
    fn end_capture(stream: Stream) -> graph: Graph = cuStreamEndCapture(stream, &mut graph);
    /// Returns 0 for no capture, 1 for a valid one and 2 for an invalidated one.
    fn capture_status(stream: Stream) -> status: u32 = cuStreamIsCapturing(stream, &mut status);
    /// Returns the status, the capture's id and its graph.
    fn capture_info(stream: Stream) -> info: (u32, u64, Graph)
        = cuStreamGetCaptureInfo_v2(stream, &mut info.0, &mut info.1, &mut info.2, 0, 0);
    fn create_graph() -> graph: Graph = cuGraphCreate(&mut graph, 0);
    fn destroy_graph(graph: Graph) = cuGraphDestroy(graph);
    fn instantiate(graph: Graph) -> executable: Executable
        = cuGraphInstantiateWithFlags(&mut executable, graph, 0);
    /// Each launch frees what the last one left allocated.
    fn instantiate_auto_free(graph: Graph) -> executable: Executable
        = cuGraphInstantiateWithFlags(&mut executable, graph, 1);
    fn upload_graph(executable: Executable, stream: Stream) = cuGraphUpload(executable, stream);
    fn launch_graph(executable: Executable, stream: Stream) = cuGraphLaunch(executable, stream);
    fn destroy_executable(executable: Executable) = cuGraphExecDestroy(executable);
    fn trim_graph_memory(card: usize) = cuDeviceGraphMemTrim(card as i32);
}

impl Cuda {
    /// Calls `cuThreadExchangeStreamCaptureMode`, and returns the mode before.
    pub fn exchange_capture_mode(&self, mut mode: CaptureMode) -> Result<CaptureMode, Code> {
        // SAFETY: the driver writes one of the three modes.
        unsafe { (self.raw.cuThreadExchangeStreamCaptureMode)(&mut mode) }.result()?;
        Ok(mode)
    }

    /// Calls `cuLaunchKernel` for one thread.
    ///
    /// # Safety
    /// The kernel must take no more parameters than `arguments` has, of at most 8 bytes each.
    pub unsafe fn launch(
        &self,
        kernel: Function,
        arguments: &[u64],
        stream: Stream,
    ) -> Result<(), Code> {
        let pointers: Vec<_> = arguments.iter().map(ptr::from_ref).collect();
        // SAFETY: the caller vouches for the arguments.
        unsafe {
            (self.raw.cuLaunchKernel)(kernel, 1, 1, 1, 1, 1, 1, 0, stream, pointers.as_ptr(), 0)
        }
        .result()
    }

    /// Calls `cuLaunchKernelEx` for one thread, with an `attribute` that records `event`.
    ///
    /// # Safety
    /// The kernel must take no parameters.
    pub unsafe fn launch_and_record(
        &self,
        kernel: Function,
        attribute: u32,
        event: Event,
        stream: Stream,
    ) -> Result<(), Code> {
        let attribute = LaunchAttribute {
            id: attribute,
            value: [event.0 as u64, 0, 0, 0, 0, 0, 0, 0],
        };
        let config = LaunchConfig {
            sides: [1; 6],
            shared_bytes: 0,
            stream: stream.0 as u64,
            attributes: &raw const attribute,
            attribute_count: 1,
        };
        // SAFETY: the caller vouches for the kernel, and the attribute outlives the call.
        unsafe { (self.raw.cuLaunchKernelEx)(&config, kernel, ptr::null(), 0) }.result()
    }

    /// Calls `cuLaunchHostFunc`.
    ///
    /// # Panics
    /// If the stream is capturing, since a graph could call `function` more than once.
    pub fn launch_host(
        &self,
        stream: Stream,
        function: impl FnOnce() + Send + 'static,
    ) -> Result<(), Code> {
        assert_eq!(self.capture_status(stream)?, 0, "the stream is capturing");
        // SAFETY: the driver calls `call_once` at most once, with this closure.
        unsafe { (self.raw.cuLaunchHostFunc)(stream, call_once, boxed(function)) }.result()
    }

    /// Gives a graph a user object, whose `destructor` runs when the graph can run no more.
    pub fn on_graph_end(
        &self,
        graph: Graph,
        destructor: impl FnOnce() + Send + 'static,
    ) -> Result<(), Code> {
        let mut object = UserObject::default();
        // SAFETY: the driver calls `call_once` at most once, with this closure.
        unsafe {
            (self.raw.cuUserObjectCreate)(&mut object, boxed(destructor), call_once, 1, 1)
                .result()?;
            (self.raw.cuGraphRetainUserObject)(graph, object, 1, 1).result()
        }
    }
}

fn boxed(closure: impl FnOnce() + Send + 'static) -> *mut c_void {
    Box::into_raw(Box::<Closure>::new(Box::new(closure))).cast()
}

extern "C" fn call_once(closure: *mut c_void) {
    // SAFETY: it came from `boxed`, and this is its only use.
    let closure = unsafe { Box::from_raw(closure.cast::<Closure>()) };
    closure();
}
