//! The checkout, and the groups in which its packages are built.

use std::cell::OnceCell;
use std::env;
use std::fmt::Debug;
use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::Context;
use clap::ValueEnum;
use serde_json::Value;
use xshell::{Cmd, Shell, cmd};

/// Packages that are built together, under `tallow sim`. Each framework is a group of its own,
/// because their CUDA features cannot be switched on in one build.
pub struct Framework {
    pub packages: &'static [&'static str],
    pub cuda_features: &'static str,
}

pub const CANDLE: Framework = Framework {
    packages: &["tallow-candle", "candle-app"],
    cuda_features: "tallow-candle/cuda,candle-app/tallow",
};

pub const BURN: Framework = Framework {
    packages: &["tallow-burn"],
    cuda_features: "tallow-burn/cuda",
};

const FRAMEWORKS: &[Framework] = &[CANDLE, BURN];

/// They need a build of candle of their own, and most download models, so CI only lints them.
pub const ON_DEMAND: &[&str] = &["embed", "finetune", "leak", "cpu-bench"];

impl Framework {
    pub fn without_cuda(&self) -> Vec<String> {
        let packages = self.packages.iter();
        packages.map(|name| format!("--package={name}")).collect()
    }

    pub fn with_cuda(&self) -> Vec<String> {
        let mut selection = self.without_cuda();
        selection.push(format!("--features={}", self.cuda_features));
        selection
    }
}

/// Selects every package that depends on no framework, with all its features.
pub fn core_packages() -> Vec<String> {
    let excluded = FRAMEWORKS.iter().flat_map(|framework| framework.packages);
    let mut selection = vec!["--workspace".to_owned(), "--all-features".to_owned()];
    selection.extend(
        excluded
            .chain(ON_DEMAND)
            .map(|name| format!("--exclude={name}")),
    );
    selection
}

pub struct Project {
    /// Its working directory is the root of the checkout.
    pub shell: Shell,
    pub target: PathBuf,
    program: OnceCell<PathBuf>,
}

impl Project {
    pub fn open() -> anyhow::Result<Self> {
        let shell = Shell::new()?;
        let xtask = env::var_os("CARGO_MANIFEST_DIR").context("run this as `cargo xtask`")?;
        shell.change_dir(Path::new(&xtask).parent().context("xtask has no parent")?);
        let metadata = cmd!(shell, "cargo metadata --no-deps --format-version=1").read()?;
        let metadata: Value = serde_json::from_str(&metadata)?;
        let target = metadata["target_directory"].as_str();
        let target = target.context("cargo named no target directory")?.into();
        Ok(Self {
            shell,
            target,
            program: OnceCell::new(),
        })
    }

    /// The `tallow` program, which is built if need be.
    pub fn program(&self) -> anyhow::Result<&Path> {
        Ok(match self.program.get() {
            Some(program) => program,
            None => {
                let build = cmd!(self.shell, "cargo build --package=tallow-cli");
                let built = executable(build, "tallow")?;
                self.program.get_or_init(|| built)
            }
        })
    }

    /// Starts a `tallow sim` command line.
    pub fn sim(&self) -> anyhow::Result<Cmd<'_>> {
        Ok(self.shell.cmd(self.program()?).arg("sim"))
    }

    /// Starts a cargo command line that builds and runs without a CUDA toolkit.
    pub fn simulated_cargo(&self) -> anyhow::Result<Cmd<'_>> {
        Ok(self.sim()?.args(["--no-owners", "--", "cargo"]))
    }
}

/// Runs a cargo command that builds, and returns the program that it made for the target `name`.
pub fn executable(build: Cmd, name: &str) -> anyhow::Result<PathBuf> {
    let messages = build.arg("--message-format=json-render-diagnostics");
    let messages = messages.read()?;
    let mut messages = messages.lines().flat_map(serde_json::from_str::<Value>);
    let path = messages.find_map(|message| {
        let path = message["executable"].as_str()?;
        (message["target"]["name"] == name).then(|| PathBuf::from(path))
    });
    path.with_context(|| format!("cargo built no program named {name}"))
}

/// Runs `work` as a [`step`] for each of the `chosen` parts, or for all if there are none.
pub fn each_part<Part: ValueEnum + Debug>(
    task: &str,
    chosen: &[Part],
    work: impl Fn(&Part) -> anyhow::Result<()>,
) -> anyhow::Result<()> {
    let parts = match chosen {
        [] => Part::value_variants(),
        chosen => chosen,
    };
    (parts.iter()).try_for_each(|part| step(&format!("{task} {part:?}"), || work(part)))
}

/// Runs `work` under a heading, and says how long it took.
pub fn step(title: &str, work: impl FnOnce() -> anyhow::Result<()>) -> anyhow::Result<()> {
    eprintln!("\n=== {title}");
    let start = Instant::now();
    work().with_context(|| format!("failed: {title}"))?;
    eprintln!("=== {title}: passed in {} s", start.elapsed().as_secs());
    Ok(())
}
