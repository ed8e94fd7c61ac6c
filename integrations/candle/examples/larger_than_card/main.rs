//! Runs a Llama that is larger than the card.
//!
//! ```text
//! cargo run --release -p tallow-candle --features cuda --example larger_than_card
//! ```
//!
//! On a machine with no card, put `tallow sim --gpu 4GiB --sizes-only --` in front and leave out
//! `--release`.

mod llama;
mod streaming;
#[path = "../models/workloads/weights.rs"]
mod weights;

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use candle_core::{DType, Tensor};
use candle_nn::{AdamW, Optimizer, VarBuilder};
use candle_transformers::models::llama::{self as unedited, Config, LlamaConfig};
use clap::{Parser, ValueEnum};
use tallow::{Loader, Size};
use tallow_candle::{Candle, Device, Tape};

use llama::Adapter;
use streaming::Llama;

/// Run a Llama on whatever card there is, be it smaller than the model
#[derive(Parser)]
struct Args {
    #[arg(default_value = "decode")]
    job: Job,

    /// A folder with config.json and *.safetensors [default: Llama 2 7B with made-up weights]
    #[arg(long)]
    model: Option<PathBuf>,

    /// The prompt's token numbers
    #[arg(long, value_delimiter = ',', default_value = "1,450,7483,310,3444,338")]
    prompt: Vec<u32>,

    /// How many tokens to add, or to train on [default: 32, or 512]
    #[arg(long, value_parser = clap::value_parser!(u16).range(1..))]
    tokens: Option<u16>,

    /// What the weights leave free on the card [default: tallow's choice, or 2.5GiB to train]
    #[arg(long)]
    room: Option<Size>,

    /// The most that the weights may have of the host's memory [default: all that is available]
    #[arg(long)]
    host_budget: Option<Size>,

    /// Use the CPU, where every layer is resident
    #[arg(long)]
    cpu: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Job {
    /// Continue the prompt, with layers that stream
    Decode,
    /// The same with candle-transformers' own Llama, whose excess weights are in host pages
    Unedited,
    /// Take a step of LoRA on the prompt, repeated to length, with layers that stream
    Lora,
}

fn main() -> Result<()> {
    env_logger::init();
    let args = Args::parse();
    let (device, dtype) = match args.cpu {
        true => (Device::cpu()?, DType::F32),
        false => (Device::new_cuda(0)?, DType::F16),
    };
    let (config, weights) = match &args.model {
        Some(folder) => open_model(folder, dtype, &device)?,
        None => (Config::config_7b_v2(false), weights::random(dtype, &device)),
    };
    let is_known = |&token: &u32| (token as usize) < config.vocab_size;
    ensure!(
        args.prompt.iter().all(is_known),
        "the model has {} tokens",
        config.vocab_size
    );
    ensure!(
        args.job == Job::Unedited || config.rope_scaling.is_none(),
        "only the job `unedited` can scale the rotary embedding, as this model asks"
    );

    match args.job {
        Job::Decode => {
            let model = Llama::load(args.loader(&device), &weights, &config)?;
            let mut caches = vec![None; model.blocks.len()];
            decode(&args, |tokens, past| {
                model.forward(tokens, past, &mut caches)
            })?;
            println!("\n{}", device.stats());
        }
        Job::Unedited => {
            let model = (args.loader(&device)).load(|| unedited::Llama::load(weights, &config))?;
            let mut cache = unedited::Cache::new(true, dtype, &config, &device)?;
            decode(&args, |tokens, past| {
                let tokens = Tensor::new(tokens, &device)?.unsqueeze(0)?;
                model.forward(&tokens, past, &mut cache)?.flatten_all()
            })?;
            println!("\n{}", device.stats());
        }
        Job::Lora => train(&args, &device, &weights, &config)?,
    }
    Ok(())
}

impl Args {
    fn loader<'a>(&self, device: &'a Device) -> Loader<'a, Candle> {
        let mut loader = device.loader();
        let to_train = (self.job == Job::Lora).then_some(Size::bytes(2560 << 20));
        if let Some(room) = self.room.or(to_train) {
            loader = loader.room(room);
        }
        if let Some(budget) = self.host_budget {
            loader = loader.host_budget(budget);
        }
        loader
    }
}

/// `forward` gives the logits after some tokens, which follow so many others.
fn decode(
    args: &Args,
    mut forward: impl FnMut(&[u32], usize) -> candle_core::Result<Tensor>,
) -> Result<()> {
    let (mut text, mut past) = (args.prompt.clone(), 0);
    let (count, start) = (args.tokens.unwrap_or(32), Instant::now());
    for _ in 0..count {
        let logits = forward(&text[past..], past)?;
        past = text.len();
        text.push(logits.argmax(0)?.to_scalar()?);
    }
    println!("{text:?}\n{count} tokens in {:.2?}", start.elapsed());
    Ok(())
}

fn train(args: &Args, device: &Device, weights: &VarBuilder, config: &Config) -> Result<()> {
    // They change, so they are made outside the layers.
    let adapters = (0..config.num_hidden_layers).map(|_| Adapter::new(config, device));
    let adapters = adapters.collect::<candle_core::Result<Vec<_>>>()?;
    let variables = adapters.iter().flat_map(Adapter::variables).collect();
    let mut optimizer = AdamW::new_lr(variables, 1e-3)?;
    let model = Llama::load(args.loader(device), weights, config)?;

    let (count, start) = (usize::from(args.tokens.unwrap_or(512)), Instant::now());
    let text = Vec::from_iter(args.prompt.iter().copied().cycle().take(count + 1));
    let mut tape = Tape::new();
    let loss = model.loss(&mut tape, &text, &adapters)?;
    optimizer.step(&tape.backward(&loss)?)?;
    let loss: f32 = loss.to_scalar()?;
    println!(
        "a step on {count} tokens in {:.2?}, with a loss of {loss:.3}",
        start.elapsed()
    );
    println!("\n{}", device.stats());
    Ok(())
}

#[allow(unsafe_code)]
fn open_model(
    folder: &Path,
    dtype: DType,
    device: &Device,
) -> Result<(Config, VarBuilder<'static>)> {
    let path = folder.join("config.json");
    let json = fs::read(&path).with_context(|| format!("cannot read {}", path.display()))?;
    let config: LlamaConfig = serde_json::from_slice(&json)
        .with_context(|| format!("{} is not a Llama configuration", path.display()))?;

    let mut files = Vec::new();
    for entry in fs::read_dir(folder)? {
        files.push(entry?.path());
    }
    files.retain(|file| file.extension().is_some_and(|end| end == "safetensors"));
    // SAFETY: nothing writes to a model's files while it loads.
    let weights = unsafe { VarBuilder::from_mmaped_safetensors(&files, dtype, device)? };
    Ok((config.into_config(false), weights))
}
