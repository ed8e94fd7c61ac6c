//! `cargo xtask lint`.

use clap::ValueEnum;
use xshell::{Cmd, cmd};

use crate::project::{Project, core_packages, step};

/// Run rustfmt, clippy and rustdoc, with warnings denied
#[derive(clap::Args)]
pub struct Args {
    /// What to check [default: everything]
    parts: Vec<Part>,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
enum Part {
    /// The layout of all Rust code
    Format,
    /// Every package that depends on no framework
    Core,
}

pub fn run(args: &Args, project: &Project) -> anyhow::Result<()> {
    let shell = &project.shell;
    let parts = match args.parts.as_slice() {
        [] => Part::value_variants(),
        chosen => chosen,
    };
    for part in parts {
        step(&format!("lint {part:?}"), || match part {
            Part::Format => Ok(cmd!(shell, "cargo fmt --all --check").run()?),
            Part::Core => {
                clippy(shell.cmd("cargo"), &core_packages())?;
                rustdoc(shell.cmd("cargo"), &core_packages())
            }
        })?;
    }
    Ok(())
}

fn clippy(cargo: Cmd, selection: &[String]) -> anyhow::Result<()> {
    let clippy = cargo.args(["clippy", "--all-targets"]).args(selection);
    Ok(clippy.args(["--", "--deny=warnings"]).run()?)
}

fn rustdoc(cargo: Cmd, selection: &[String]) -> anyhow::Result<()> {
    let doc = cargo.args(["doc", "--no-deps"]).args(selection);
    Ok(doc.env("RUSTDOCFLAGS", "--deny=warnings").run()?)
}
