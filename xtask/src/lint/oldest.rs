//! Compiles the core against the oldest version of each dependency that its manifest allows.
//!
//! A server's lockfile may hold any of them back, and the checkout's own has only the newest.

use anyhow::Context;
use serde_json::Value;
use xshell::cmd;

use crate::project::Project;

pub fn check(project: &Project) -> anyhow::Result<()> {
    let shell = &project.shell;
    let metadata = cmd!(shell, "cargo metadata --no-deps --format-version=1").read()?;
    let metadata: Value = serde_json::from_str(&metadata)?;
    let mut packages = metadata["packages"].as_array().into_iter().flatten();
    let core = packages.find(|package| package["name"] == "tallow");
    let core = core.context("cargo named no package tallow")?;

    let mut manifest = format!(
        r#"package = {{ name = "oldest", edition = "2024" }}
[workspace]
[dependencies]
tallow = {{ path = {:?}, features = ["metrics", "serde", "spill"] }}
"#,
        shell.current_dir()
    );
    let dependencies = core["dependencies"].as_array().into_iter().flatten();
    for dependency in dependencies.filter(|dependency| dependency["kind"].is_null()) {
        let (name, requirement) = (&dependency["name"], dependency["req"].as_str());
        let pin = requirement.and_then(exactly_the_oldest);
        let pin = pin.with_context(|| format!("give {name} a version of three numbers"))?;
        manifest += &format!("{name} = {{ version = {pin:?}, default-features = false }}\n");
    }
    let folder = project.target.join("oldest");
    shell.write_file(folder.join("Cargo.toml"), manifest)?;
    shell.write_file(folder.join("src/lib.rs"), "")?;
    // All other crates stay at the checkout's versions, so a new release cannot fail this.
    shell.copy_file("Cargo.lock", &folder)?;
    let _directory = shell.push_dir(&folder);
    // Old macros write code that a new compiler warns of.
    let check = cmd!(shell, "cargo check --quiet").env("RUSTFLAGS", "--cap-lints=allow");
    Ok(check.run()?)
}

fn exactly_the_oldest(requirement: &str) -> Option<String> {
    let version = requirement.strip_prefix('^')?;
    (version.split('.').count() == 3).then(|| format!("={version}"))
}
