//! A seeded training run on Burn's CPU back end, with tallow as the global allocator.

#![cfg(target_os = "linux")]

#[path = "../examples/transformer/model.rs"]
mod model;

use std::process::Command;
use std::{env, thread};

use model::Sizes;

#[global_allocator]
static ALLOCATOR: tallow::HostAllocator = tallow::HostAllocator::new();

/// Just large enough for its activations and some of its weights to be pooled.
const SIZES: Sizes = Sizes {
    sequences: 4,
    length: 48,
    ..Sizes::SMALL
};
const STEPS: usize = 3;

#[test]
fn losses_are_bit_for_bit_those_of_the_system_allocator() {
    let cpu = <tallow::Device>::cpu().unwrap();
    let device = burn::prelude::Device::flex().autodiff();
    let steps = model::train(SIZES, &device);
    let losses: Vec<f32> = steps.take(STEPS).map(|(_, loss)| loss).collect();
    assert!(losses[STEPS - 1] < losses[0], "{losses:?}");
    let bits: Vec<_> = losses.iter().map(|loss| loss.to_bits()).collect();
    let line = format!("losses {bits:x?}, from tallow: ");
    println!("{line}{}", cpu.is_managed());
    if env::var("TALLOW_CONF").is_ok_and(|settings| settings == "enabled:false") {
        return;
    }
    assert!(cpu.stats().reuse.hits > 10, "{}", cpu.stats());

    let system = Command::new(env::current_exe().unwrap())
        .args([thread::current().name().unwrap(), "--exact", "--nocapture"])
        .env("TALLOW_CONF", "enabled:false")
        .output()
        .unwrap();
    let system = String::from_utf8_lossy(&system.stdout);
    assert!(system.contains(&format!("{line}false")), "{system}");
}
