//! Allocation, pools, virtual memory and copies.

use super::{
    Access, Array, ArrayShape, Context, Cuda, FlatArrayShape, Location, Page, PageProperties, Pool,
    PoolProperties, Stream,
};
use crate::Code;

wrappers! {
    /// Returns the free and the total bytes.
    fn memory_info() -> bytes: (u64, u64) = cuMemGetInfo_v2(&mut bytes.0, &mut bytes.1);
    fn alloc(bytes: u64) -> address: u64 = cuMemAlloc_v2(&mut address, bytes);
    /// Returns the address and the pitch.
    fn alloc_pitched(width: u64, rows: u64) -> block: (u64, u64)
        = cuMemAllocPitch_v2(&mut block.0, &mut block.1, width, rows, 4);
    /// Each element is one byte.
    fn create_array(width: u64, height: u64) -> array: Array
        = cuArrayCreate_v2(&mut array, &FlatArrayShape { width, height, format: 1, channels: 1 });
    fn create_array_with(shape: ArrayShape) -> array: Array
        = cuArray3DCreate_v2(&mut array, &shape);
    fn destroy_array(array: Array) = cuArrayDestroy(array);
    fn alloc_managed(bytes: u64) -> address: u64 = cuMemAllocManaged(&mut address, bytes, 1);
    fn free(address: u64) = cuMemFree_v2(address);
    fn alloc_pinned(bytes: u64) -> address: u64 = cuMemHostAlloc(&mut address, bytes, 0);
    fn free_pinned(address: u64) = cuMemFreeHost(address);
    fn alloc_async(bytes: u64, stream: Stream) -> address: u64
        = cuMemAllocAsync(&mut address, bytes, stream);
    fn alloc_async_ptsz(bytes: u64, stream: Stream) -> address: u64
        = cuMemAllocAsync_ptsz(&mut address, bytes, stream);
    fn alloc_from_pool(bytes: u64, pool: Pool, stream: Stream) -> address: u64
        = cuMemAllocFromPoolAsync(&mut address, bytes, pool, stream);
    fn free_async(address: u64, stream: Stream) = cuMemFreeAsync(address, stream);
    fn free_async_ptsz(address: u64, stream: Stream) = cuMemFreeAsync_ptsz(address, stream);
    fn set_pointer_attribute(attribute: u32, value: u32, address: u64)
        = cuPointerSetAttribute(&value, attribute, address);
    fn ipc_handle(address: u64) -> handle: [u64; 8] = cuIpcGetMemHandle(&mut handle, address);
    /// Returns the start and the size.
    fn address_range(address: u64) -> range: (u64, u64)
        = cuMemGetAddressRange_v2(&mut range.0, &mut range.1, address);
    fn pointer_attribute(attribute: u32, address: u64) -> value: u64
        = cuPointerGetAttribute(&mut value, attribute, address);

    fn default_pool(card: usize) -> pool: Pool = cuDeviceGetDefaultMemPool(&mut pool, card as i32);
    fn current_pool(card: usize) -> pool: Pool = cuDeviceGetMemPool(&mut pool, card as i32);
    fn set_current_pool(card: usize, pool: Pool) = cuDeviceSetMemPool(card as i32, pool);
    fn pool_at(location: Location) -> pool: Pool = cuMemGetMemPool(&mut pool, &location, 1);
    fn set_pool_at(location: Location, pool: Pool) = cuMemSetMemPool(&location, 1, pool);
    fn create_pool(card: usize) -> pool: Pool = cuMemPoolCreate(
        &mut pool,
        &PoolProperties { kind: 1, handle_types: 0, location: Location::card(card), rest: [0; 9] }
    );
    fn destroy_pool(pool: Pool) = cuMemPoolDestroy(pool);
    fn trim_pool(pool: Pool, keep: u64) = cuMemPoolTrimTo(pool, keep);
    fn pool_attribute(pool: Pool, attribute: u32) -> value: u64
        = cuMemPoolGetAttribute(pool, attribute, &mut value);
    fn set_pool_attribute(pool: Pool, attribute: u32, value: u64)
        = cuMemPoolSetAttribute(pool, attribute, &value);
    /// Lets `card` read and write.
    fn set_pool_access(pool: Pool, card: usize)
        = cuMemPoolSetAccess(pool, &Access::read_write(card), 1);

    fn granularity(card: usize) -> bytes: u64
        = cuMemGetAllocationGranularity(&mut bytes, &PageProperties::at(Location::card(card)), 0);
    fn reserve(bytes: u64) -> address: u64 = cuMemAddressReserve(&mut address, bytes, 0, 0, 0);
    fn reserve_with(bytes: u64, alignment: u64, hint: u64, flags: u64) -> address: u64
        = cuMemAddressReserve(&mut address, bytes, alignment, hint, flags);
    fn unreserve(address: u64, bytes: u64) = cuMemAddressFree(address, bytes);
    fn create(bytes: u64, card: usize) -> page: Page
        = cuMemCreate(&mut page, bytes, &PageProperties::at(Location::card(card)), 0);
    fn create_with(bytes: u64, properties: PageProperties, flags: u64) -> page: Page
        = cuMemCreate(&mut page, bytes, &properties, flags);
    fn release(page: Page) = cuMemRelease(page);
    fn retain_page_at(address: u64) -> page: Page = cuMemRetainAllocationHandle(&mut page, address);
    fn page_properties(page: Page) -> properties: PageProperties
        = cuMemGetAllocationPropertiesFromHandle(&mut properties, page);
    fn map(address: u64, bytes: u64, page: Page) = cuMemMap(address, bytes, 0, page, 0);
    fn map_from(address: u64, bytes: u64, offset: u64, page: Page)
        = cuMemMap(address, bytes, offset, page, 0);
    /// Lets `card` read and write.
    fn set_access(address: u64, bytes: u64, card: usize)
        = cuMemSetAccess(address, bytes, &Access::read_write(card), 1);
    /// Lets `card` only read.
    fn set_read_access(address: u64, bytes: u64, card: usize)
        = cuMemSetAccess(address, bytes, &Access { flags: 1, ..Access::read_write(card) }, 1);
    fn access(address: u64, card: usize) -> flags: u64
        = cuMemGetAccess(&mut flags, &Location::card(card), address);
    fn unmap(address: u64, bytes: u64) = cuMemUnmap(address, bytes);

    fn write(address: u64, data: &[u8], stream: Stream)
        = cuMemcpyHtoDAsync_v2(address, data.as_ptr(), data.len(), stream);
    fn fill(address: u64, value: u8, bytes: u64, stream: Stream)
        = cuMemsetD8Async(address, value, bytes, stream);
    fn copy(to: u64, from: u64, bytes: u64, stream: Stream)
        = cuMemcpyDtoDAsync_v2(to, from, bytes, stream);
    fn copy_peer(to: (u64, Context), from: (u64, Context), bytes: u64, stream: Stream)
        = cuMemcpyPeerAsync(to.0, to.1, from.0, from.1, bytes, stream);
}

impl Cuda {
    /// Calls `cuPointerGetAttributes`.
    pub fn pointer_attributes<const N: usize>(
        &self,
        attributes: [u32; N],
        address: u64,
    ) -> Result<[u64; N], Code> {
        let mut values = [0; N];
        let places = values.each_mut().map(std::ptr::from_mut);
        // SAFETY: both arrays have that length, and each place has room for a number or a handle.
        unsafe {
            (self.raw.cuPointerGetAttributes)(
                N as u32,
                attributes.as_ptr(),
                places.as_ptr(),
                address,
            )
        }
        .result()?;
        Ok(values)
    }

    /// Calls `cuMemcpyDtoHAsync_v2` into pageable memory, which waits for the stream.
    pub fn read(&self, address: u64, len: usize, stream: Stream) -> Result<Vec<u8>, Code> {
        let mut data = vec![0; len];
        // SAFETY: the buffer has that length, and a copy into pageable memory is over on return.
        unsafe { (self.raw.cuMemcpyDtoHAsync_v2)(data.as_mut_ptr(), address, len, stream) }
            .result()?;
        Ok(data)
    }
}
