//! What the server and the extension both do.

use cudarc::driver::CudaContext;

pub type Outcome = Result<(), Box<dyn std::error::Error>>;

pub fn work() -> Outcome {
    tallow::install()?;
    let stream = CudaContext::new(0)?.new_stream()?;
    tallow::check(|| stream.alloc_zeros::<u8>(1).map(drop))??;
    for round in 1..=100_u8 {
        let values = vec![round; 10_000 * usize::from(round)];
        assert!(stream.clone_dtoh(&stream.clone_htod(&values)?)? == values);
    }
    Ok(())
}
