//! The memory that contexts and libraries take behind an allocator's back.
#![allow(unsafe_code)]

use std::ffi::CStr;
use std::mem;
use std::time::Duration;

use tallow_sim::cuda::Stream;
use tallow_sim::{Code, GIB, MIB};

use super::table;
use crate::Result;
use crate::lab::{Lab, PAGE};

const SIDE: i32 = 1024;
/// `cudaDataType`s.
const F32: u32 = 0;
const BF16: u32 = 14;

#[rustfmt::skip]
type Gemm = unsafe extern "C" fn(
    usize, u32, u32, i32, i32, i32, &f32, u64, u32, i32, u64, u32, i32,
    &f32, u64, u32, i32, u32, i32,
) -> Code;

/// The two functions of cuBLAS that are needed here. Their codes are cuBLAS's own.
#[repr(C)]
struct Blas {
    create: unsafe extern "C" fn(&mut usize) -> Code,
    gemm: Gemm,
}

impl Blas {
    fn open() -> Option<Self> {
        let find = |name: &CStr| {
            [c"libcublas.so.13", c"libcublas.so.12"]
                .iter()
                .find_map(|library| {
                    // SAFETY: both strings end in a zero, and the library is never closed.
                    unsafe {
                        let library = libc::dlopen(library.as_ptr(), libc::RTLD_NOW).as_mut()?;
                        libc::dlsym(library, name.as_ptr())
                            .as_mut()
                            .map(|f| std::ptr::from_mut(f) as usize)
                    }
                })
        };
        let (create, gemm) = (find(c"cublasCreate_v2")?, find(c"cublasGemmEx")?);
        // SAFETY: the fields have the signatures of cublas_api.h.
        Some(unsafe { mem::transmute::<[usize; 2], Self>([create, gemm]) })
    }

    fn create(&self) -> std::result::Result<usize, Code> {
        let mut handle = 0;
        // SAFETY: it writes one handle.
        unsafe { (self.create)(&mut handle) }
            .result()
            .map(|()| handle)
    }

    /// Squares the matrix at the start of `memory` into its second half.
    fn multiply(&self, handle: usize, kind: u32, memory: u64) -> std::result::Result<(), Code> {
        const COMPUTE_F32: u32 = 68;
        let (a, c, n) = (memory, memory + 4 * MIB, SIDE);
        // SAFETY: `memory` has room for both matrices, and the factors are of the compute type.
        unsafe {
            (self.gemm)(
                handle,
                0,
                0,
                n,
                n,
                n,
                &1.0,
                a,
                kind,
                n,
                a,
                kind,
                n,
                &0.0,
                c,
                kind,
                n,
                COMPUTE_F32,
                -1,
            )
        }
        .result()
    }
}

pub fn charges(lab: &Lab) -> Result<()> {
    table(
        "Memory taken, by the driver's figure for the whole card:",
        &["Step", "MiB"],
    );
    let (free, total) = lab.memory_info()?;
    println!(
        "| in use once there is a context | {} |",
        (total - free) / MIB
    );
    let second = step(lab, "a second context", || lab.create_context(0))?;
    lab.destroy_context(second)?;
    let kernel = step(lab, "loading a small module", || lab.spin_kernel())?;
    step(lab, "its first launch", || {
        lab.spin(kernel, Duration::ZERO, Stream::PER_THREAD)
    })?;
    step(lab, "32 streams", || {
        (0..32).try_for_each(|_| lab.create_stream().map(drop))
    })?;
    step(lab, "10,000 events", || {
        (0..10_000).try_for_each(|_| lab.create_event().map(drop))
    })?;
    step(lab, "reserving 640 GiB", || lab.reserve(640 * GIB))?;

    let Some(blas) = Blas::open() else {
        println!("| cuBLAS | not measured: the library was not found |");
        return Ok(());
    };
    let memory = lab.alloc(8 * MIB)?;
    let handle = step(lab, "a cuBLAS handle", || blas.create())?;
    step(lab, "its first f32 product", || {
        blas.multiply(handle, F32, memory)
    })?;
    step(lab, "its first bf16 product", || {
        blas.multiply(handle, BF16, memory)
    })?;
    let handle = step(lab, "a second handle", || blas.create())?;
    step(lab, "its first product", || {
        blas.multiply(handle, F32, memory)
    })
}

fn step<T>(
    lab: &Lab,
    name: &str,
    action: impl FnOnce() -> std::result::Result<T, Code>,
) -> Result<T> {
    let before = lab.memory_info()?.0;
    let value = action().map_err(|code| format!("{name} failed with status {}", code.0))?;
    lab.synchronize_context()?;
    println!(
        "| {name} | {} |",
        before.saturating_sub(lab.memory_info()?.0) / MIB
    );
    Ok(value)
}

/// Fills the card with pages, to see how much of what it calls free can be had.
pub fn exhaustion(lab: &Lab) -> Result<()> {
    // An integrated card shares the host's memory, and filling that can get processes killed.
    if lab.attribute(18, 0)? == 1 {
        return Ok(());
    }
    let mut pages = Vec::new();
    for bytes in [GIB, 32 * MIB, PAGE] {
        pages.extend(std::iter::from_fn(|| lab.create(bytes, 0).ok()));
    }
    let left = lab.memory_info()?.0 as f64 / MIB as f64;
    pages.into_iter().try_for_each(|page| lab.release(page))?;
    println!("When no more pages could be created, {left:.1} MiB were still shown as free.");
    Ok(())
}
