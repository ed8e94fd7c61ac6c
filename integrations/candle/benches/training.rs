//! The memory of training a GPT in plain candle, on a tape, and under a budget.
//!
//! ```text
//! tallow sim -- cargo bench -p tallow-candle --features cuda --bench training --profile dev
//! ```
//!
//! Each way runs in a process of its own on the simulated driver, on a card of 80 GiB.

#[path = "../../../examples/finetune/src/gpt.rs"]
mod gpt;

use std::env;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use candle_core::{DType, Tensor};
use candle_nn::{AdamW, Optimizer, VarBuilder, VarMap};
use tallow::Size;
use tallow_candle::{Device, Tape, Trainer};
use tallow_sim::{MIB, Settings, Simulation};

use gpt::{Config, Gpt};

const CONFIG: Config = Config {
    n_layer: 12,
    n_embd: 768,
    n_head: 12,
    n_positions: 512,
    vocab_size: 32_000,
};
const BATCH: usize = 8;
const STEPS: usize = 8;
/// Each way, with its budget in MiB.
const WAYS: [(&str, u64); 5] = [
    ("plain", 81_920),
    ("tape", 81_920),
    ("budget", 81_920),
    ("budget", 4300),
    ("budget", 3500),
];

fn main() -> Result<()> {
    if let [_, way, budget] = &Vec::from_iter(env::args())[..] {
        return train(way, budget.parse()?);
    }
    println!(
        "| Way | Budget, MiB | Peak, MiB | Matrix products | Kernel launches | Live, MiB | Last step |"
    );
    println!("|---|--:|--:|--:|--:|--:|---|");
    let mut plain = None;
    for (way, budget) in WAYS {
        let settings = Settings::new().contents(false);
        let simulation = Simulation::new(&settings)?;
        let mut command = Command::new(env::current_exe()?);
        let run = simulation
            .apply(command.args([way, &format!("{budget}MiB")]))
            .output()?;
        let (report, said) = (simulation.report()?, String::from_utf8_lossy(&run.stderr));
        ensure!(
            run.status.success(),
            "{way} failed with {budget} MiB: {said}"
        );
        ensure!(report.violations.is_empty(), "{way} broke a rule: {said}");

        let products = report
            .calls
            .iter()
            .filter(|(name, _)| name.to_lowercase().contains("gemm"));
        let counts = [
            products.map(|(_, count)| count).sum(),
            report.calls_of("cuLaunchKernel"),
        ];
        let [products, launches] = *plain.get_or_insert(counts);
        println!(
            "| {way} | {budget} | {} | {:.2} x | {:.2} x | {} |",
            report.peak_bytes[0] / MIB,
            counts[0] as f64 / products as f64,
            counts[1] as f64 / launches as f64,
            String::from_utf8(run.stdout)?.trim(),
        );
    }
    Ok(())
}

fn train(way: &str, budget: Size) -> Result<()> {
    let (device, variables) = (Device::new_cuda(0)?, VarMap::new());
    let weights = VarBuilder::from_varmap(&variables, DType::F32, &device);
    weights.get((CONFIG.vocab_size, CONFIG.n_embd), "lm_head.weight")?;
    let model = Gpt::load(&CONFIG, &weights, &[])?;
    let mut optimizer = AdamW::new_lr(variables.all_vars(), 1e-4)?;
    let (length, mut trainer, mut last) = (
        CONFIG.n_positions,
        Trainer::new(&device, Some(budget))?,
        None,
    );
    let texts = Tensor::zeros((BATCH, length + 1), DType::U32, &device)?;
    for _ in 0..STEPS {
        match way {
            "plain" => optimizer.backward_step(&model.plain_loss(&texts)?)?,
            "tape" => {
                let mut tape = Tape::new();
                let loss = model.loss(&mut tape, &texts)?;
                optimizer.step(&tape.backward(&loss)?)?;
            }
            _ => {
                let step = trainer.step(
                    BATCH,
                    length,
                    |tape, part| {
                        let texts = texts.narrow(0, part.start, part.len())?;
                        Ok((model.loss(tape, &texts)?, part.len()))
                    },
                    |gradients| optimizer.step(gradients),
                );
                last = Some(step.context("a step failed")?);
            }
        }
    }
    print!("{} | ", device.stats().requested.peak / MIB);
    last.inspect(|step| println!("items {:?}, {} recomputed", step.parts, step.recomputed));
    Ok(())
}
