//! A stand-in CUDA toolkit, and the environment in which cargo builds against it.

use std::ffi::OsString;
use std::path::{self, Path, PathBuf};
use std::process::Command;
use std::{env, iter};

use anyhow::Context;

use super::nvcc::COMPUTE_CAPABILITY;
use crate::files::install_file;

/// Build scripts run again, and everything above them is compiled again, whenever the toolkit's path
/// changes. So it is the same for every version of this program, and holds nothing that differs
/// between them: the compiler calls back into the program, and the libraries lie elsewhere.
const DIRECTORY: &str = "toolkit-1";

const NVCC: &str = r#"#!/bin/sh
exec "${TALLOW_SIM_PROGRAM:?this nvcc works only under tallow sim}" sim-nvcc -- "$@"
"#;

/// Every name under which one build script or another looks for the toolkit.
const ROOT_VARIABLES: [&str; 4] = [
    "CUDA_HOME",
    "CUDA_PATH",
    "CUDA_ROOT",
    "CUDA_TOOLKIT_ROOT_DIR",
];

pub struct Toolkit {
    root: PathBuf,
    libraries: PathBuf,
}

impl Toolkit {
    /// Writes the toolkit under `cache`. Programs will be linked against `libraries`.
    pub fn install(cache: &Path, libraries: &Path) -> anyhow::Result<Self> {
        let root = cache.join(DIRECTORY);
        // Older build scripts recognise a toolkit by this header, and never read it.
        install_file(&root.join("include/cuda.h"), "", 0o644)?;
        install_file(&root.join("bin/nvcc"), NVCC, 0o755)?;
        let libraries = libraries.to_owned();
        Ok(Self { root, libraries })
    }

    /// What to add to a command's environment so that its builds use this toolkit and go to `target`.
    pub fn environment(&self, target: &Path) -> anyhow::Result<Vec<(&'static str, OsString)>> {
        let mut variables = vec![
            ("TALLOW_SIM_PROGRAM", env::current_exe()?.into()),
            ("PATH", prepended("PATH", &self.root.join("bin"))?),
            ("LIBRARY_PATH", prepended("LIBRARY_PATH", &self.libraries)?),
            ("NVCC", self.root.join("bin/nvcc").into()),
            ("CUDA_COMPUTE_CAP", COMPUTE_CAPABILITY.to_string().into()),
            ("CARGO_TARGET_DIR", target.into()),
            ("CARGO_BUILD_BUILD_DIR", target.into()),
        ];
        variables.extend(ROOT_VARIABLES.map(|name| (name, self.root.clone().into())));
        Ok(variables)
    }
}

/// Where builds go: apart from ordinary ones, since a build without kernels must never be taken for
/// one that can run on a card.
pub fn target_directory(chosen: Option<&Path>) -> anyhow::Result<PathBuf> {
    Ok(match chosen {
        Some(directory) => path::absolute(directory)?,
        // Outside a project the path stays relative, for a command that changes into one.
        None => usual_target_directory()
            .unwrap_or_else(|| "target".into())
            .join("tallow-sim"),
    })
}

fn usual_target_directory() -> Option<PathBuf> {
    if let Some(directory) = env::var_os("CARGO_TARGET_DIR") {
        return path::absolute(directory).ok();
    }
    let question = ["locate-project", "--workspace", "--message-format=plain"];
    let answer = Command::new("cargo").args(question).output().ok()?;
    let manifest = String::from_utf8(answer.stdout).ok()?;
    Some(Path::new(manifest.trim_end()).parent()?.join("target"))
}

fn prepended(variable: &str, directory: &Path) -> anyhow::Result<OsString> {
    let present = env::var_os(variable).filter(|value| !value.is_empty());
    let present = present.iter().flat_map(env::split_paths);
    env::join_paths(iter::once(directory.to_owned()).chain(present))
        .with_context(|| format!("cannot put {} in {variable}", directory.display()))
}
