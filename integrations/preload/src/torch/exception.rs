//! Throws the C++ exceptions that PyTorch turns into Python's.
//!
//! They are made with the C++ library and the PyTorch that the process has loaded, so tallow needs
//! neither to build. Names and layouts are those of the Itanium C++ ABI and of libstdc++.

use std::ffi::{CStr, CString, c_char};
use std::mem::transmute;

use tallow::__private::shim::loaded_symbol;

const CXX_LIBRARY: &CStr = c"libstdc++.so.6";
/// A lookup in it also finds what `libc10.so` defines.
pub const TORCH_LIBRARY: &CStr = c"libtorch_cuda.so";

/// The size of `c10::Error` varies with PyTorch's version, and is under 200 bytes.
const OBJECT_BYTES: usize = 4096;
/// An object points past the first two words of its class's virtual table.
pub const TABLE_HEADER_BYTES: usize = 2 * size_of::<usize>();

/// With its message.
pub enum Exception {
    /// `torch.OutOfMemoryError`. PyTorch catches it too, to try a convolution that needs less.
    OutOfMemory(String),
    /// `RuntimeError`.
    Other(String),
}

/// An exception object that is ready to be thrown.
struct Object {
    address: *mut usize,
    type_info: usize,
    destructor: usize,
}

/// `c10::SourceLocation`.
#[repr(C)]
struct SourceLocation {
    function: *const c_char,
    file: *const c_char,
    line: u32,
}

impl Exception {
    /// Returns only if the process has no C++ library. Its caller is then not PyTorch, and could
    /// not catch anything.
    pub fn throw(self) {
        let (Self::OutOfMemory(text) | Self::Other(text)) = &self;
        let message = CString::new(text.as_str()).unwrap_or_default();
        let object = match self {
            Self::OutOfMemory(_) => out_of_memory(&message).or_else(|| runtime_error(&message)),
            Self::Other(_) => runtime_error(&message),
        };
        let (Some(object), Some(throw)) = (object, loaded_symbol(CXX_LIBRARY, c"__cxa_throw"))
        else {
            return log::error!("{text}");
        };
        type Throw = unsafe extern "C-unwind" fn(*mut usize, usize, usize) -> !;
        // SAFETY: that is the function's signature, and the object is of the type that it is given.
        unsafe {
            transmute::<usize, Throw>(throw)(object.address, object.type_info, object.destructor)
        }
    }
}

/// A `std::runtime_error`.
fn runtime_error(message: &CStr) -> Option<Object> {
    type Construct = unsafe extern "C-unwind" fn(*mut usize, *const c_char);
    let construct = loaded_symbol(CXX_LIBRARY, c"_ZNSt13runtime_errorC1EPKc")?;
    let object = Object {
        type_info: loaded_symbol(CXX_LIBRARY, c"_ZTISt13runtime_error")?,
        destructor: loaded_symbol(CXX_LIBRARY, c"_ZNSt13runtime_errorD1Ev")?,
        address: allocate()?,
    };
    // SAFETY: the symbol's name spells out this signature, and the object has room.
    unsafe { transmute::<usize, Construct>(construct)(object.address, message.as_ptr()) };
    Some(object)
}

/// A `c10::OutOfMemoryError`. It adds nothing to `c10::Error`, and not every PyTorch exports a
/// constructor for it, so it is made as that and then given its own virtual table.
fn out_of_memory(message: &CStr) -> Option<Object> {
    type CxxString = [usize; 4];
    type MakeString = unsafe extern "C-unwind" fn(*mut CxxString, *const c_char, &u8);
    type DropString = unsafe extern "C" fn(*mut CxxString);
    type Construct = unsafe extern "C-unwind" fn(*mut usize, SourceLocation, *mut CxxString);

    let torch = |name| loaded_symbol(TORCH_LIBRARY, name);
    let make_string = torch(c"_ZNSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEC1EPKcRKS3_")?;
    let drop_string = torch(c"_ZNSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEED1Ev")?;
    let construct = torch(
        c"_ZN3c105ErrorC1ENS_14SourceLocationENSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEE",
    )?;
    let table = torch(c"_ZTVN3c1016OutOfMemoryErrorE")? + TABLE_HEADER_BYTES;
    let type_info = torch(c"_ZTIN3c1016OutOfMemoryErrorE")?;
    let address = allocate()?;
    let location = SourceLocation {
        function: c"tallow_torch_alloc".as_ptr(),
        file: c"tallow".as_ptr(),
        line: 0,
    };
    let mut string = CxxString::default();
    // SAFETY: the symbols' names spell out these signatures. A string is passed by its address,
    // and the caller destroys it. The destructor is the first virtual function of an exception.
    unsafe {
        transmute::<usize, MakeString>(make_string)(&raw mut string, message.as_ptr(), &0);
        transmute::<usize, Construct>(construct)(address, location, &raw mut string);
        transmute::<usize, DropString>(drop_string)(&raw mut string);
        address.write(table);
        Some(Object {
            address,
            type_info,
            destructor: *(table as *const usize),
        })
    }
}

fn allocate() -> Option<*mut usize> {
    type Allocate = unsafe extern "C" fn(usize) -> *mut usize;
    let allocate = loaded_symbol(CXX_LIBRARY, c"__cxa_allocate_exception")?;
    // SAFETY: that is the function's signature. It never gives null.
    Some(unsafe { transmute::<usize, Allocate>(allocate)(OBJECT_BYTES) })
}
