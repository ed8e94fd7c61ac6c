//! Start-up, cards and contexts.

use std::ffi::c_char;

use super::driver_status;
use super::pointers::Out;
use crate::call::{Call, Needs};
use crate::model::thread;
use crate::protocol::{Code, Settings};
use crate::support::table::Handle;
use crate::{Result, require, valid};

export! { Needs::Nothing, driver_status;
    fn cuInit(call, flags: u32) {
        valid(flags == 0)?;
        call.initialise()
    }
    fn cuDriverGetVersion(call, version: Out<u32>) { version.set(call.version()) }
    // The real NVRTC asks for private tables, and works if it gets none.
    fn cuGetExportTable(_) { Err(Code::NOT_SUPPORTED) }
}

/// Works in any state, because callers use it to explain why the driver does not.
#[unsafe(no_mangle)]
unsafe extern "C" fn cuGetErrorName(code: Code, name: Out<*const c_char>) -> u32 {
    let found = code.name().map(|name| name.as_ptr());
    name.offer(found.unwrap_or_default());
    u32::from(found.is_none())
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuGetErrorString(code: Code, text: Out<*const c_char>) -> u32 {
    // SAFETY: both functions have the same contract.
    unsafe { cuGetErrorName(code, text) }
}

export! { Needs::Init, driver_status;
    fn cuDeviceGetCount(call, count: Out<i32>) { count.set(call.cards.len() as i32) }
    fn cuDeviceGet(call, device: Out<i32>, ordinal: i32) { device.set(call.card(ordinal)? as i32) }
    fn cuDeviceGetName(call, name: Out<u8>, capacity: i32, device: i32) {
        name.set_text(&call.settings.name_of(call.cards[call.card(device)?].number), capacity)
    }
    fn cuDeviceGetPCIBusId(call, id: Out<u8>, capacity: i32, device: i32) {
        id.set_text(&format!("0000:{:02X}:00.0", call.card(device)? + 1), capacity)
    }
    fn cuDeviceGetUuid | cuDeviceGetUuid_v2(call, uuid: Out<[u8; 16]>, device: i32) {
        uuid.set(Settings::uuid(call.cards[call.card(device)?].number))
    }
    fn cuDeviceGetLuid(_) { Err(Code::NOT_SUPPORTED) }
    fn cuDeviceTotalMem_v2(call, bytes: Out<u64>, device: i32) {
        bytes.set(call.cards[call.card(device)?].total)
    }
    fn cuDeviceGetAttribute(call, value: Out<i32>, attribute: u32, device: i32) {
        value.set(call.attribute(attribute, device)?)
    }
    fn cuDeviceCanAccessPeer(call, can: Out<i32>, device: i32, peer: i32) {
        let (card, peer) = (call.card(device)?, call.card(peer)?);
        can.set((card != peer && call.can_reach(card, peer)).into())
    }

    fn cuDevicePrimaryCtxRetain(call, context: Out<Handle>, device: i32) {
        context.set_with(|| call.retain_primary(device))
    }
    fn cuDevicePrimaryCtxRelease | cuDevicePrimaryCtxRelease_v2(call, device: i32) {
        call.release_primary(device)?.map_or(Ok(()), |context| destroy(call, context))
    }
    fn cuDevicePrimaryCtxReset | cuDevicePrimaryCtxReset_v2(call, device: i32) {
        reset(call, device)
    }
    fn cuDevicePrimaryCtxGetState(call, device: i32, flags: Out<u32>, active: Out<i32>) {
        active.set(call.active_primary(device)?.is_some().into())?;
        flags.set(0)
    }
    fn cuDevicePrimaryCtxSetFlags_v2(call, device: i32) { call.card(device).map(drop) }

    fn cuCtxCreate_v2(call, context: Out<Handle>, _flags: u32, device: i32) {
        context.set_with(|| call.create_context(device))
    }
    fn cuCtxCreate_v3(
        call, context: Out<Handle>, _affinity: usize, _count: i32, _flags: u32, device: i32,
    ) {
        context.set_with(|| call.create_context(device))
    }
    fn cuCtxDestroy_v2(call, context: Handle) {
        let card = call.contexts[call.live_context(context)?].card;
        require(call.cards[card].primary != context, Code::INVALID_CONTEXT)?;
        if thread::context() == context {
            call.pop_context()?;
        }
        destroy(call, context)
    }
    fn cuCtxSetCurrent(call, context: Handle) { call.set_context(context) }
    fn cuCtxPushCurrent_v2(call, context: Handle) { call.push_context(context) }
    fn cuCtxPopCurrent_v2(call, context: Out<Handle>) {
        call.pop_context().map(|old| context.offer(old))
    }
    fn cuCtxGetDevice(call, device: Out<i32>) { device.set(call.current_card()? as i32) }
    fn cuCtxSynchronize(call) { synchronize(call, 0) }
    fn cuCtxEnablePeerAccess(call, peer: Handle, flags: u32) {
        valid(flags == 0)?;
        call.set_peer_access(peer, true)
    }
    fn cuCtxDisablePeerAccess(call, peer: Handle) { call.set_peer_access(peer, false) }
    fn cuCtxGetStreamPriorityRange(call, least: Out<i32>, greatest: Out<i32>) {
        call.current_context()?;
        least.offer(0);
        greatest.offer(-5);
        Ok(())
    }
    fn cuCtxGetLimit(call, value: Out<u64>) { call.current_context().and_then(|_| value.set(0)) }
    fn cuCtxGetFlags | cuCtxGetCacheConfig(call, value: Out<u32>) {
        call.current_context().and_then(|_| value.set(0))
    }
    // These tune or profile kernels, and none runs.
    fn cuCtxSetLimit | cuCtxSetCacheConfig | cuCtxSetFlags | cuProfilerStart | cuProfilerStop(
        call,
    ) {
        call.current_context().map(drop)
    }
}

export! { Needs::Version(12050), driver_status;
    fn cuCtxCreate_v4(call, context: Out<Handle>, _parameters: usize, _flags: u32, device: i32) {
        context.set_with(|| call.create_context(device))
    }
    fn cuCtxRecordEvent(call, context: Handle, event: Handle) {
        call.record_context(context, event)
    }
}

export! { Needs::Version(13000), driver_status;
    fn cuCtxSynchronize_v2(call, context: Handle) { synchronize(call, context) }
    fn cuCtxGetDevice_v2(call, device: Out<i32>, context: Handle) {
        device.set(call.contexts[call.context_or_current(context)?].card as i32)
    }
}

pub fn synchronize(call: &mut Call, context: Handle) -> Result {
    let context = call.context_or_current(context)?;
    let work = call.context_work(context)?;
    call.synchronize(&work)
}

pub fn reset(call: &mut Call, device: i32) -> Result {
    call.active_primary(device)?
        .map_or(Ok(()), |context| destroy(call, context))
}

fn destroy(call: &mut Call, context: Handle) -> Result {
    let work = call.contexts[context].work.clone();
    // After a fault there is nothing left to wait for.
    call.wait(&work).ok();
    call.destroy_context(context);
    Ok(())
}
