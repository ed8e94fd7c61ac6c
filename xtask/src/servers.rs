//! `cargo xtask test-servers`: the small programs under tests/servers, each built as some real
//! server is.

use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use clap::ValueEnum;
use serde_json::Value;
use xshell::{Cmd, cmd};

use crate::project::{Project, step};
use crate::report::Report;

/// The static libraries that cudarc asks for. The simulated driver has all that is called of them.
const STATIC_LIBRARIES: &str = "stdc++ cudart_static nvrtc_static nvptxcompiler_static \
    nvrtc-builtins_static culibos curand_static cublas_static cublasLt_static";

/// Test old candles, Python extensions and every way of linking, which are slow to build
#[derive(clap::Args)]
pub struct Args {
    /// What to test [default: everything]
    parts: Vec<Part>,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
enum Part {
    /// candle 0.8 and 0.9, with their own versions of cudarc
    OldCandles,
    /// candle 0.11, patched to link CUDA's libraries statically
    StaticCandle,
    /// A cudarc program and a Python extension, in each profile, that link the driver
    Linked,
    /// The same, opening the driver at run time
    Loaded,
}

pub fn run(args: &Args, project: &Project) -> anyhow::Result<()> {
    let parts = match args.parts.as_slice() {
        [] => Part::value_variants(),
        chosen => chosen,
    };
    let servers = Servers {
        project,
        program: project.program()?,
        builds: project.target.join("servers"),
    };
    for part in parts {
        step(&format!("test {part:?}"), || match part {
            Part::OldCandles => (["candle-0-8", "candle-0-9"].iter())
                .try_for_each(|feature| servers.candle(&["cargo", "run", "--features", feature])),
            Part::StaticCandle => servers.static_candle(),
            Part::Linked => (["dev", "release", "server"].iter())
                .try_for_each(|profile| servers.extension(true, profile)),
            Part::Loaded => {
                (["dev", "server"].iter()).try_for_each(|profile| servers.extension(false, profile))
            }
        })?;
    }
    Ok(())
}

struct Servers<'a> {
    project: &'a Project,
    program: &'a Path,
    builds: PathBuf,
}

impl Servers<'_> {
    fn sim(&self) -> anyhow::Result<Cmd<'_>> {
        Ok(self.project.sim()?.arg("--target-dir").arg(&self.builds))
    }

    /// Runs `command`, whose tensors must reach the driver only while tallow is disabled.
    fn expect_served(&self, command: &[&str]) -> anyhow::Result<Report> {
        let (off, _) = Report::of(self.sim()?.env("TALLOW_CONF", "enabled:false"), command)?;
        ensure!(off.allocations() >= 100, "the program allocates too little");
        let (on, _) = Report::of(self.sim()?, command)?;
        ensure!(on.allocations() == 0, "tensors came from the driver");
        Ok(on)
    }

    fn candle(&self, command: &[&str]) -> anyhow::Result<()> {
        let _directory = self.project.shell.push_dir("tests/servers/candle");
        let report = self.expect_served(command)?;
        ensure!(report.calls("cuLaunchKernel") > 0, "no kernel was launched");
        Ok(())
    }

    /// candle's manifest insists on dynamic linking, so servers that want otherwise patch it.
    fn static_candle(&self) -> anyhow::Result<()> {
        let shell = &self.project.shell;
        let (toolkit, fork) = (self.builds.join("static"), self.builds.join("candle-core"));
        if !fork.exists() {
            for name in STATIC_LIBRARIES.split_whitespace() {
                shell.write_file(toolkit.join(format!("lib/lib{name}.a")), "!<arch>\n")?;
            }
            let original = self.candle_manifest()?;
            let manifest = shell.read_file(&original)?;
            ensure!(manifest.contains("dynamic-linking"), "candle has changed");
            let sources = original.parent().context("the manifest has no folder")?;
            cmd!(shell, "cp -R {sources} {fork}").run()?;
            let manifest = manifest.replace("dynamic-linking", "static-linking");
            shell.write_file(fork.join("Cargo.toml"), manifest)?;
        }
        let toolkit = format!("CUDA_TOOLKIT_ROOT_DIR={}", toolkit.display());
        let patch = format!("--config=patch.crates-io.candle-core.path={fork:?}");
        self.candle(&[
            "env",
            &toolkit,
            "cargo",
            "run",
            "--features=candle-0-11",
            &patch,
        ])
    }

    fn candle_manifest(&self) -> anyhow::Result<PathBuf> {
        let shell = &self.project.shell;
        let _directory = shell.push_dir("tests/servers/candle");
        let metadata = cmd!(
            shell,
            "cargo metadata --format-version=1 --features=candle-0-11"
        );
        let metadata: Value =
            serde_json::from_str(&metadata.arg("--filter-platform=host-tuple").read()?)?;
        let mut packages = metadata["packages"].as_array().into_iter().flatten();
        let candle = packages.find(|package| package["name"] == "candle-core");
        let path = candle.and_then(|candle| candle["manifest_path"].as_str());
        Ok(path.context("cargo did not list candle-core")?.into())
    }

    fn extension(&self, linked: bool, profile: &str) -> anyhow::Result<()> {
        let shell = &self.project.shell;
        let _directory = shell.push_dir("tests/servers/extension");
        let build = self
            .sim()?
            .args(["--", "cargo", "build", "--profile", profile]);
        build.args(linked.then_some("--features=linked")).run()?;
        let folder = self
            .builds
            .join(if profile == "dev" { "debug" } else { profile });
        let path = |name| folder.join(name).display().to_string();
        let (server, extension) = (path("server"), path("libextension.so"));

        let by_one_allocator = self.expect_served(&[&server])?.calls("cuMemAddressReserve");

        // The server itself checks that the library's calls come to its own tallow.
        let tallow = self.program.to_str().context("the path is not UTF-8")?;
        let library = cmd!(shell, "{tallow} run --library").read()?;
        let alone = [&server, "torch", &library];
        let preloaded = [tallow, "run", "--", &server, "runtime"];
        for command in [&alone[..], &preloaded] {
            let (report, _) = Report::of(self.sim()?, command)?;
            let reservations = report.calls("cuMemAddressReserve");
            ensure!(
                reservations == by_one_allocator,
                "{command:?} had two allocators"
            );
        }

        // Python allocates once in each of three ways. Only the shim's name may lead to tallow.
        let (report, _) = Report::of(self.sim()?, ["python3", "host.py", &extension])?;
        let (seen, expected) = (report.allocations(), if linked { 3 } else { 2 });
        ensure!(
            seen == expected,
            "the driver saw {seen} allocations, not {expected}"
        );
        Ok(())
    }
}
