//! `cargo xtask test`.

use clap::ValueEnum;
use xshell::cmd;

use crate::project::{Project, core_packages, step};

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
}

pub fn run(args: &Args, project: &Project) -> anyhow::Result<()> {
    let shell = &project.shell;
    let parts = match args.parts.as_slice() {
        [] => Part::value_variants(),
        chosen => chosen,
    };
    for part in parts {
        step(&format!("test {part:?}"), || match part {
            Part::Core => Ok(cmd!(shell, "cargo test").args(core_packages()).run()?),
        })?;
    }
    Ok(())
}
