//! Cards and contexts.

use std::ffi::CStr;
use std::ptr;

use super::{Context, Cuda, Event};
use crate::Code;

wrappers! {
    fn init() = cuInit(0);
    fn version() -> version: u32 = cuDriverGetVersion(&mut version);
    fn card_count() -> count: u32 = cuDeviceGetCount(&mut count);
    fn attribute(attribute: u32, card: usize) -> value: i32
        = cuDeviceGetAttribute(&mut value, attribute, card as i32);
    fn can_access_peer(card: usize, peer: usize) -> can: i32
        = cuDeviceCanAccessPeer(&mut can, card as i32, peer as i32);
    /// The address is zero if there is no such function.
    fn find_function(name: &CStr, version: u32, flags: u64) -> address: usize
        = cuGetProcAddress_v2(name.as_ptr(), &mut address, version, flags, ptr::null_mut());
    fn retain_primary(card: usize) -> context: Context
        = cuDevicePrimaryCtxRetain(&mut context, card as i32);
    fn release_primary(card: usize) = cuDevicePrimaryCtxRelease_v2(card as i32);
    fn reset_primary(card: usize) = cuDevicePrimaryCtxReset_v2(card as i32);
    fn create_context(card: usize) -> context: Context
        = cuCtxCreate_v2(&mut context, 0, card as i32);
    fn destroy_context(context: Context) = cuCtxDestroy_v2(context);
    fn current() -> context: Context = cuCtxGetCurrent(&mut context);
    fn set_current(context: Context) = cuCtxSetCurrent(context);
    fn push_current(context: Context) = cuCtxPushCurrent_v2(context);
    fn pop_current() -> context: Context = cuCtxPopCurrent_v2(&mut context);
    fn context_id(context: Context) -> id: u64 = cuCtxGetId(context, &mut id);
    fn synchronize_context() = cuCtxSynchronize();
    fn record_context(context: Context, event: Event) = cuCtxRecordEvent(context, event);
    fn enable_peer(peer: Context) = cuCtxEnablePeerAccess(peer, 0);
}

impl Cuda {
    /// Starts the driver, retains a card's primary context and makes it current on this thread.
    pub fn bind(&self, card: usize) -> Result<Context, Code> {
        self.init()?;
        let context = self.retain_primary(card)?;
        self.set_current(context)?;
        Ok(context)
    }

    /// Calls `cuDeviceGetName`.
    pub fn card_name(&self, card: usize) -> Result<String, Code> {
        let mut name = [0; 256];
        // SAFETY: the buffer is longer than the driver is told.
        unsafe { (self.raw.cuDeviceGetName)(name.as_mut_ptr(), 255, card as i32) }.result()?;
        let name = CStr::from_bytes_until_nul(&name).unwrap_or_default();
        Ok(name.to_string_lossy().into())
    }
}
