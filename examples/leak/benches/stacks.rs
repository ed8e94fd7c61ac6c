//! What call stacks add to a decoding step of candle's Llama. It fails if sampling adds 2%,
//! and chance does not explain that.
//!
//! ```text
//! tallow sim --no-owners -- cargo bench -p leak --features cuda
//! ```
//!
//! No kernel runs on the simulated driver, so there a step is the host's work alone.

use std::fmt;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use candle_core::{DType, Tensor};
use candle_nn::VarBuilder;
use candle_transformers::models::llama::{Cache, Config, Llama};
use tallow_candle::Device;
use tallow_candle::tallow::__private::{Address, Call, Request};
use tallow_candle::tallow::Backtraces;

const PROMPT: usize = 256;
const STEPS: usize = 16;
const ROUNDS: usize = 100;
const TARGET: f64 = 1.02;

fn main() -> Result<()> {
    let device = Device::new_cuda(0)?;
    let large = Config::config_7b_v2(false);
    let small = Config {
        hidden_size: 576,
        intermediate_size: 1536,
        num_hidden_layers: 30,
        num_attention_heads: 9,
        num_key_value_heads: 3,
        ..large.clone()
    };
    for (name, config) in [("Llama 2 7B", large), ("a Llama of 135M", small)] {
        let model = Llama::load(VarBuilder::zeros(DType::F16, &device), &config)?;
        let mut cache = Cache::new(true, DType::F16, &config, &device)?;
        model.forward(
            &Tensor::zeros((1, PROMPT), DType::U32, &device)?,
            0,
            &mut cache,
        )?;
        let decode = |backtraces| -> Result<f64> {
            switch(backtraces)?;
            let (mut cache, start) = (cache.clone(), Instant::now());
            for position in PROMPT..PROMPT + STEPS {
                let token = Tensor::zeros((1, 1), DType::U32, &device)?;
                let logits = model.forward(&token, position, &mut cache)?;
                logits.squeeze(0)?.argmax(0)?.to_scalar::<u32>()?;
            }
            Ok(start.elapsed().as_secs_f64() / STEPS as f64)
        };
        // Each between two without stacks, so that a machine's changing speed cancels out.
        let compare = |backtraces, rounds| -> Result<(Median, Median)> {
            let (mut ratios, mut steps) = (Vec::new(), vec![decode(Backtraces::Off)?]);
            for round in 0..rounds {
                let with = decode(backtraces)?;
                steps.push(decode(Backtraces::Off)?);
                ratios.push(2.0 * with / (steps[round] + steps[round + 1]));
            }
            Ok((Median::of(ratios), Median::of(steps)))
        };
        let (noise, step) = compare(Backtraces::Off, ROUNDS)?;
        let (sampled, _) = compare(Backtraces::Sampled, ROUNDS)?;
        let (all, _) = compare(Backtraces::All, ROUNDS / 20)?;
        println!(
            "{name}: {:.2} ms a step; off again {noise}, sampled {sampled}, all {:.1} x",
            step.value * 1e3,
            all.value
        );
        ensure!(sampled.low < TARGET, "sampling is too slow");
    }
    Ok(())
}

/// As `tallow stacks` does.
fn switch(backtraces: Backtraces) -> Result<()> {
    let mut addresses = Address::all()?.into_iter();
    let own = addresses.find(|address| address.pid() == std::process::id());
    let call = Call::to(&own.context("this process does not listen")?)?;
    let call = call.ask(&Request::Backtraces(backtraces))?;
    Ok(call
        .answer(Instant::now() + Duration::from_secs(10))
        .map(drop)?)
}

/// With its 95% confidence interval, which on a shared machine can be wider than the target.
struct Median {
    low: f64,
    value: f64,
    high: f64,
}

impl Median {
    fn of(mut values: Vec<f64>) -> Self {
        values.sort_by(f64::total_cmp);
        // The number of values below the true median has a standard deviation of half this.
        let (middle, reach) = (values.len() / 2, values.len().isqrt());
        Self {
            low: values[middle - reach],
            value: values[middle],
            high: values[middle + reach],
        }
    }
}

impl fmt::Display for Median {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { low, value, high } = self;
        write!(f, "{value:.3} x ({low:.3} to {high:.3})")
    }
}
