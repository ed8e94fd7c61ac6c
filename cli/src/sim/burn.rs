//! Lets a Burn program build offline, by standing between cargo and rustc.
//!
//! CubeCL, which runs Burn's kernels, downloads and links a prebuilt LLVM. It can use NVRTC instead,
//! and the simulated driver has a stand-in for that. So this wrapper empties the build scripts that
//! need LLVM, selects NVRTC, and defines LLVM's functions to abort. Every other crate is compiled as
//! cargo asked. `DOCS_RS` would also stop the download, but with it many other native builds.

use std::collections::BTreeSet;
use std::ffi::{OsStr, OsString};
use std::io::Write;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode, Stdio};
use std::{env, fs};

use anyhow::{Context, ensure};

/// The name under which this program acts as the wrapper. A shell script in its place would drop
/// variables such as `CARGO_BIN_EXE_my-app`.
const LINK_NAME: &str = "tallow-sim-rustc";
/// Holds the wrapper that the user had, which still sees every crate that is left alone.
const NEXT_WRAPPER: &str = "TALLOW_SIM_NEXT_RUSTC_WRAPPER";

/// Puts a link to this program in `directory`, and returns the variables that make cargo use it.
pub fn environment(directory: &Path) -> anyhow::Result<Vec<(&'static str, OsString)>> {
    let link = directory.join(LINK_NAME);
    std::os::unix::fs::symlink(env::current_exe()?, &link)
        .with_context(|| format!("cannot write {}", link.display()))?;
    let next = env::var_os("RUSTC_WRAPPER").filter(|next| !next.is_empty() && !is_link(next));
    let mut variables = vec![("RUSTC_WRAPPER", link.into())];
    variables.extend(next.map(|next| (NEXT_WRAPPER, next)));
    Ok(variables)
}

/// Runs the compiler if this program was started through the link.
pub fn wrap_rustc() -> Option<anyhow::Result<ExitCode>> {
    let mut arguments = env::args_os();
    is_link(&arguments.next()?).then(|| compile(arguments.collect()))
}

fn is_link(program: &OsStr) -> bool {
    Path::new(program).ends_with(LINK_NAME)
}

#[derive(Debug, PartialEq, Eq)]
enum Change {
    EmptyBuildScript,
    SelectNvrtc,
    DefineForeignFunctions,
}

fn change_for(package: &str, crate_name: &str) -> Option<Change> {
    match (package, crate_name) {
        ("tracel-llvm-bundler" | "cubecl-llvm", "build_script_build") => {
            Some(Change::EmptyBuildScript)
        }
        ("cubecl-cuda", "cubecl_cuda") => Some(Change::SelectNvrtc),
        ("llvm-sys", "llvm_sys") | ("cubecl-llvm", "cubecl_llvm") => {
            Some(Change::DefineForeignFunctions)
        }
        _ => None,
    }
}

fn compile(mut line: Vec<OsString>) -> anyhow::Result<ExitCode> {
    let package = env::var("CARGO_PKG_NAME").unwrap_or_default();
    let crate_name = value_of("--crate-name", &line).unwrap_or_default();
    match change_for(&package, &crate_name) {
        Some(Change::EmptyBuildScript) => return compile_empty_program(line),
        Some(Change::SelectNvrtc) => line.extend(["--cfg".into(), r#"feature="cpp""#.into()]),
        Some(Change::DefineForeignFunctions) if !links_real_llvm(&line) => {
            let out = value_of("--out-dir", &line).context("cargo gave no --out-dir")?;
            let name = format!("no_{crate_name}");
            let directory = PathBuf::from(out).join(&name);
            let sources = PathBuf::from(env::var("CARGO_MANIFEST_DIR")?).join("src");
            write_aborting_library(&foreign_functions_under(&sources)?, &directory, &name)?;
            // A static library goes into the rlib, and so reaches every program that links that.
            line.extend(["-L".into(), directory.into()]);
            line.push(format!("-lstatic={name}").into());
        }
        Some(Change::DefineForeignFunctions) => {}
        None => drop(line.splice(..0, env::var_os(NEXT_WRAPPER))),
    }
    let error = command(&line)?.exec();
    Err(error).with_context(|| format!("cannot run {}", line[0].display()))
}

/// Whether llvm-sys's own build script has found an LLVM, as it does for users other than CubeCL.
fn links_real_llvm(line: &[OsString]) -> bool {
    let names_llvm = |library: &OsString| library.to_string_lossy().contains("LLVM");
    line.windows(2)
        .any(|pair| pair[0] == "-l" && names_llvm(&pair[1]))
}

fn value_of(option: &str, line: &[OsString]) -> Option<String> {
    let value = line.iter().skip_while(|word| *word != option).nth(1)?;
    value.to_str().map(String::from)
}

fn command(line: &[OsString]) -> anyhow::Result<Command> {
    let (program, arguments) = line.split_first().context("no compiler was named")?;
    let mut command = Command::new(program);
    command.args(arguments);
    Ok(command)
}

fn compile_empty_program(mut line: Vec<OsString>) -> anyhow::Result<ExitCode> {
    let source = line
        .iter_mut()
        .find(|word| Path::new(word).ends_with("build.rs"));
    *source.context("cargo named no build.rs")? = "-".into();
    run_with_input(&mut command(&line)?, "fn main() {}")?;
    Ok(ExitCode::SUCCESS)
}

fn run_with_input(command: &mut Command, input: &str) -> anyhow::Result<()> {
    let program = command.get_program().display().to_string();
    let child = command.stdin(Stdio::piped()).spawn();
    let mut child = child.with_context(|| format!("cannot run {program}"))?;
    if let Some(mut stdin) = child.stdin.take() {
        stdin.write_all(input.as_bytes())?;
    }
    ensure!(child.wait()?.success(), "{program} failed");
    Ok(())
}

fn foreign_functions_under(directory: &Path) -> anyhow::Result<BTreeSet<String>> {
    let mut names = BTreeSet::new();
    for entry in fs::read_dir(directory)? {
        let path = entry?.path();
        if path.is_dir() {
            names.extend(foreign_functions_under(&path)?);
        } else if path.extension().is_some_and(|extension| extension == "rs") {
            names.extend(foreign_functions(&fs::read_to_string(&path)?));
        }
    }
    Ok(names)
}

/// The functions declared in the `extern "C"` blocks of a formatted Rust file.
fn foreign_functions(source: &str) -> Vec<String> {
    let mut names = Vec::new();
    let mut in_block = false;
    for line in source.lines().map(str::trim) {
        match line {
            r#"extern "C" {"# | r#"unsafe extern "C" {"# => in_block = true,
            "}" => in_block = false,
            _ if in_block => {
                let declaration = line.trim_start_matches("pub ").strip_prefix("fn ");
                let name = declaration.and_then(|rest| rest.split_once('('));
                names.extend(name.map(|(name, _)| name.to_owned()));
            }
            _ => {}
        }
    }
    names
}

fn write_aborting_library(
    functions: &BTreeSet<String>,
    directory: &Path,
    name: &str,
) -> anyhow::Result<()> {
    let mut source = String::from(
        r#"#include <stdio.h>
#include <stdlib.h>
static void missing(const char *name) {
    fprintf(stderr, "%s: a program built under `tallow sim` has no LLVM\n", name);
    abort();
}
"#,
    );
    let define = |name| format!("void {name}(void) {{ missing(__func__); }}\n");
    source.extend(functions.iter().map(define));

    fs::create_dir_all(directory)?;
    let mut compiler = Command::new("cc");
    compiler.args(["-c", "-fPIC", "-x", "c", "-", "-o", "missing.o"]);
    run_with_input(compiler.current_dir(directory), &source)?;
    let mut archiver = Command::new("ar");
    archiver.args(["crs", &format!("lib{name}.a"), "missing.o"]);
    run_with_input(archiver.current_dir(directory), "")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_crates_around_llvm_are_changed() {
        let script = "build_script_build";
        assert_eq!(
            change_for("cubecl-llvm", script),
            Some(Change::EmptyBuildScript)
        );
        assert_eq!(change_for("cubecl-cuda", script), None);
        assert_eq!(change_for("openssl-sys", script), None);
        // A build script's own probe of the compiler carries its package's name.
        assert_eq!(change_for("llvm-sys", "probe"), None);
    }

    #[test]
    fn foreign_functions_are_told_from_the_rest() {
        let source = r#"
            pub type Handler = extern "C" fn(code: u32);
            extern "C" {
                /// Call it as fn commented(x).
                pub fn LLVMShutdown();
                #[deprecated(note = "gone")]
                pub fn LLVMLong(
                    callback: extern "C" fn(u32),
                ) -> u32;
            }
            pub fn defined() {}
            unsafe extern "C" {
                fn private_one(name: *const c_char) -> bool;
            }
        "#;
        let expected = ["LLVMShutdown", "LLVMLong", "private_one"];
        assert_eq!(foreign_functions(source), expected);
    }
}
