//! Fine-tunes GPT-2 on a text file, on a GPU if there is one and else on the CPU.

mod gpt;
mod weights;

use std::fs::{self, File};
use std::io;
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Context, Error, Result, ensure};
use candle_core::Tensor;
use candle_nn::{AdamW, Optimizer};
use clap::Parser;
use embed::model_file;
use encoding_rs_io::DecodeReaderBytes;
use indicatif::{ProgressBar, ProgressStyle};
use tallow::{Bytes, Size};
use tallow_candle::{Device, Trainer};
use tokenizers::Tokenizer;

use gpt::Config;
use weights::Weights;

// With this line tallow serves and measures the tensors on the CPU too.
#[global_allocator]
static ALLOCATOR: tallow::HostAllocator = tallow::HostAllocator::new();

/// Fine-tunes GPT-2 on a text file within a budget of memory, and prints each step's loss.
#[derive(Parser)]
struct Args {
    /// A text file
    file: PathBuf,
    /// A GPT-2 model: its name on Hugging Face, or a folder that has config.json, tokenizer.json
    /// and model.safetensors
    #[arg(long, default_value = "openai-community/gpt2")]
    model: String,
    /// The folder to make for the trained model
    #[arg(long, default_value = "finetuned")]
    output: PathBuf,
    /// The most memory for all tensors, as in 2GiB [default: what can be had]
    #[arg(long)]
    budget: Option<Size>,
    /// The rank of the adapters (LoRA), or 0 to train every weight
    #[arg(long, default_value_t = 8)]
    rank: usize,
    #[arg(long, default_value = "20")]
    steps: NonZeroUsize,
    /// Texts in a step
    #[arg(long, default_value = "8")]
    batch: NonZeroUsize,
    /// Tokens in a text
    #[arg(long, default_value = "128")]
    length: NonZeroUsize,
    /// The learning rate [default: 1e-3 for adapters, and else 5e-5]
    #[arg(long)]
    rate: Option<f64>,
    /// Train as plain candle does, for comparison
    #[arg(long, conflicts_with = "budget")]
    plain: bool,
    /// Use the CPU even if there is a GPU
    #[arg(long)]
    cpu: bool,
}

fn main() -> Result<()> {
    env_logger::init();
    let args = Args::parse();
    let (batch, length, output) = (args.batch.get(), args.length.get(), &args.output);
    ensure!(
        !output.exists(),
        "{} exists already; give another --output",
        output.display()
    );
    let file = |name| model_file(&args.model, name);
    let config: Config = serde_json::from_slice(&fs::read(file("config.json")?)?)
        .with_context(|| format!("{} is not a GPT-2 model", args.model))?;
    let most = config.n_positions;
    ensure!(length <= most, "the model takes at most {most} tokens");
    let tokens = read_tokens(&args.file, &file("tokenizer.json")?)?;
    let count = tokens.len();
    ensure!(
        count > length,
        "the file has {count} tokens, and needs more than --length"
    );

    let device = match args.cpu {
        true => Device::cpu()?,
        false => Device::cuda_if_available(0)?,
    };
    let weights = Weights::load(&file("model.safetensors")?, &config, args.rank, &device)?;
    let model = weights.model(&config, &device)?;
    let rate = args
        .rate
        .unwrap_or(if args.rank == 0 { 5e-5 } else { 1e-3 });
    let mut optimizer = AdamW::new_lr(weights.variables()?, rate)?;
    let mut trainer = Trainer::new(&device, args.budget)?;
    // A bad path is better found now than after the work.
    fs::create_dir_all(output).with_context(|| format!("cannot make {}", output.display()))?;
    fs::remove_dir(output)?;

    let style = ProgressStyle::with_template("{wide_bar} {pos}/{len} steps, {eta} left")?;
    let progress = ProgressBar::new(args.steps.get() as u64).with_style(style);
    let (mut random, start) = (fastrand::Rng::with_seed(1), Instant::now());
    device.reset_peaks();
    for number in progress.wrap_iter(1..=args.steps.get()) {
        let text = |_| &tokens[random.usize(..count - length)..][..=length];
        let texts = Vec::from_iter((0..batch).flat_map(text).copied());
        let texts = Tensor::from_vec(texts, (batch, length + 1), &device)?;
        let report = if args.plain {
            let loss = model.plain_loss(&texts)?;
            optimizer.backward_step(&loss)?;
            format!("loss {:.4}", loss.to_scalar::<f32>()?)
        } else {
            let step = trainer.step(
                batch,
                length,
                |tape, part| {
                    let loss = model.loss(tape, &texts.narrow(0, part.start, part.len())?)?;
                    Ok((loss, part.len()))
                },
                |gradients| optimizer.step(gradients),
            );
            step?.to_string()
        };
        progress.suspend(|| println!("step {number}: {report}"));
    }
    progress.finish_and_clear();
    let (peak, time) = (Bytes(device.stats().reserved.peak), start.elapsed());

    fs::create_dir(output)?;
    weights.save(&output.join("model.safetensors"))?;
    for name in ["config.json", "tokenizer.json"] {
        fs::copy(file(name)?, output.join(name))?;
    }
    eprintln!(
        "{time:.0?} and at most {peak} on {}",
        device.memory_location()
    );
    eprintln!("The model is in {}", output.display());
    Ok(())
}

fn read_tokens(file: &Path, tokenizer: &Path) -> Result<Vec<u32>> {
    let text = File::open(file).and_then(|file| io::read_to_string(DecodeReaderBytes::new(file)));
    let text = text.with_context(|| format!("cannot read {}", file.display()))?;
    let tokenizer = Tokenizer::from_file(tokenizer).map_err(Error::msg)?;
    let tokens = tokenizer.encode_fast(text, false).map_err(Error::msg)?;
    Ok(tokens.get_ids().to_vec())
}
