//! The checkout, and the groups in which its packages are built.

use std::env;
use std::path::Path;
use std::time::Instant;

use anyhow::Context;
use xshell::Shell;

/// Selects every package that depends on no framework, with all its features.
pub fn core_packages() -> Vec<String> {
    vec!["--workspace".to_owned(), "--all-features".to_owned()]
}

pub struct Project {
    /// Its working directory is the root of the checkout.
    pub shell: Shell,
}

impl Project {
    pub fn open() -> anyhow::Result<Self> {
        let shell = Shell::new()?;
        let xtask = env::var_os("CARGO_MANIFEST_DIR").context("run this as `cargo xtask`")?;
        shell.change_dir(Path::new(&xtask).parent().context("xtask has no parent")?);
        Ok(Self { shell })
    }
}

/// Runs `work` under a heading, and says how long it took.
pub fn step(title: &str, work: impl FnOnce() -> anyhow::Result<()>) -> anyhow::Result<()> {
    eprintln!("\n=== {title}");
    let start = Instant::now();
    work().with_context(|| format!("failed: {title}"))?;
    eprintln!("=== {title}: passed in {} s", start.elapsed().as_secs());
    Ok(())
}
