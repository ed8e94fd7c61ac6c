//! The ways in which a program reaches the driver, and the functions that each caller then gets.

#![allow(unsafe_code)]

use std::ffi::{CStr, CString};

use serde::{Deserialize, Serialize};
use tallow_sim::Sim;
use tallow_sim::cuda::Cuda;

use crate::program::Caller;

tallow::link!();

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Way {
    /// The driver alone.
    Alone,
    /// `tallow::install`, and the driver opened at run time. Only the runtime is linked.
    Shim,
    /// `tallow::link!` and `tallow::install`, in a program that has the driver from its start.
    Link,
    /// The libraries that `tallow run` preloads.
    Preload,
}

impl Way {
    pub const WITH_TALLOW: [Self; 3] = [Self::Shim, Self::Link, Self::Preload];
}

/// The runtime's functions that have the signature of one of the driver's.
const RUNTIME_NAMES: [(&str, &str); 10] = [
    ("cuMemAlloc_v2", "cudaMalloc"),
    ("cuMemAllocAsync", "cudaMallocAsync"),
    ("cuMemFree_v2", "cudaFree"),
    ("cuMemFreeAsync", "cudaFreeAsync"),
    ("cuStreamCreate", "cudaStreamCreateWithFlags"),
    ("cuStreamDestroy_v2", "cudaStreamDestroy"),
    ("cuStreamSynchronize", "cudaStreamSynchronize"),
    ("cuStreamBeginCapture_v2", "cudaStreamBeginCapture"),
    ("cuStreamEndCapture", "cudaStreamEndCapture"),
    ("cuCtxSynchronize", "cudaDeviceSynchronize"),
];

/// The functions of each [`Caller`], in the order of that type.
#[derive(Clone, Copy)]
pub struct Callers([Cuda; 4]);

impl Callers {
    /// Puts tallow in the way, if it is to be there. Nothing may have opened the driver yet.
    pub fn start(way: Way) -> (Sim, Self) {
        if way == Way::Link {
            open(c"libcuda.so.1", libc::RTLD_GLOBAL);
        }
        if matches!(way, Way::Shim | Way::Link) {
            tallow::install().unwrap();
        }
        let sim = Sim::attach().expect("the driver is the simulated one");
        let driver = sim.cuda();
        let program = |name: &str| {
            let name = CString::new(name).unwrap();
            match way {
                Way::Alone => driver.symbol(&name),
                Way::Shim => symbol(open(c"libcuda.so", libc::RTLD_LOCAL), &name),
                Way::Link => linked(&name).or(driver.symbol(&name)),
                Way::Preload => symbol(libc::RTLD_DEFAULT, &name),
            }
        };
        let respelled = |name: &str| match name {
            "cuDevicePrimaryCtxReset_v2" | "cuDevicePrimaryCtxRelease_v2" => {
                program(name.strip_suffix("_v2")?)
            }
            _ => program(&format!("{name}_ptsz")).or(program(name)),
        };
        // As the CUDA runtime and NVIDIA's libraries do: it opens `libcuda.so.1` and asks that.
        let library = |name: &str| {
            let name = CString::new(name.strip_suffix("_v2").unwrap_or(name)).unwrap();
            let version = if name == c"cuCtxRecordEvent" {
                12050
            } else {
                12000
            };
            driver
                .find_function(&name, version, 0)
                .ok()
                .filter(|&address| address != 0)
        };
        let runtime_symbol = |name: &str| match way {
            Way::Shim | Way::Link => linked(&CString::new(name).unwrap()),
            Way::Alone | Way::Preload => program(name),
        };
        let runtime = |name: &str| match RUNTIME_NAMES.iter().find(|pair| pair.0 == name) {
            // Unlike its stand-in, the real runtime would look this up as a library does.
            Some((_, "cudaStreamDestroy")) if way == Way::Preload => library(name),
            Some((_, own)) => runtime_symbol(own).or(driver.symbol(&CString::new(*own).unwrap())),
            None if name.starts_with("cuda") => runtime_symbol(name),
            None => library(name),
        };
        let table = |find: &dyn Fn(&str) -> Option<usize>| {
            let find = |name: &CStr| match name.to_str().unwrap() {
                // Its signature is not that of the function without the suffix.
                name @ "cuCtxSynchronize_v2" => program(name),
                name => find(name),
            };
            // SAFETY: each function that a step calls has the signature of the one it replaces.
            unsafe { driver.through(find) }
        };
        let callers = [
            table(&program),
            table(&respelled),
            table(&library),
            table(&runtime),
        ];
        (sim, Self(callers))
    }

    pub fn of(self, caller: Caller) -> Cuda {
        self.0[caller as usize]
    }
}

fn open(name: &CStr, flags: i32) -> *mut libc::c_void {
    // SAFETY: the name ends in a zero, and the library is the simulated driver.
    let library = unsafe { libc::dlopen(name.as_ptr(), libc::RTLD_NOW | flags) };
    assert!(!library.is_null(), "{name:?} cannot be opened");
    library
}

fn symbol(library: *mut libc::c_void, name: &CStr) -> Option<usize> {
    // SAFETY: the library is never closed, and the name ends in a zero.
    let address = unsafe { libc::dlsym(library, name.as_ptr()) };
    (!address.is_null()).then_some(address as usize)
}

/// The symbol that `link!` has defined under `name`, as the linker resolved it.
fn linked(name: &CStr) -> Option<usize> {
    macro_rules! addresses {
        ($(fn $name:ident $arguments:tt = $body:expr;)*) => {{
            #[allow(clashing_extern_declarations)]
            unsafe extern "C" { $(fn $name();)* }
            [$((stringify!($name), $name as *const () as usize)),*]
        }};
    }
    let of_driver = tallow::__for_each_entry_point!(addresses);
    let of_runtime = tallow::__for_each_runtime_function!(addresses);
    let found =
        (of_driver.iter().chain(&of_runtime)).find(|(own, _)| own.as_bytes() == name.to_bytes());
    found.map(|&(_, address)| address)
}
