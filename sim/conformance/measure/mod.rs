//! Measures a card: what calls cost, which of them stall, and what memory libraries take.

mod calls;
mod memory;
mod pages;

use std::time::Instant;

use tallow_sim::Code;

use crate::Result;
use crate::lab::Lab;

pub fn run() -> Result<()> {
    let lab = Lab::open()?;
    println!("Measured on: {}", lab.describe()?);
    // Memory comes first, while nothing has been launched or loaded.
    memory::charges(&lab)?;
    pages::costs(&lab)?;
    pages::ranges(&lab)?;
    pages::stalls(&lab)?;
    calls::costs(&lab)?;
    memory::exhaustion(&lab)?;
    Ok(())
}

/// Starts a Markdown table.
fn table(title: &str, columns: &[&str]) {
    println!(
        "\n{title}\n\n| {} |\n|{}",
        columns.join(" | "),
        "---|".repeat(columns.len())
    );
}

/// The microseconds that `call` takes, with its result.
fn timed<T>(call: impl FnOnce() -> std::result::Result<T, Code>) -> Result<(f64, T)> {
    let start = Instant::now();
    let value = call()?;
    Ok((start.elapsed().as_secs_f64() * 1e6, value))
}

/// The median microseconds of `call` over `items`.
fn median<I, T>(
    items: impl IntoIterator<Item = I>,
    mut call: impl FnMut(I) -> std::result::Result<T, Code>,
) -> Result<f64> {
    let times = items.into_iter().map(|item| Ok(timed(|| call(item))?.0));
    let mut times = times.collect::<Result<Vec<_>>>()?;
    times.sort_by(f64::total_cmp);
    Ok(times[times.len() / 2])
}
