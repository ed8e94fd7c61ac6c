//! `cargo xtask test`.

mod origin;
mod outside;
mod outside_burn;

use clap::ValueEnum;
use xshell::cmd;

use crate::project::{BURN, CANDLE, Framework, Project, core_packages, each_part};

/// Run the tests, on the simulated driver
#[derive(clap::Args)]
pub struct Args {
    /// What to test [default: everything]
    parts: Vec<Part>,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
enum Part {
    /// Every package that depends on no framework
    Core,
    /// The pool's locking, under a model checker
    Model,
    /// The candle integration, with and without CUDA
    Candle,
    /// The Burn integration
    Burn,
    /// A crate outside the checkout, with tallow and its program taken from a git URL, and from packages
    Outside,
    /// The same for Burn, with no build script, cargo configuration or lockfile
    OutsideBurn,
}

pub fn run(args: &Args, project: &Project) -> anyhow::Result<()> {
    let shell = &project.shell;
    each_part("test", &args.parts, |part| match part {
        Part::Core => Ok(cmd!(shell, "cargo test").args(core_packages()).run()?),
        Part::Model => {
            let test = cmd!(shell, "cargo test --package=tallow --lib ::model::");
            let test = test.env("CARGO_TARGET_DIR", project.target.join("model"));
            Ok(test.env("RUSTFLAGS", "--cfg shuttle").run()?)
        }
        Part::Candle => {
            framework(&CANDLE, project)?;
            let test = project.simulated_cargo()?.args(["test", "--lib"]);
            Ok(test.args(CANDLE.without_cuda()).run()?)
        }
        Part::Burn => framework(&BURN, project),
        Part::Outside => outside::run(project),
        Part::OutsideBurn => outside_burn::run(project),
    })
}

fn framework(framework: &Framework, project: &Project) -> anyhow::Result<()> {
    let test = project.simulated_cargo()?.arg("test");
    Ok(test.args(framework.with_cuda()).run()?)
}
