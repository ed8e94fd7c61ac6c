//! Attention on the CPU, with tallow as the global allocator.

#![cfg(target_os = "linux")]

use std::hash::{DefaultHasher, Hash, Hasher};
use std::process::Command;
use std::{env, thread};

use candle_core::{Result, Tensor};
use tallow_candle::Device;

#[global_allocator]
static ALLOCATOR: tallow::HostAllocator = tallow::HostAllocator::new();

const DISABLED: &str = "enabled:false";
const WIDTH: usize = 8;

/// A digest of every bit of the results. The scores of the longer texts are large blocks.
fn attend(device: &Device) -> Result<u64> {
    let mut digest = DefaultHasher::new();
    for length in [600, 150, 400, 700, 200] {
        let tokens = Tensor::arange(0f32, (length * WIDTH) as f32, device)?;
        let tokens = tokens.sin()?.reshape((length, WIDTH))?;
        let weights = candle_nn::ops::softmax_last_dim(&tokens.matmul(&tokens.t()?)?)?;
        for value in weights.matmul(&tokens)?.flatten_all()?.to_vec1::<f32>()? {
            assert!(value.abs() <= 1.0);
            value.to_bits().hash(&mut digest);
        }
    }
    Ok(digest.finish())
}

#[test]
fn results_are_bit_for_bit_those_of_the_system_allocator() -> Result<()> {
    let device = Device::cpu()?;
    let line = format!("digest {:x}, from tallow: ", attend(&device)?);
    println!("{line}{}", device.is_managed());
    if env::var("TALLOW_CONF").is_ok_and(|settings| settings == DISABLED) {
        return Ok(());
    }
    assert!(device.stats().reuse.hits >= 5, "{}", device.stats());

    let system = Command::new(env::current_exe()?)
        .args([thread::current().name().unwrap(), "--exact", "--nocapture"])
        .env("TALLOW_CONF", DISABLED)
        .output()?;
    let system = String::from_utf8_lossy(&system.stdout);
    assert!(system.contains(&format!("{line}false")), "{system}");
    Ok(())
}
