//! The stand-in for `nvcc`, which lets a program's CUDA features build with no toolkit.
//!
//! It compiles no kernel. It runs the host's C preprocessor over each source and keeps only the
//! signatures: kernels become PTX entries with empty bodies, which tell the simulated driver where
//! their pointer arguments are, and host functions become functions that do nothing.

mod declarations;
mod host;
mod invocation;
mod ptx;

use std::path::Path;
use std::{env, fs};

use anyhow::Context;

use super::toolkit;
use declarations::{Function, Kind};
use invocation::{Invocation, Task};

const KNOWN_CAPABILITIES: [u32; 7] = [75, 80, 86, 89, 90, 100, 120];

/// Does what `nvcc` would with `arguments`, and returns what it would print.
pub fn run(arguments: &[String]) -> anyhow::Result<String> {
    let invocation = Invocation::parse(arguments)?;
    match invocation.task {
        Task::Version => return Ok(version_text(release_for_caller())),
        Task::ListCodes => return Ok(capability_list("sm")),
        Task::ListArchitectures => return Ok(capability_list("compute")),
        Task::Ptx => {
            for source in &invocation.inputs {
                let kernels = functions(source, &invocation, Kind::Kernel)?;
                let output = invocation.output_for(source, "ptx");
                fs::write(&output, ptx::module(&kernels, capability()?))
                    .with_context(|| format!("cannot write {}", output.display()))?;
            }
        }
        Task::Object => {
            for source in &invocation.inputs {
                let launchers = functions(source, &invocation, Kind::Host)?;
                host::compile_stubs(&launchers, &invocation.output_for(source, "o"))?;
            }
        }
        Task::Archive => {
            let output = invocation.output_for(Path::new("a"), "a");
            host::archive(&invocation.inputs, &output)?;
        }
    }
    Ok(String::new())
}

fn capability() -> anyhow::Result<u32> {
    toolkit::chosen_capability()?.context("CUDA_COMPUTE_CAP is not set")
}

fn functions(source: &Path, invocation: &Invocation, kind: Kind) -> anyhow::Result<Vec<Function>> {
    let mut options = [
        "-D__cplusplus=201703L",
        "-D__CUDACC__",
        "-D__CUDACC_VER_MAJOR__=13",
        "-D__CUDACC_VER_MINOR__=0",
        "-DCUDA_VERSION=13000",
        "-DCUDART_VERSION=13000",
    ]
    .map(String::from)
    .to_vec();
    if kind == Kind::Kernel {
        options.push(format!("-D__CUDA_ARCH__={}0", capability()?));
    }
    options.extend_from_slice(&invocation.preprocessor_options);
    let mut functions = declarations::with_c_linkage(&host::preprocess(source, &options)?);
    functions.retain(|function| function.kind == kind);
    Ok(functions)
}

/// cudarc's build script refuses a release that is newer than itself, so an old one is told of an
/// old release. Cargo names the package that a build script belongs to.
fn release_for_caller() -> &'static str {
    let is_cudarc = env::var("CARGO_PKG_NAME").is_ok_and(|name| name == "cudarc");
    let version_part = |name| env::var(name).ok()?.parse::<u32>().ok();
    let version =
        version_part("CARGO_PKG_VERSION_MAJOR").zip(version_part("CARGO_PKG_VERSION_MINOR"));
    if is_cudarc && version.is_some_and(|version| version < (0, 18)) {
        "12.4"
    } else {
        "13.0"
    }
}

/// Build scripts read the release from the fourth line.
fn version_text(release: &str) -> String {
    format!(
        "nvcc: the stand-in compiler of `tallow sim`\n\
         It keeps the signatures of kernels and compiles none.\n\
         What it builds computes nothing on a real card.\n\
         Cuda compilation tools, release {release}, V{release}.0\n"
    )
}

fn capability_list(prefix: &str) -> String {
    KNOWN_CAPABILITIES
        .map(|capability| format!("{prefix}_{capability}\n"))
        .concat()
}
