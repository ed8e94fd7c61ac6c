//! Labels the parts of a Llama server, and prints who holds the memory. With a trace, `tallow
//! report` draws the run:
//!
//! ```sh
//! TALLOW_CONF=trace:llama.csv tallow sim --gpu 12GiB -- \
//!     cargo run -p tallow-candle --features cuda --example report
//! tallow report llama.csv -o llama.html
//! ```
//!
//! On a card of 8 GiB it ends in an out-of-memory report.

use std::collections::VecDeque;

use candle_core::{DType, Result, Tensor};
use candle_nn::VarBuilder;
use candle_transformers::models::llama::{Cache, Config, Llama};
use tallow_candle::Device;
use tallow_candle::tallow::with_label;

/// The length of each batch's prompts, in tokens.
const PROMPTS: [usize; 5] = [900, 1700, 1200, 2000, 1000];
const BATCH: usize = 4;
const REPLY_TOKENS: usize = 2;
/// How many batches keep their key-value caches, in case their users reply.
const KEPT_CACHES: usize = 3;

fn serve(device: &Device) -> Result<()> {
    let config = Config {
        hidden_size: 2048,
        intermediate_size: 5504,
        num_hidden_layers: 24,
        num_attention_heads: 16,
        num_key_value_heads: 16,
        ..Config::config_7b_v2(false)
    };
    let weights = VarBuilder::zeros(DType::F16, device);
    let model = with_label("weights", || Llama::load(weights, &config))?;

    let mut caches = VecDeque::new();
    for (number, prompt) in PROMPTS.into_iter().enumerate() {
        if caches.len() == KEPT_CACHES {
            caches.pop_front();
        }
        let mut cache = Cache::new(true, DType::F16, &config, device)?;
        let mut feed = |position, count| {
            let tokens = Tensor::zeros((BATCH, count), DType::U32, device)?;
            model
                .forward(&tokens, position, &mut cache)?
                .to_vec2::<f32>()
        };
        with_label("prefill", || feed(0, prompt))?;
        // Each token replaces the cache with a longer one, which is what stays.
        let slot = format!("kv-cache {}", number % KEPT_CACHES + 1);
        for position in prompt..prompt + REPLY_TOKENS {
            with_label(&slot, || feed(position, 1))?;
        }
        caches.push_back(cache);
    }
    println!("{}", device.snapshot());
    Ok(())
}

fn main() -> anyhow::Result<()> {
    let device = Device::new_cuda(0)?;
    serve(&device).map_err(|error| match device.explain(&error) {
        Some(report) => report.into(),
        None => error.into(),
    })
}
