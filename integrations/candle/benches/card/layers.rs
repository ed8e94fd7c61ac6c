//! Layers that stream, beside the least time that they could take and beside uploading them by hand.

#[allow(dead_code, reason = "the example also trains")]
#[path = "../../examples/larger_than_card/llama.rs"]
mod llama;

use std::collections::HashMap;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use anyhow::ensure;
use candle_core::{DType, Result, Shape, Tensor};
use candle_nn::var_builder::SimpleBackend;
use candle_nn::{Init, VarBuilder};
use candle_transformers::models::llama::Config;
use tallow::{Buffer, PinnedBuffer, Size};
use tallow_candle::Device;

use crate::workloads::weights;
use llama::{Block, Ends, Positions};

/// Half of Llama 2 7B, which takes 6 GiB. The budget keeps four layers on the card, beside the ring.
const LAYERS: usize = 16;
const BUDGET: Size = Size::bytes(2400 << 20);
/// From steps that wait for the copies to steps that wait for the kernels.
const TOKENS: [usize; 4] = [1, 512, 2048, 4096];
/// The most that a step may take, as a multiple of the larger of its copy time and its compute time.
const TARGET: f64 = 1.15;

pub fn run(steps: Option<u32>) -> anyhow::Result<()> {
    let (device, steps) = (Device::new_cuda(0)?, steps.unwrap_or(9));
    let config = Config::config_7b_v2(false);
    let from_host = OnHost(weights::random(DType::F16, &device), Mutex::default());
    let weights = VarBuilder::from_backend(Box::new(from_host), DType::F16, (*device).clone());
    let load = |index| Block::load(&weights, &config, index);
    let ends = Ends::load(&weights, &config)?;
    let resident = (0..LAYERS).map(load).collect::<Result<Vec<_>>>()?;
    let layers = device.loader().budget(BUDGET).load_layers(LAYERS, load)?;

    println!(
        "\n{LAYERS} layers of Llama 2 7B, {} resident. Medians, in ms.\n",
        layers.resident()
    );
    println!(
        "| Tokens | Compute alone | Copies alone | Streaming | Against the larger | By hand |"
    );
    println!("|--:|--:|--:|--:|--:|--:|");
    let mut worst = 0f64;
    for count in TOKENS {
        let tokens = Vec::from_iter(0..count as u32);
        let time = |layer: &dyn Fn(usize, &Tensor, &Positions) -> Result<Tensor>| {
            median_time(steps, || {
                let (x, at) = ends.embed(&tokens, 0)?;
                let x = (0..LAYERS).try_fold(x, |x, index| layer(index, &x, &at))?;
                let logits = ends.logits(&x.narrow(1, count - 1, 1)?)?.flatten_all()?;
                Ok(Vec::from_iter(
                    logits.to_vec1()?.into_iter().map(f32::to_bits),
                ))
            })
        };
        let run = |block: &Block, x: &Tensor, at: &Positions| block.forward(x, at, &mut None, None);
        let (compute, expected) = time(&|index, x, at| run(&resident[index], x, at))?;
        let (by_hand, uploaded) = time(&|index, x, at| match index < layers.resident() {
            true => run(&resident[index], x, at),
            false => run(&load(index)?, x, at),
        })?;
        let before = device.stats().bytes_streamed;
        let (streaming, streamed) = time(&|index, x, at| run(&*layers.enter(index)?, x, at))?;
        ensure!(
            streamed == expected && uploaded == expected,
            "the outputs differ at {count} tokens"
        );

        let bytes = (device.stats().bytes_streamed - before) / u64::from(steps + 1);
        let copies = copy_time(&device, bytes as usize, LAYERS - layers.resident(), steps)?;
        let ratio = streaming.div_duration_f64(compute.max(copies));
        let [compute, copies, streaming, by_hand] =
            [compute, copies, streaming, by_hand].map(|time| time.as_secs_f64() * 1e3);
        println!(
            "| {count} | {compute:.1} | {copies:.1} | {streaming:.1} | {ratio:.2} x | {by_hand:.1} |"
        );
        worst = worst.max(ratio);
    }
    if tallow_sim::Sim::attach().is_some() {
        println!("\nThe driver is simulated, so the speed was not measured.");
    } else {
        ensure!(
            worst <= TARGET,
            "a step took {worst:.2} x the least, and {TARGET} x is allowed"
        );
        println!("\nAll three ways gave the same outputs, bit for bit.");
    }
    Ok(())
}

/// Of `steps` runs, after one that is not timed. Also gives the last one's result.
fn median_time<T>(
    steps: u32,
    mut step: impl FnMut() -> anyhow::Result<T>,
) -> anyhow::Result<(Duration, T)> {
    let (mut result, mut times) = (step()?, Vec::new());
    for _ in 0..steps {
        let start = Instant::now();
        result = step()?;
        times.push(start.elapsed());
    }
    times.sort_unstable();
    Ok((times[times.len() / 2], result))
}

/// For `bytes` in so many `pieces` from pinned memory, on a card that does nothing else.
fn copy_time(device: &Device, bytes: usize, pieces: usize, steps: u32) -> anyhow::Result<Duration> {
    let stream = device.as_cuda_device()?.cuda_stream();
    let source = PinnedBuffer::<u8>::zeros(&stream, bytes / pieces)?;
    let mut target = Buffer::<u8>::zeros(&stream, bytes / pieces)?;
    stream.context().synchronize()?;
    let copy = || {
        (0..pieces).try_for_each(|_| stream.memcpy_htod(&source, &mut target))?;
        Ok(stream.synchronize()?)
    };
    Ok(median_time(steps, copy)?.0)
}

/// Makes each weight once, keeps it in a tensor on the CPU, and uploads that whenever it is asked for.
struct OnHost(VarBuilder<'static>, Mutex<HashMap<String, Tensor>>);

impl SimpleBackend for OnHost {
    fn get(
        &self,
        shape: Shape,
        name: &str,
        init: Init,
        dtype: DType,
        on: &candle_core::Device,
    ) -> Result<Tensor> {
        if !self.contains_tensor(name) {
            let made = self
                .0
                .get_with_hints(shape, name, init)?
                .to_device(&candle_core::Device::Cpu)?;
            self.1.lock().unwrap().insert(name.to_owned(), made);
        }
        self.get_unchecked(name, dtype, on)
    }

    fn get_unchecked(&self, name: &str, _: DType, on: &candle_core::Device) -> Result<Tensor> {
        self.1.lock().unwrap()[name].to_device(on)
    }

    fn contains_tensor(&self, name: &str) -> bool {
        self.1.lock().unwrap().contains_key(name)
    }
}
