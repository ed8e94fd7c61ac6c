//! A server. With arguments it then allocates as other code in its process would.

mod work;

use cudarc::driver::CudaContext;
use libloading::Library;

use work::Outcome;

tallow::link!();

const BYTES: usize = 3 << 20;

fn main() -> Outcome {
    work::work()?;

    let _context = CudaContext::new(0)?;
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    match arguments.first().map(String::as_str) {
        Some("torch") => allocate_as_pytorch(&arguments[1])?,
        Some("runtime") => allocate_as_the_cuda_runtime()?,
        _ => return Ok(()),
    }
    assert_eq!(tallow::device(0)?.stats().requested.current, BYTES as u64);
    Ok(())
}

fn allocate_as_pytorch(library: &str) -> Outcome {
    type Allocate = unsafe extern "C" fn(usize, i32, usize) -> u64;
    // SAFETY: the library is tallow's, and this is the function's signature.
    unsafe {
        let library = Library::new(library)?;
        library.get::<Allocate>("tallow_torch_alloc")?(BYTES, 0, 0);
    }
    Ok(())
}

fn allocate_as_the_cuda_runtime() -> Outcome {
    type Allocate = unsafe extern "C" fn(*mut u64, usize, usize) -> u32;
    // SAFETY: the library is the driver, and this is the function's signature.
    unsafe {
        let driver = Library::new("libcuda.so.1")?;
        driver.get::<Allocate>("cuMemAllocAsync")?(&mut 0, BYTES, 0);
    }
    Ok(())
}
