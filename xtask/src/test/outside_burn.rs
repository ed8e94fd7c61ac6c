//! A Burn program as a stranger starts it: one manifest and the sources, outside the checkout, with
//! `tallow-burn` from each origin. It has no build script, cargo configuration or lockfile.

use std::path::Path;

use anyhow::ensure;
use xshell::cmd;

use super::origin::Origin;
use crate::project::Project;
use crate::report::Report;

const SOURCES: &str = "integrations/burn/examples/transformer";

const MANIFEST: &str = r#"
[package]
name = "burn-app"
edition = "2024"

[dependencies]
anyhow = "1"
burn = { version = "0.22", default-features = false, features = [
    "std", "cuda", "optim", "autodiff", "fusion", "autotune",
] }
clap = { version = "4", features = ["derive"] }
env_logger = { version = "0.11", default-features = false, features = ["auto-color"] }
tallow-burn = { ORIGIN, features = ["cuda"] }

# With the features and profile of the checkout's tests, Burn need not be compiled again.
fastrand = "2"
[profile.dev]
debug = false
"#;

pub fn run(project: &Project) -> anyhow::Result<()> {
    Origin::each(project).try_for_each(|origin| run_from(&origin?, project))
}

fn run_from(origin: &Origin, project: &Project) -> anyhow::Result<()> {
    let Project { shell, target, .. } = project;
    let sim = project.sim()?;
    let scratch = shell.create_temp_dir()?;
    let app = scratch.path();
    cmd!(shell, "cp -R {SOURCES} {app}/src").run()?;
    let manifest = MANIFEST.replace("ORIGIN", &origin.dependency())
        + &origin.patches(&["tallow", "tallow-burn"]);
    shell.write_file(app.join("Cargo.toml"), manifest)?;

    // Offline, cargo prefers the versions that it has, which are then those of the checkout.
    shell.copy_file("Cargo.lock", app)?;
    let _directory = shell.push_dir(app);
    cmd!(shell, "cargo fetch --quiet --target=host-tuple").run()?;
    shell.remove_path("Cargo.lock")?;

    let sim = sim.args([Path::new("--target-dir"), &target.join("tallow-sim")]);
    let command = "cargo run --offline -- --small --steps=2".split(' ');
    let (report, _) = Report::of(sim.arg("--sizes-only"), command)?;
    ensure!(report.calls("cuLaunchKernel") > 0, "the model never ran");
    ensure!(report.allocations() == 0, "tensors came from the driver");
    Ok(())
}
