//! Allocation, pools and virtual memory.

use super::driver_status;
use super::pointers::{In, Out};
use crate::call::{Call, Needs};
use crate::model::card::{GRANULARITY, round_up};
use crate::model::memory::{ALIGNMENT, Origin};
use crate::model::pool::LAST_SWITCH;
use crate::protocol::layout::{
    Access, ArrayShape, FlatArrayShape, Location, PageProperties, PoolProperties,
};
use crate::protocol::{Code, Quirk};
use crate::support::host::HostMemory;
use crate::support::table::Handle;
use crate::{Result, valid};

export! { Needs::Init, driver_status;
    fn cuMemGetInfo_v2(call, free: Out<u64>, total: Out<u64>) { memory_info(call, free, total) }
    fn cuMemAlloc_v2(call, address: Out<u64>, bytes: u64) {
        address.set_with(|| call.allocate_plain(bytes))
    }
    fn cuMemFree_v2(call, address: u64) { free(call, address, false) }
    fn cuMemAllocPitch_v2(
        call, address: Out<u64>, pitch: Out<u64>, width: u64, rows: u64, element_bytes: u32,
    ) {
        valid(matches!(element_bytes, 4 | 8 | 16))?;
        let row = round_up(width, ALIGNMENT);
        pitch.set(row)?;
        address.set_with(|| call.allocate_plain(row.saturating_mul(rows)))
    }
    fn cuArrayCreate_v2(call, array: Out<Handle>, shape: In<FlatArrayShape>) {
        let FlatArrayShape { width, height, format, channels } = shape.get()?;
        let shape = ArrayShape { width, height, format, channels, ..ArrayShape::default() };
        array.set_with(|| call.create_array(shape))
    }
    fn cuArray3DCreate_v2(call, array: Out<Handle>, shape: In<ArrayShape>) {
        array.set_with(|| call.create_array(shape.get()?))
    }
    fn cuArrayDestroy(call, array: Handle) {
        call.destroy_array(array).and_then(|address| free(call, address, false))
    }
    fn cuMemAllocManaged(call, address: Out<u64>, bytes: u64) {
        valid(bytes > 0)?;
        address.set_with(|| call.allocate_on_host(bytes, |context| Origin::Managed { context }))
    }
    // Managed memory stays on the host, so hints about where it should be change nothing.
    fn cuMemAdvise | cuMemAdvise_v2 | cuMemPrefetchAsync | cuMemPrefetchAsync_v2(
        call, address: u64,
    ) {
        check_managed(call, address)
    }
    fn cuStreamAttachMemAsync(call, _stream: Handle, address: u64) { check_managed(call, address) }
    fn cuMemHostAlloc | cuMemAllocHost_v2(call, address: Out<u64>, bytes: u64) {
        address.set_with(|| call.allocate_on_host(bytes, |context| Origin::Pinned { context }))
    }
    fn cuMemHostRegister_v2(call, address: u64, bytes: u64) {
        valid(address != 0 && bytes > 0)?;
        // SAFETY: the caller vouches for the memory until it unregisters it, which waits for work.
        call.adopt_host_memory(unsafe { HostMemory::borrowed(address, bytes) }, bytes)
    }
    fn cuMemHostUnregister(call, address: u64) { free(call, address, true) }
    fn cuMemFreeHost(call, address: u64) { free(call, address, true) }
    fn cuMemHostGetDevicePointer_v2(call, device: Out<u64>, host: u64) {
        let origin = call.region_at(host).map(|(_, region)| region.origin);
        valid(matches!(origin, Some(Origin::Pinned { .. })))?;
        device.set(host)
    }
    fn cuMemGetAddressRange_v2(call, base: Out<u64>, bytes: Out<u64>, address: u64) {
        let (start, region) = call.region_at(address).ok_or(Code::NOT_FOUND)?;
        base.offer(start);
        bytes.offer(region.end - start);
        Ok(())
    }
    fn cuPointerGetAttribute(call, value: Out<u64>, attribute: u32, address: u64) {
        valid(call.region_at(address).is_some())?;
        pointer_attribute(call, value, attribute, address)
    }
    fn cuPointerGetAttributes(
        call, count: u32, attributes: In<u32>, values: In<Out<u64>>, address: u64,
    ) {
        (0..count as usize).try_for_each(|index| {
            pointer_attribute(call, values.at(index)?, attributes.at(index)?, address)
        })
    }
    fn cuPointerSetAttribute(call, _value: usize, _attribute: u32, address: u64) {
        match call.region_at(address).ok_or(Code::INVALID_VALUE)?.1.origin {
            Origin::Mapped { .. } => Err(Code::NOT_SUPPORTED),
            _ => Ok(()),
        }
    }
    fn cuIpcGetMemHandle(call, handle: Out<[u64; 8]>, address: u64) {
        call.current_context()?;
        valid(matches!(call.origin(address)?, Origin::Plain { .. }))?;
        handle.set([std::process::id().into(), address, 0, 0, 0, 0, 0, 0])
    }
    // No process may open its own handles, and each process has simulated cards of its own.
    fn cuIpcOpenMemHandle_v2(_) { Err(Code::INVALID_CONTEXT) }

    fn cuMemAllocAsync | cuMemAllocAsync_ptsz(call, address: Out<u64>, bytes: u64, stream: Handle) {
        address.set_with(|| call.allocate_async(bytes, None, stream))
    }
    fn cuMemAllocFromPoolAsync | cuMemAllocFromPoolAsync_ptsz(
        call, address: Out<u64>, bytes: u64, pool: Handle, stream: Handle,
    ) {
        address.set_with(|| call.allocate_async(bytes, Some(pool), stream))
    }
    fn cuMemFreeAsync | cuMemFreeAsync_ptsz(call, address: u64, stream: Handle) {
        call.free_async(address, stream)
    }
    fn cuDeviceGetDefaultMemPool(call, pool: Out<Handle>, device: i32) {
        call.require_pools()?;
        pool.set(call.cards[call.card(device)?].default_pool)
    }
    fn cuDeviceGetMemPool(call, pool: Out<Handle>, device: i32) {
        call.require_pools()?;
        pool.set(call.cards[call.card(device)?].current_pool)
    }
    fn cuDeviceSetMemPool(call, device: i32, pool: Handle) { call.set_current_pool(device, pool) }
    fn cuMemPoolCreate(call, pool: Out<Handle>, properties: In<PoolProperties>) {
        pool.set_with(|| call.create_pool(properties.get()?))
    }
    fn cuMemPoolDestroy(call, pool: Handle) { call.destroy_pool(pool) }
    fn cuMemPoolTrimTo(call, pool: Handle, keep: u64) { call.trim_pool(pool, keep) }
    fn cuMemPoolGetAttribute(call, pool: Handle, attribute: u32, value: Out<u64>) {
        match call.pool_attribute(pool, attribute)? {
            switch if attribute <= LAST_SWITCH => value.cast().set(switch as u32),
            bytes => value.set(bytes),
        }
    }
    fn cuMemPoolSetAttribute(call, pool: Handle, attribute: u32, value: In<u64>) {
        let value = match attribute {
            ..=LAST_SWITCH => value.cast::<u32>().get()?.into(),
            _ => value.get()?,
        };
        call.set_pool_attribute(pool, attribute, value)
    }
    fn cuMemPoolSetAccess(call, pool: Handle, changes: In<Access>, count: usize) {
        call.set_pool_access(pool, changes.slice(count)?)
    }
    fn cuMemPoolGetAccess(call, flags: Out<u32>, pool: Handle, location: In<Location>) {
        flags.set(call.pool_access(pool, location.get()?)?)
    }

    fn cuMemGetAllocationGranularity(call, bytes: Out<u64>, properties: In<PageProperties>) {
        call.page_home(&properties.get()?)?;
        bytes.set(GRANULARITY)
    }
    fn cuMemAddressReserve(
        call, address: Out<u64>, bytes: u64, alignment: u64, hint: u64, flags: u64,
    ) {
        address.set_with(|| call.reserve(bytes, alignment, hint, flags))
    }
    fn cuMemAddressFree(call, address: u64, bytes: u64) { call.unreserve(address, bytes) }
    fn cuMemCreate(
        call, page: Out<Handle>, bytes: u64, properties: In<PageProperties>, flags: u64,
    ) {
        page.set_with(|| call.create_page(bytes, properties.get()?, flags))
    }
    fn cuMemRelease(call, page: Handle) { call.release_page(page) }
    fn cuMemRetainAllocationHandle(call, page: Out<Handle>, address: u64) {
        page.set_with(|| call.retain_page_at(address))
    }
    fn cuMemGetAllocationPropertiesFromHandle(call, properties: Out<PageProperties>, page: Handle) {
        properties.set(call.page(page)?.properties.ok_or(Code::INVALID_VALUE)?)
    }
    fn cuMemMap(call, address: u64, bytes: u64, offset: u64, page: Handle, flags: u64) {
        call.map(address, bytes, offset, page, flags)
    }
    fn cuMemSetAccess(call, address: u64, bytes: u64, changes: In<Access>, count: usize) {
        call.set_access(address, bytes, changes.slice(count)?)?;
        stall_if_blocking(call);
        Ok(())
    }
    fn cuMemGetAccess(call, flags: Out<u64>, location: In<Location>, address: u64) {
        flags.set(call.access(address, location.get()?)?)
    }
    fn cuMemUnmap(call, address: u64, bytes: u64) {
        call.unmap(address, bytes)?;
        stall_if_blocking(call);
        Ok(())
    }
}

export! { Needs::Version(13000), driver_status;
    fn cuMemGetMemPool(call, pool: Out<Handle>, location: In<Location>, kind: u32) {
        call.require_pools()?;
        pool.set(call.cards[call.card(pool_device(location, kind)?)?].current_pool)
    }
    fn cuMemSetMemPool(call, location: In<Location>, kind: u32, pool: Handle) {
        call.set_current_pool(pool_device(location, kind)?, pool)
    }
}

/// Only pools of a card's own memory are offered.
fn pool_device(location: In<Location>, kind: u32) -> Result<i32> {
    let location = location.get()?;
    valid(location.kind == Location::DEVICE && kind == 1).map(|()| location.id)
}

pub fn memory_info(call: &mut Call, free: Out<u64>, total: Out<u64>) -> Result {
    let card = call.current_card()?;
    free.offer(call.free_bytes(card));
    total.offer(call.cards[card].total);
    Ok(())
}

/// A synchronous free, by the function for pinned memory or by the one for all the rest.
pub fn free(call: &mut Call, address: u64, pinned: bool) -> Result {
    if address == 0 {
        return call.current_context().map(drop);
    }
    let work = call.work_before_free(address)?;
    valid(pinned == matches!(call.origin(address)?, Origin::Pinned { .. }))?;
    call.wait(&work)?;
    call.free(address, |driver, stamp| driver.timelines.is_known(stamp))
}

fn check_managed(call: &Call, address: u64) -> Result {
    let origin = call.region_at(address).map(|(_, region)| region.origin);
    valid(matches!(origin, Some(Origin::Managed { .. })))
}

fn stall_if_blocking(call: &mut Call) {
    if call.has(Quirk::BlockingUnmap) {
        let work = call.timelines.everything();
        // The call has had its effect, so a fault is left for the next one to report.
        call.stall(&work).ok();
    }
}

/// Every attribute of an address with nothing behind it is zero.
fn pointer_attribute(call: &Call, value: Out<u64>, attribute: u32, address: u64) -> Result {
    let answer = call.region_at(address).map_or(0, |(start, region)| {
        match (attribute, region.origin) {
            (2, Origin::Pinned { .. }) | (8, Origin::Managed { .. }) => 1,
            (2, _) => 2,       // memory type
            (3, _) => address, // device pointer
            (7, _) => start,   // buffer id; a real driver never gives one twice
            (9, _) => call.home(region).unwrap_or(0) as u64,
            (11, _) => start,
            (12, _) => region.end - start,
            (17, Origin::Pooled { pool, .. }) => pool,
            _ => 0,
        }
    });
    match attribute {
        2 | 8 | 9 => value.cast().set(answer as u32),
        3 | 7 | 11 | 12 | 17 => value.set(answer),
        _ => Err(Code::NOT_SUPPORTED),
    }
}
