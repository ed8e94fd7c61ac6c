//! tallow as a stranger gets it. The program is installed, the example app is copied out of the
//! checkout and takes `tallow-candle` from the same origin, and that is deleted before anything runs.

use std::path::Path;

use anyhow::ensure;
use serde_json::Value;
use xshell::cmd;

use super::origin::Origin;
use crate::project::Project;

const APP: &str = "examples/candle-app";
const PATH_DEPENDENCY: &str = r#"path = "../../integrations/candle""#;

/// Llama 2 7B has 6.74 billion weights of two bytes.
const WEIGHT_BYTES: u64 = 13_476_000_000;

pub fn run(project: &Project) -> anyhow::Result<()> {
    Origin::each(project).try_for_each(|origin| run_from(&origin?, project))
}

fn run_from(origin: &Origin, project: &Project) -> anyhow::Result<()> {
    let Project { shell, target, .. } = project;
    let scratch = shell.create_temp_dir()?;
    let tallow = origin.install(project, scratch.path())?;

    let app = scratch.path().join("app");
    copy_app(project, &app, origin)?;
    let _directory = shell.push_dir(&app);
    cmd!(shell, "cargo fetch --quiet --target=host-tuple").run()?;
    origin.vanish(project)?;

    // The preload library must have come inside the program.
    cmd!(shell, "{tallow} sim -- {tallow} run -- true").run()?;

    // A target directory that has candle in it already saves minutes.
    let builds = target.join("tallow-sim");
    cmd!(
        shell,
        "{tallow} sim --gpu 24GiB --sizes-only --report report.json"
    )
    .args([Path::new("--target-dir"), &builds])
    .args(["--", "cargo", "run", "--offline", "--features=tallow"])
    .run()?;
    check(&serde_json::from_str(&shell.read_file("report.json")?)?)?;

    let program = builds.join("debug/candle-app");
    let verdict = cmd!(shell, "{tallow} sim --gpu 8GiB --json -- {program}");
    let verdict = verdict.ignore_status().ignore_stderr().read()?;
    let outcome = &serde_json::from_str::<Value>(&verdict)?["outcome"];
    ensure!(outcome == "out_of_memory", "8 GiB is too small: {verdict}");
    Ok(())
}

fn copy_app(project: &Project, app: &Path, origin: &Origin) -> anyhow::Result<()> {
    let shell = &project.shell;
    cmd!(shell, "cp -R {APP} {app}").run()?;
    let manifest = shell.read_file(app.join("Cargo.toml"))?;
    ensure!(manifest.contains(PATH_DEPENDENCY), "{APP} has changed");
    let manifest = manifest.replace(PATH_DEPENDENCY, &origin.dependency());
    // With the checkout's versions and profile, candle need not be compiled again.
    let manifest = manifest + "\n[profile.dev]\ndebug = false\n";
    let manifest = manifest + &origin.patches(&["tallow", "tallow-candle"]);
    shell.write_file(app.join("Cargo.toml"), manifest)?;
    Ok(shell.copy_file("Cargo.lock", app)?)
}

fn check(report: &Value) -> anyhow::Result<()> {
    let calls = |name| report["calls"][name].as_u64().unwrap_or(0);
    let peak = report["peak_bytes"][0].as_u64();
    ensure!(
        peak > Some(WEIGHT_BYTES),
        "the model never loaded: {report}"
    );
    ensure!(calls("cuLaunchKernel") > 0, "the model never ran: {report}");
    ensure!(
        calls("cuMemAllocAsync") == 0,
        "tensors came from the driver: {report}"
    );
    ensure!(
        report["violations"].as_array().is_some_and(Vec::is_empty)
            && report["unknown_launches"] == 0,
        "the run was not clean: {report}"
    );
    let largest = &report["owners_at_peak"][0][0];
    ensure!(
        largest["name"] == "weights" && largest["bytes"].as_u64() >= Some(WEIGHT_BYTES),
        "the weights are not the largest owner: {report}"
    );
    Ok(())
}
