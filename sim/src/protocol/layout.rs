//! Structures of `cuda.h` that cross the driver's boundary.

/// `CUmemLocation`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct Location {
    /// One of the constants below.
    pub kind: u32,
    /// The card's ordinal, or the NUMA node.
    pub id: i32,
}

impl Location {
    /// `CU_MEM_LOCATION_TYPE_DEVICE`.
    pub const DEVICE: u32 = 1;
    /// `CU_MEM_LOCATION_TYPE_HOST`.
    pub const HOST: u32 = 2;
    /// `CU_MEM_LOCATION_TYPE_HOST_NUMA`.
    pub const HOST_NUMA: u32 = 3;

    /// The memory of one card.
    pub fn card(ordinal: usize) -> Self {
        Self {
            kind: Self::DEVICE,
            id: ordinal as i32,
        }
    }
}

/// `CUmemAllocationProp`.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct PageProperties {
    /// 1 for pinned, the only kind.
    pub kind: u32,
    /// The kinds of handle by which the page may be exported.
    pub handle_types: u32,
    /// Where the memory lies.
    pub location: Location,
    /// For Windows.
    pub metadata: usize,
    /// A hint to compress.
    pub compression: u8,
    /// Whether a network card may reach the page.
    pub rdma: u8,
    /// Usage flags and reserved bytes.
    pub rest: [u8; 6],
}

impl PageProperties {
    /// An ordinary page at `location`.
    pub fn at(location: Location) -> Self {
        Self {
            kind: 1,
            location,
            ..Self::default()
        }
    }
}

/// The leading fields of `CUmemPoolProps`.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct PoolProperties {
    /// 1 for pinned.
    pub kind: u32,
    /// The kinds of handle by which the pool may be exported.
    pub handle_types: u32,
    /// Where the memory lies.
    pub location: Location,
    /// Fields that stay zero.
    pub rest: [u64; 9],
}

/// `CUmemAccessDesc`.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Access {
    /// Who gets the access.
    pub location: Location,
    /// 0 for none, 1 to read, 3 to read and write.
    pub flags: u32,
}

impl Access {
    /// Lets one card read and write.
    pub fn read_write(card: usize) -> Self {
        Self {
            location: Location::card(card),
            flags: 3,
        }
    }
}

/// `CUDA_ARRAY3D_DESCRIPTOR`.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct ArrayShape {
    /// Elements in a row.
    pub width: u64,
    /// Rows in a layer, or zero for one dimension.
    pub height: u64,
    /// Layers, or zero for fewer than three dimensions.
    pub depth: u64,
    /// A `CUarray_format`, such as 1 for bytes.
    pub format: u32,
    /// 1, 2 or 4 values in each element.
    pub channels: u32,
    /// Flags, which change nothing here.
    pub flags: u32,
}

/// `CUDA_ARRAY_DESCRIPTOR`, whose fields are as those of [`ArrayShape`].
#[derive(Clone, Copy, Debug)]
#[repr(C)]
#[allow(missing_docs)]
pub struct FlatArrayShape {
    pub width: u64,
    pub height: u64,
    pub format: u32,
    pub channels: u32,
}

/// `CUlaunchConfig`.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct LaunchConfig<Attributes> {
    /// The grid's three sides, then a block's.
    pub sides: [u32; 6],
    /// Dynamic shared memory in a block.
    pub shared_bytes: u32,
    /// The stream's handle.
    pub stream: u64,
    /// A pointer to an array of [`LaunchAttribute`].
    pub attributes: Attributes,
    /// That array's length.
    pub attribute_count: u32,
}

/// `CUlaunchAttribute`.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct LaunchAttribute {
    /// What the value means.
    pub id: u32,
    /// For the two constants below, it begins with an event's handle.
    pub value: [u64; 8],
}

impl LaunchAttribute {
    /// `CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_EVENT`.
    pub const PROGRAMMATIC_EVENT: u32 = 7;
    /// `CU_LAUNCH_ATTRIBUTE_LAUNCH_COMPLETION_EVENT`.
    pub const COMPLETION_EVENT: u32 = 12;
}
