//! The host's own tools, which every machine that links Rust programs has: `cc` and `ar`.

use std::fs;
use std::path::{Component, Path, PathBuf};
use std::process::{Command, Output};

use anyhow::{Context, ensure};

use super::declarations::Function;

/// Expands `source`, taking every system and toolkit header to be empty.
pub fn preprocess(source: &Path, options: &[String]) -> anyhow::Result<String> {
    ensure!(source.is_file(), "{} is not a file", source.display());
    let empty_headers = tempfile::tempdir()?;
    // The exit status is ignored: a source may well raise `#error` over what the empty headers
    // lack, and is expanded all the same.
    let preprocessor = |mode: [&str; 2]| {
        let mut command = Command::new("cc");
        command.args(["-x", "c", "-nostdinc", "-w"]).args(mode);
        command.args(options).arg("-I").arg(empty_headers.path());
        let output = output_of(command.arg(source))?;
        anyhow::Ok(String::from_utf8_lossy(&output.stdout).into_owned())
    };

    // `-MG` lists the headers that it cannot find as they were written.
    let make_rule = preprocessor(["-M", "-MG"])?;
    for header in make_rule.split_whitespace().skip(1).map(Path::new) {
        let stays_inside = header
            .components()
            .all(|part| matches!(part, Component::Normal(_)));
        if stays_inside && !header.is_file() {
            let path = empty_headers.path().join(header);
            fs::create_dir_all(path.parent().unwrap_or(&path))?;
            fs::write(path, "")?;
        }
    }
    preprocessor(["-E", "-P"])
}

/// Writes an object in which each of `functions` does nothing and returns zero, CUDA's success.
pub fn compile_stubs(functions: &[Function], object: &Path) -> anyhow::Result<()> {
    let definitions: String = functions
        .iter()
        .map(|Function { name, .. }| {
            format!("__attribute__((weak)) long {name}(void) {{ return 0; }}\n")
        })
        .collect();
    let source = tempfile::Builder::new().suffix(".c").tempfile()?;
    fs::write(&source, definitions)?;
    let mut command = Command::new("cc");
    command.args(["-c", "-fPIC", "-w", "-o"]).arg(object);
    run(command.arg(source.path()))
}

pub fn archive(objects: &[PathBuf], archive: &Path) -> anyhow::Result<()> {
    // `ar` would keep the members of an older archive.
    if archive.exists() {
        fs::remove_file(archive)?;
    }
    run(Command::new("ar").arg("crs").arg(archive).args(objects))
}

fn run(command: &mut Command) -> anyhow::Result<()> {
    let output = output_of(command)?;
    ensure!(
        output.status.success(),
        "`{}` failed: {}",
        command.get_program().display(),
        String::from_utf8_lossy(&output.stderr).trim_end()
    );
    Ok(())
}

fn output_of(command: &mut Command) -> anyhow::Result<Output> {
    let output = command.output();
    output.with_context(|| format!("cannot run `{}`", command.get_program().display()))
}
