//! The results, as a Markdown table.

use std::time::Duration;

use clap::ValueEnum;

use crate::measure::{Allocator, Measurement};
use crate::workloads::Model;

pub fn print_heading(card: &str) {
    println!("On {card}. Rates and load times are medians of the rounds.\n");
    println!(
        "| Model | Allocator | Tokens a second (range) | 99th-percentile step, ms \
         | Peak reserved, MiB | Load, ms | Pages moved | Worst stall, ms |"
    );
    println!("|---|---|--:|--:|--:|--:|--:|--:|");
}

pub fn print_rows(model: Model, runs: &[Measurement]) {
    for &allocator in Allocator::value_variants() {
        let runs = || runs.iter().filter(|run| run.allocator == allocator);
        let rates = Sample::of(runs().map(tokens_a_second));
        let steps = Sample::of(runs().flat_map(|run| &run.steps).map(milliseconds));
        let loads = Sample::of(runs().map(|run| milliseconds(&run.load)));
        let peak = runs().map(|run| run.peak_reserved).max().unwrap_or(0);

        let misses = || runs().filter_map(|run| run.misses);
        let moved = misses().map(|misses| misses.pages_moved).max();
        let stall = misses().map(|misses| misses.worst_stall).max();
        println!(
            "| {model:?} | {allocator:?} | {:.1} ({:.1}-{:.1}) | {:.2} | {} | {:.0} | {} | {} |",
            rates.quantile(0.5),
            rates.quantile(0.0),
            rates.quantile(1.0),
            steps.quantile(0.99),
            peak >> 20,
            loads.quantile(0.5),
            moved.map_or(String::new(), |pages| pages.to_string()),
            stall.map_or(String::new(), |time| format!("{:.2}", milliseconds(&time))),
        );
    }
}

fn tokens_a_second(run: &Measurement) -> f64 {
    run.tokens as f64 / run.steps.iter().sum::<Duration>().as_secs_f64()
}

fn milliseconds(time: &Duration) -> f64 {
    time.as_secs_f64() * 1e3
}

/// At least one value, in ascending order.
struct Sample(Vec<f64>);

impl Sample {
    fn of(values: impl Iterator<Item = f64>) -> Self {
        let mut values: Vec<_> = values.collect();
        values.sort_by(f64::total_cmp);
        Self(values)
    }

    /// By nearest rank.
    fn quantile(&self, share: f64) -> f64 {
        let rank = (share * self.0.len() as f64).ceil() as usize;
        self.0[rank.saturating_sub(1)]
    }
}
