//! Embeds the lines of a text file, on a GPU if there is one and else on the CPU.

use std::io::{self, BufWriter, Write};
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::Parser;
use embed::Embedder;
use indicatif::{ProgressBar, ProgressStyle};
use tallow_candle::Device;

// With this line tallow serves the tensors on the CPU too.
#[global_allocator]
static ALLOCATOR: tallow::HostAllocator = tallow::HostAllocator::new();

/// Prints {"line": NUMBER, "embedding": [...]} for each line of a text file that is not blank.
#[derive(Parser)]
struct Args {
    /// A text file in UTF-8
    file: PathBuf,
    /// A BERT model: its name on Hugging Face, or a folder that has config.json, tokenizer.json
    /// and model.safetensors
    #[arg(long, default_value = embed::MINILM)]
    model: String,
    /// Lines to embed at once
    #[arg(long, default_value = "32")]
    batch: NonZeroUsize,
    /// Use the CPU even if there is a GPU
    #[arg(long)]
    cpu: bool,
}

fn main() -> ExitCode {
    env_logger::init();
    match run(&Args::parse()) {
        Err(error) if !is_closed_pipe(&error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
        _ => ExitCode::SUCCESS,
    }
}

fn run(args: &Args) -> Result<()> {
    let text = read_text(&args.file)?;
    let lines = (1usize..).zip(text.lines());
    let lines: Vec<_> = lines.filter(|(_, line)| !line.trim().is_empty()).collect();

    let device = if args.cpu {
        Device::cpu()?
    } else {
        Device::cuda_if_available(0)?
    };
    let embedder = Embedder::load(&args.model, &device)?;

    let style = ProgressStyle::with_template("{wide_bar} {pos}/{len} lines, {eta} left")?;
    let progress = ProgressBar::new(lines.len() as u64).with_style(style);
    let mut output = BufWriter::new(io::stdout().lock());
    for batch in lines.chunks(args.batch.get()) {
        let (numbers, texts): (Vec<_>, Vec<_>) = batch.iter().copied().unzip();
        let rows = embedder.embed(&texts)?.to_vec2::<f32>()?;
        progress.suspend(|| {
            for (number, row) in numbers.iter().zip(&rows) {
                let row = serde_json::to_string(row)?;
                writeln!(output, r#"{{"line":{number},"embedding":{row}}}"#)?;
            }
            output.flush()
        })?;
        progress.inc(batch.len() as u64);
    }
    progress.finish_and_clear();

    eprintln!("{} lines on {}", lines.len(), device.memory_location());
    eprintln!("{}", device.stats());
    Ok(())
}

fn read_text(file: &Path) -> Result<String> {
    let text = std::fs::read_to_string(file);
    let text = text.with_context(|| format!("cannot read {}", file.display()))?;
    Ok(text.trim_start_matches('\u{feff}').to_owned())
}

fn is_closed_pipe(error: &anyhow::Error) -> bool {
    let kind = error.downcast_ref().map(io::Error::kind);
    kind == Some(io::ErrorKind::BrokenPipe)
}
