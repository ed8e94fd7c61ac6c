//! A stand-in CUDA toolkit, and the environment in which cargo builds against it.

use std::ffi::OsString;
use std::path::{self, Path, PathBuf};
use std::process::Command;
use std::{env, iter};

use anyhow::Context;

use crate::files::install_file;

/// Build scripts run again, and everything above them is compiled again, whenever the toolkit's path
/// changes. So it is the same for every version of this program, and holds nothing that differs
/// between them: the compiler calls back into the program, and the libraries lie elsewhere.
const DIRECTORY: &str = "toolkit-2";

const TOOL: &str = r#"#!/bin/sh
exec "${TALLOW_SIM_PROGRAM:?this stand-in works only under tallow sim}" sim-tool "${0##*/}" -- "$@"
"#;

const CAPABILITY_VARIABLE: &str = "CUDA_COMPUTE_CAP";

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
        install_file(&root.join("bin/nvcc"), TOOL, 0o755)?;
        install_file(&root.join("bin/nvidia-smi"), TOOL, 0o755)?;
        let libraries = libraries.to_owned();
        Ok(Self { root, libraries })
    }

    /// What to add to a command's environment so that its builds use this toolkit and go to `target`.
    pub fn environment(
        &self,
        target: &Path,
        capability: u32,
    ) -> anyhow::Result<Vec<(&'static str, OsString)>> {
        let mut variables = vec![
            ("TALLOW_SIM_PROGRAM", env::current_exe()?.into()),
            ("PATH", prepended("PATH", &self.root.join("bin"))?),
            ("LIBRARY_PATH", prepended("LIBRARY_PATH", &self.libraries)?),
            ("NVCC", self.root.join("bin/nvcc").into()),
            ("CARGO_TARGET_DIR", target.into()),
            ("CARGO_BUILD_BUILD_DIR", target.into()),
        ];
        variables.extend(ROOT_VARIABLES.map(|name| (name, self.root.clone().into())));
        if chosen_capability()?.is_none() {
            variables.push((CAPABILITY_VARIABLE, capability.to_string().into()));
        }
        Ok(variables)
    }
}

/// The compute capability that the environment tells builds to target: 89 for `89` or `8.9`.
pub fn chosen_capability() -> anyhow::Result<Option<u32>> {
    let Some(text) = env::var_os(CAPABILITY_VARIABLE).filter(|text| !text.is_empty()) else {
        return Ok(None);
    };
    // A letter at the end asks for instructions that only that one architecture has.
    let digits = (text.to_string_lossy().trim().trim_end_matches(['a', 'f'])).replace('.', "");
    let number = digits
        .parse()
        .ok()
        .filter(|number| (10..1000).contains(number));
    let problem = || format!("{CAPABILITY_VARIABLE} is {text:?}, and not a number such as 89");
    number.with_context(problem).map(Some)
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
