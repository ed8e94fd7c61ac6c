//! `cargo xtask lint`.

mod api;
mod cycles;
mod imports;
mod layers;
mod manual;
mod oldest;

use clap::ValueEnum;
use xshell::{Cmd, cmd};

use crate::project::{BURN, CANDLE, Framework, ON_DEMAND, Project, core_packages, each_part};

/// Run rustfmt, clippy, rustdoc, ruff, mypy and cargo-semver-checks, with warnings denied
#[derive(clap::Args)]
pub struct Args {
    /// What to check [default: everything]
    parts: Vec<Part>,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
enum Part {
    /// The layout of all Rust code
    Format,
    /// That the core's modules import one way, and no files import each other
    Layers,
    /// Every package that depends on no framework
    Core,
    /// That the core compiles with the oldest dependencies that it allows
    Oldest,
    /// The candle integration, with and without CUDA
    Candle,
    /// The Burn integration, with and without CUDA
    Burn,
    /// The programs that download models
    OnDemand,
    /// The Python of the tests and benchmarks. Needs pip
    Python,
    /// That what the manual showed at the baseline commit still compiles
    Api,
}

pub fn run(args: &Args, project: &Project) -> anyhow::Result<()> {
    let shell = &project.shell;
    each_part("lint", &args.parts, |part| match part {
        Part::Format => Ok(cmd!(shell, "cargo fmt --all --check").run()?),
        Part::Core => {
            clippy(shell.cmd("cargo"), &core_packages())?;
            rustdoc(shell.cmd("cargo"), &core_packages())
        }
        Part::Oldest => oldest::check(project),
        Part::Candle => framework(&CANDLE, project),
        Part::Burn => burn(project),
        Part::Layers => layers::check(project).and_then(|()| cycles::check(project)),
        Part::Api => api::check(project),
        Part::Python => python(project),
        Part::OnDemand => {
            let selection: Vec<_> = ON_DEMAND
                .iter()
                .map(|name| format!("--package={name}"))
                .collect();
            clippy(project.simulated_cargo()?, &selection)
        }
    })
}

fn framework(framework: &Framework, project: &Project) -> anyhow::Result<()> {
    clippy(project.simulated_cargo()?, &framework.without_cuda())?;
    clippy(project.simulated_cargo()?, &framework.with_cuda())?;
    rustdoc(project.simulated_cargo()?, &framework.with_cuda())
}

/// Checking Burn with CUDA takes almost as long as building it, and the tests need the build. So
/// clippy takes the compiler's place in that build. The documented items are the same without CUDA.
fn burn(project: &Project) -> anyhow::Result<()> {
    let build = project.simulated_cargo()?.args(["build", "--all-targets"]);
    build
        .args(BURN.with_cuda())
        .env("RUSTC_WORKSPACE_WRAPPER", "clippy-driver")
        .env("CLIPPY_ARGS", "--deny=warnings")
        .run()?;
    let clippy = project.simulated_cargo()?.arg("clippy");
    let clippy = clippy.args(BURN.without_cuda());
    clippy.args(["--", "--deny=warnings"]).run()?;
    rustdoc(project.simulated_cargo()?, &BURN.without_cuda())
}

fn python(project: &Project) -> anyhow::Result<()> {
    let (shell, folder) = (&project.shell, project.target.join("python"));
    if !shell.path_exists(folder.join("bin/mypy")) {
        let tools = ["ruff==0.17.8", "mypy==2.5.0"];
        cmd!(
            shell,
            "python3 -m pip install --quiet --target {folder} {tools...}"
        )
        .run()?;
    }
    cmd!(shell, "{folder}/bin/ruff check --no-cache tests benches").run()?;
    // PyTorch is too large to install for its types.
    let mypy = cmd!(
        shell,
        "python3 -m mypy --disallow-untyped-defs --ignore-missing-imports --cache-dir=/dev/null benches/peers"
    );
    Ok(mypy.env("PYTHONPATH", folder).run()?)
}

fn clippy(cargo: Cmd, selection: &[String]) -> anyhow::Result<()> {
    let clippy = cargo.args(["clippy", "--all-targets"]).args(selection);
    Ok(clippy.args(["--", "--deny=warnings"]).run()?)
}

fn rustdoc(cargo: Cmd, selection: &[String]) -> anyhow::Result<()> {
    let doc = cargo.args(["doc", "--no-deps"]).args(selection);
    Ok(doc.env("RUSTDOCFLAGS", "--deny=warnings").run()?)
}
