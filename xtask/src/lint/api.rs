//! Compares the API with what the manual showed at the baseline commit, by cargo-semver-checks.
//!
//! Left to itself, that tool would build candle and Burn twice more. So it is handed rustdoc's
//! output, made from the dependencies that the other lints have built.

use std::path::{Path, PathBuf};

use xshell::cmd;

use super::manual::Manual;
use crate::project::Project;

/// Every later commit must keep the API that the manual of this one shows.
const BASELINE: &str = "d8dc296bf0fbe07db9c14525e69edd6fd71d4303";
const CHECKER_VERSION: &str = "0.51.0";

/// Each library, with the features that it takes to show all of its API.
const LIBRARIES: [(&str, &[&str]); 4] = [
    ("tallow", &["--features=metrics,serde,spill"]),
    ("tallow-sim", &[]),
    ("tallow-candle", &["--features=cuda"]),
    ("tallow-burn", &[]),
];

pub fn check(project: &Project) -> anyhow::Result<()> {
    let shell = &project.shell;
    if !fetch_baseline(project) {
        eprintln!("SKIPPED: this copy's history lacks the baseline, {BASELINE}");
        return Ok(());
    }
    let folder = project.target.join("api");
    let baseline = folder.join("baseline");
    shell.remove_path(&folder)?;
    shell.create_dir(&baseline)?;
    unpack_baseline(project, &baseline)?;
    let manual = Manual::read(shell, &baseline)?;
    let checker = install_checker(project)?;
    for (package, features) in LIBRARIES {
        let [old, new] = ["old", "new"].map(|side| folder.join(format!("{package}.{side}.json")));
        describe(project, Some(&baseline), package, features, &old)?;
        let mut api = serde_json::from_str(&shell.read_file(&old)?)?;
        manual.hide_the_rest(&mut api)?;
        shell.write_file(&old, api.to_string())?;
        describe(project, None, package, features, &new)?;
        cmd!(shell, "{checker} semver-checks --release-type=minor")
            .args([Path::new("--baseline-rustdoc"), &old])
            .args([Path::new("--current-rustdoc"), &new])
            .run()?;
    }
    Ok(())
}

/// Says whether it is there now. A source archive has no history to fetch.
fn fetch_baseline(project: &Project) -> bool {
    let shell = &project.shell;
    let is_known = || cmd!(shell, "git cat-file -e {BASELINE}").run().is_ok();
    is_known() || (cmd!(shell, "git fetch --unshallow").run().is_ok() && is_known())
}

fn unpack_baseline(project: &Project, folder: &Path) -> anyhow::Result<()> {
    let shell = &project.shell;
    let archive = folder.with_extension("tar");
    cmd!(shell, "git archive --output={archive} {BASELINE}").run()?;
    Ok(cmd!(shell, "tar -xmf {archive} -C {folder}").run()?)
}

/// It takes minutes to build, so it is kept outside the checkout.
fn install_checker(project: &Project) -> anyhow::Result<PathBuf> {
    let root = tallow_sim::cache_directory()?.join(format!("semver-checks-{CHECKER_VERSION}"));
    let checker = root.join("bin/cargo-semver-checks");
    if !checker.exists() {
        cmd!(
            project.shell,
            "cargo install --locked --debug --root {root}"
        )
        .arg("--config=profile.dev.debug=false")
        .arg(r#"--config=profile.dev.package."*".opt-level=0"#)
        .arg("cargo-semver-checks")
        .arg(format!("--version={CHECKER_VERSION}"))
        .run()?;
    }
    Ok(checker)
}

/// Writes the API of `package`, in the `baseline` or else in the checkout, to `json`.
fn describe(
    project: &Project,
    baseline: Option<&Path>,
    package: &str,
    features: &[&str],
    json: &Path,
) -> anyhow::Result<()> {
    let shell = &project.shell;
    let builds = project.target.join("tallow-sim");
    let rustdoc = shell.current_dir().join("xtask/src/lint/rustdoc-json.sh");
    let mut doc = (project.simulated_cargo()?.env("RUSTDOC", rustdoc))
        .args(["doc", "--quiet", "--lib", "--no-deps", "--package", package])
        .args(features);
    if let Some(baseline) = baseline {
        // A wrapper is part of a build's name. Without one, cargo would take the two trees for one.
        doc = doc.env("RUSTC_WORKSPACE_WRAPPER", "env");
        doc = doc.arg("--manifest-path").arg(baseline.join("Cargo.toml"));
    }
    shell.remove_path(builds.join("doc"))?;
    doc.run()?;
    let written = format!("doc/{}.json", package.replace('-', "_"));
    Ok(shell.copy_file(builds.join(written), json)?)
}
