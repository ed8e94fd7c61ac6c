//! A plain cudarc program on tallow. Only the lines marked `tallow` differ from one without it.
//!
//! ```sh
//! tallow sim -- cargo run --example cudarc
//! ```

use std::error::Error;

use cudarc::driver::CudaContext;

tallow::link!(); // tallow: serves a build that links the driver

fn main() -> Result<(), Box<dyn Error>> {
    tallow::install()?; // tallow: before any use of CUDA

    let stream = CudaContext::new(0)?.new_stream()?;
    for round in 1..=100_u32 {
        let values: Vec<u32> = (0..round * 10_000).collect();
        let source = stream.clone_htod(&values)?;
        let copy = stream.clone_dtod(&source)?;
        assert!(stream.clone_dtoh(&copy)? == values);
    }

    println!("{}", tallow::device(0)?.stats()); // tallow
    Ok(())
}
