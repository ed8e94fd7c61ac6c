//! Streams and events.

use std::ffi::c_void;

use super::driver_status;
use super::pointers::Out;
use crate::call::{Call, Needs};
use crate::model::stream::Kind;
use crate::model::work::HostCall;
use crate::protocol::Code;
use crate::support::table::Handle;
use crate::{Result, require};

pub type HostFunction = Option<extern "C" fn(*mut c_void)>;

export! { Needs::Init, driver_status;
    fn cuStreamCreate | cuStreamCreateWithPriority(call, stream: Out<Handle>, flags: u32) {
        stream.set_with(|| call.create_stream(flags))
    }
    fn cuStreamDestroy_v2(call, stream: Handle) { call.destroy_stream(stream) }
    fn cuStreamSynchronize | cuStreamSynchronize_ptsz(call, stream: Handle) {
        synchronize(call, stream)
    }
    fn cuStreamQuery | cuStreamQuery_ptsz(call, stream: Handle) {
        let work = call.stream_work(stream)?;
        require(call.poll(&work), Code::NOT_READY)
    }
    fn cuStreamWaitEvent | cuStreamWaitEvent_ptsz(call, stream: Handle, event: Handle, flags: u32) {
        call.wait_event(stream, event, flags)
    }
    fn cuStreamGetCtx | cuStreamGetCtx_ptsz(call, stream: Handle, context: Out<Handle>) {
        context.set(call.inspect(stream)?.context)
    }
    fn cuStreamGetFlags | cuStreamGetFlags_ptsz(call, stream: Handle, flags: Out<u32>) {
        flags.set((call.stream_kind(stream)? == Kind::NonBlocking).into())
    }
    fn cuLaunchHostFunc | cuLaunchHostFunc_ptsz(
        call, stream: Handle, function: HostFunction, data: usize,
    ) {
        call.submit_host_call(stream, host_call(function, data)?)
    }

    fn cuEventCreate(call, event: Out<Handle>, flags: u32) {
        event.set_with(|| call.create_event(flags))
    }
    fn cuEventDestroy_v2(call, event: Handle) { call.destroy_event(event) }
    fn cuEventRecord | cuEventRecord_ptsz | cuEventRecordWithFlags | cuEventRecordWithFlags_ptsz(
        call, event: Handle, stream: Handle,
    ) {
        call.record(event, stream)
    }
    fn cuEventQuery(call, event: Handle) { call.query_event(event) }
    fn cuEventSynchronize(call, event: Handle) {
        let work = call.event_work(event)?.clone();
        call.synchronize(&work)
    }
    fn cuEventElapsedTime | cuEventElapsedTime_v2(
        call, time: Out<f32>, start: Handle, end: Handle,
    ) {
        time.set(call.elapsed(start, end)?)
    }
}

export! { Needs::Version(12080), driver_status;
    fn cuStreamGetDevice | cuStreamGetDevice_ptsz(call, stream: Handle, device: Out<i32>) {
        let context = call.inspect(stream)?.context;
        device.set(call.contexts[context].card as i32)
    }
}

pub fn synchronize(call: &mut Call, stream: Handle) -> Result {
    let work = call.stream_work(stream)?;
    call.synchronize(&work)
}

pub fn host_call(function: HostFunction, data: usize) -> Result<HostCall> {
    let function = function.ok_or(Code::INVALID_VALUE)?;
    Ok(HostCall { function, data })
}
