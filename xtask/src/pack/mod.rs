//! `cargo xtask pack`.

mod toolkit;

use std::fs;
use std::path::PathBuf;

use anyhow::ensure;
use xshell::{Cmd, cmd};

use crate::project::{BURN, Project, executable};
use toolkit::Toolkit;

const NAME: &str = "tallow-pack";
const SIZE_LIMIT: u64 = 64 << 20;

/// The programs in the pack: the name of each one's target, and how cargo selects it.
const PROGRAMS: [(&str, &str); 4] = [
    ("gpu", WITH_CANDLE),
    ("card", WITH_CANDLE),
    ("tallow-conformance", WITH_CANDLE),
    // Selected with the others, its dev-dependencies would change the features of candle's.
    ("hit_path", "--package=tallow --bench=hit_path"),
];

/// Selects three programs at once, so that their dependencies are built once.
const WITH_CANDLE: &str = "--package=tallow-candle --features=tallow-candle/cuda --test=gpu \
    --bench=card --package=tallow-sim --bin=tallow-conformance";

/// Dependencies of candle that take minutes to optimise and do nothing in a run on a card.
const NEVER_HOT: &str = "aho-corasick fancy-regex gemm gemm-c32 gemm-c64 gemm-common gemm-f16 \
    gemm-f32 gemm-f64 pulp regex regex-automata regex-syntax tokenizers zip";

/// Pack the GPU suite, the conformance program and the benchmarks for a machine with a card
///
/// The kernels are real, for compute capability 9.0. This machine needs pip, which fetches nvcc, and
/// a C++ compiler; the other needs only the CUDA 13.0 libraries.
#[derive(clap::Args)]
pub struct Args {}

pub fn run(_: &Args, project: &Project) -> anyhow::Result<()> {
    let shell = &project.shell;
    let directory = fs::canonicalize(shell.create_dir(project.target.join("pack"))?)?;
    let toolkit = Toolkit::install(shell, &directory.join("toolkit"))?;

    let contents = directory.join(NAME);
    shell.remove_path(&contents)?;
    shell.create_dir(&contents)?;
    for (name, selection) in PROGRAMS {
        let build = release_build(project).args(selection.split(' '));
        let build = build.envs(toolkit.environment()?);
        let program = executable(build.env("CARGO_TARGET_DIR", &directory), name)?;
        shell.copy_file(program, contents.join(name))?;
    }
    // Burn compiles its kernels on the card, so the build without a toolkit has real ones there.
    let build = project
        .simulated_cargo()?
        .args(["test", "--no-run", "--test=gpu"]);
    let burn_suite = executable(build.args(BURN.with_cuda()), "gpu")?;
    cmd!(shell, "strip {burn_suite} -o {contents}/burn").run()?;
    shell.copy_file("xtask/src/pack/run.sh", contents.join("run"))?;

    let archive: PathBuf = contents.with_extension("tar.gz");
    cmd!(shell, "tar -czf {archive} -C {directory} {NAME}").run()?;
    let size = fs::metadata(&archive)?.len();
    ensure!(size < SIZE_LIMIT, "the pack has grown to {size} bytes");
    println!("{} ({} MiB)", archive.display(), size.div_ceil(1 << 20));
    println!("On the card's machine: tar -xzf {NAME}.tar.gz && {NAME}/run");
    Ok(())
}

fn release_build(project: &Project) -> Cmd<'_> {
    let never_hot = NEVER_HOT.split_whitespace();
    let settings = never_hot.map(|name| format!("package.{name}.opt-level=0"));
    // candle-transformers is large, and its models only call into candle-core.
    let settings = settings.chain(
        [
            "package.candle-transformers.opt-level=1",
            "lto=false",
            "codegen-units=16",
            "debug=false",
            "strip=true",
        ]
        .map(String::from),
    );
    cmd!(project.shell, "cargo build --release")
        .args(settings.map(|setting| format!("--config=profile.release.{setting}")))
}
