//! Finds a model's files in a folder, or downloads them from Hugging Face once.

use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{env, fs, io};

use anyhow::{Context, Result, ensure};
use indicatif::{ProgressBar, ProgressStyle};
use tempfile::NamedTempFile;

const HUB: &str = "https://huggingface.co";
/// A mirror may be silent while it fetches a large file itself.
const TIMEOUT: Duration = Duration::from_secs(300);

/// One file of a model that is given as a folder, or as the name of a public one on Hugging Face.
pub fn model_file(model: &str, name: &str) -> Result<PathBuf> {
    if Path::new(model).is_dir() {
        let file = Path::new(model).join(name);
        ensure!(file.is_file(), "the folder {model} has no {name}");
        return Ok(file);
    }
    ensure!(is_hub_name(model), "there is no folder {model}");
    let folder = cache()?.join(model);
    let file = folder.join(name);
    if !file.is_file() {
        let hub = env::var("HF_ENDPOINT").unwrap_or_else(|_| HUB.to_owned());
        let url = format!("{}/{model}/resolve/main/{name}", hub.trim_end_matches('/'));
        download(&url, &folder, name)
            .with_context(|| format!("{model} is no folder, and its {name} did not download"))?;
    }
    Ok(file)
}

/// `OWNER/MODEL` or `MODEL`.
fn is_hub_name(model: &str) -> bool {
    let is_word = |part: &str| {
        let is_allowed = |c: char| c.is_ascii_alphanumeric() || "-_.".contains(c);
        part.starts_with(char::is_alphanumeric) && part.chars().all(is_allowed)
    };
    model.splitn(2, '/').all(is_word)
}

fn cache() -> Result<PathBuf> {
    let chosen = env::var_os("XDG_CACHE_HOME").filter(|folder| !folder.is_empty());
    let root = chosen
        .map(PathBuf::from)
        .or_else(|| Some(env::home_dir()?.join(".cache")));
    Ok(root
        .context("there is no home folder to keep models in")?
        .join("tallow/models"))
}

/// The file gets its name only when it is whole.
fn download(url: &str, folder: &Path, name: &str) -> Result<()> {
    let response = ureq::builder()
        .timeout_read(TIMEOUT)
        .build()
        .get(url)
        .call()?;
    let length = response
        .header("content-length")
        .and_then(|length| length.parse().ok());
    let style = ProgressStyle::with_template("{msg} {wide_bar} {bytes}/{total_bytes}")?;
    let progress = length.map_or_else(ProgressBar::hidden, ProgressBar::new);
    let progress = progress.with_style(style).with_message(name.to_owned());

    fs::create_dir_all(folder)?;
    let mut partial = NamedTempFile::new_in(folder)?;
    io::copy(
        &mut progress.wrap_read(response.into_reader()),
        &mut partial,
    )?;
    partial.persist(folder.join(name))?;
    Ok(())
}
