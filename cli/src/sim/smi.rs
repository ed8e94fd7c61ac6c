//! The stand-in for `nvidia-smi`, which describes the simulated cards.

use anyhow::{Context, bail, ensure};
use clap::Parser;
use tallow_sim::{MIB, Settings};

#[derive(Parser)]
#[command(name = "nvidia-smi")]
struct Arguments {
    #[arg(long, value_delimiter = ',')]
    query_gpu: Vec<String>,
    #[arg(long, value_delimiter = ',')]
    format: Vec<String>,
    #[arg(short, long, value_delimiter = ',')]
    id: Vec<usize>,
    #[arg(short = 'L', long)]
    list_gpus: bool,
}

/// What `nvidia-smi` would print for `arguments`.
pub fn run(arguments: &[String]) -> anyhow::Result<String> {
    let words = ["nvidia-smi"]
        .into_iter()
        .chain(arguments.iter().map(String::as_str));
    let arguments = Arguments::try_parse_from(words)
        .context("the stand-in nvidia-smi of `tallow sim` knows only --query-gpu and -L")?;
    let settings = Settings::from_env().map_err(anyhow::Error::msg)?;
    let count = settings.card_sizes().len();
    let cards = match arguments.id.is_empty() {
        true => (0..count).collect(),
        false => arguments.id,
    };
    ensure!(
        cards.iter().all(|&card| card < count),
        "No devices were found"
    );

    let has = |format| arguments.format.iter().any(|own| own.trim() == format);
    let mut lines = Vec::new();
    if arguments.query_gpu.is_empty() && !arguments.list_gpus {
        lines.push(format!(
            "Driver Version: {}  CUDA Version: 13.0",
            Settings::DRIVER_RELEASE
        ));
    } else if !arguments.list_gpus && !has("noheader") {
        let heading = |key: &String| match key.starts_with("memory.") {
            true => format!("{key} [MiB]"),
            false => key.clone(),
        };
        lines.push(Vec::from_iter(arguments.query_gpu.iter().map(heading)).join(", "));
    }
    for card in cards {
        let get = |key: &str| value(&settings, card, key.trim(), !has("nounits"));
        lines.push(if !arguments.query_gpu.is_empty() {
            let values = arguments.query_gpu.iter().map(|key| get(key));
            values.collect::<anyhow::Result<Vec<_>>>()?.join(", ")
        } else if arguments.list_gpus {
            format!("GPU {card}: {} (UUID: {})", get("name")?, get("uuid")?)
        } else {
            let (used, total) = (get("memory.used")?, get("memory.total")?);
            format!("GPU {card}: {}, {used} of {total} used", get("name")?)
        });
    }
    Ok(lines.join("\n"))
}

fn value(settings: &Settings, card: usize, key: &str, has_unit: bool) -> anyhow::Result<String> {
    let size = |bytes: u64| format!("{}{}", bytes / MIB, if has_unit { " MiB" } else { "" });
    let (total, capability) = (settings.card_sizes()[card], settings.capability_of(card));
    Ok(match key {
        "index" => card.to_string(),
        "count" => settings.card_sizes().len().to_string(),
        "name" | "gpu_name" => settings.name_of(card),
        "uuid" | "gpu_uuid" => Settings::uuid_text(card),
        "pci.bus_id" | "gpu_bus_id" => format!("00000000:{:02X}:00.0", card + 1),
        "compute_cap" => format!("{}.{}", capability / 10, capability % 10),
        "driver_version" => Settings::DRIVER_RELEASE.to_owned(),
        "memory.total" => size(total),
        "memory.used" => size(settings.held_by_others(card)?),
        "memory.free" => size(total.saturating_sub(settings.held_by_others(card)?)),
        _ if key.starts_with(|first: char| first.is_ascii_lowercase()) => "[N/A]".to_owned(),
        _ => bail!("Field {key:?} is not a valid field to query."),
    })
}
