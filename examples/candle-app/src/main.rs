//! A complete candle program: it continues a prompt with a Llama model. tallow is one optional
//! dependency, and everything that the program does about it is marked `feature = "tallow"`.
//!
//! ```text
//! cargo run --release --features cuda      # stock candle
//! cargo run --release --features tallow    # the same, on tallow
//! ```

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Context, ensure};
use candle_core::{DType, Tensor};
use candle_nn::VarBuilder;
use candle_transformers::generation::LogitsProcessor;
use candle_transformers::models::llama::{Cache, Config, Llama, LlamaConfig};
use clap::Parser;

#[cfg(not(feature = "tallow"))]
use candle_core::Device;
#[cfg(feature = "tallow")]
use tallow_candle::{Device, tallow::with_label as labelled};

/// With tallow, reports name the tensors that `work` makes.
#[cfg(not(feature = "tallow"))]
fn labelled<T>(_label: &str, work: impl FnOnce() -> T) -> T {
    work()
}

/// Continue a prompt with a Llama model
#[derive(Parser)]
struct Args {
    /// A folder with config.json and *.safetensors [default: Llama 2 7B with every weight zero]
    #[arg(long)]
    model: Option<PathBuf>,

    /// The prompt's token numbers
    #[arg(long, value_delimiter = ',', default_value = "1,450,7483,310,3444,338")]
    prompt: Vec<u32>,

    /// How many tokens to add
    #[arg(long, default_value_t = 48)]
    tokens: usize,
}

fn main() -> anyhow::Result<()> {
    env_logger::init();
    let args = Args::parse();
    let device = Device::cuda_if_available(0)?;

    let (config, weights) = match &args.model {
        Some(folder) => open_model(folder, &device)?,
        None => (
            Config::config_7b_v2(false),
            VarBuilder::zeros(DType::F16, &device),
        ),
    };
    ensure!(
        args.prompt.len().saturating_add(args.tokens) <= config.max_position_embeddings,
        "the model reads at most {} tokens",
        config.max_position_embeddings
    );
    let model = labelled("weights", || Llama::load(weights, &config))?;
    let mut cache = Cache::new(true, DType::F16, &config, &device)?;
    let mut sampler = LogitsProcessor::new(0, None, None);

    let start = Instant::now();
    let mut text = args.prompt;
    let mut position = 0;
    for _ in 0..args.tokens {
        let unread = Tensor::new(&text[position..], &device)?.unsqueeze(0)?;
        let logits = model.forward(&unread, position, &mut cache)?;
        position = text.len();
        text.push(sampler.sample(&logits.squeeze(0)?)?);
    }
    println!("{text:?}");
    println!("{} tokens in {:.2?}", args.tokens, start.elapsed());

    #[cfg(feature = "tallow")]
    println!("\n{}", device.stats());
    Ok(())
}

fn open_model(
    folder: &Path,
    device: &candle_core::Device,
) -> anyhow::Result<(Config, VarBuilder<'static>)> {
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
    let weights = unsafe { VarBuilder::from_mmaped_safetensors(&files, DType::F16, device)? };
    Ok((config.into_config(false), weights))
}
