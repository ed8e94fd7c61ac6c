//! Adopts tallow with the core alone, and makes its devices far from `main`.

#[cfg(feature = "candle-0-8")]
use candle_0_8 as candle;
#[cfg(feature = "candle-0-9")]
use candle_0_9 as candle;
#[cfg(feature = "candle-0-11")]
use candle_0_11 as candle;

use candle::{DType, Device, Tensor};

tallow::link!();

fn main() -> Result<(), Box<dyn std::error::Error>> {
    tallow::install()?;
    let device = Device::new_cuda(0)?;
    tallow::check(|| Tensor::zeros(1, DType::F32, &device).map(drop))??;

    std::thread::spawn(serve).join().expect("the worker ends")?;

    let gpu = tallow::device(0)?;
    if gpu.is_managed() {
        let stats = gpu.stats();
        assert!(stats.allocations >= 100 && stats.reserved.current > 0);
        gpu.empty_cache()?;
        assert_eq!(gpu.stats().reserved.current, 0);

        gpu.set_limit(Some(tallow::Size::bytes(64 << 20)))?;
        assert!(Tensor::zeros(100 << 20, DType::U8, &device).is_err());
    }
    Ok(())
}

/// Library code, which knows nothing of tallow.
fn serve() -> candle::Result<()> {
    let device = Device::new_cuda(0)?;
    let weights = Tensor::zeros((256, 256), DType::F32, &device)?;
    for rows in 1..=50 {
        let values = vec![rows as f32; rows * 256];
        let input = Tensor::from_slice(&values, (rows, 256), &device)?;
        input.matmul(&weights)?.exp()?.to_vec2::<f32>()?;
        assert_eq!(input.flatten_all()?.to_vec1::<f32>()?, values);
    }
    Ok(())
}
