//! Compiles `driver/` into the shared object that the library embeds.
//!
//! Cargo cannot hand one package's `cdylib` to another on stable Rust, and `cargo install` ships
//! only executables. The driver has no dependencies, so one call of rustc builds it.
//!
//! Every target directory and profile would repeat that call. If `TALLOW_SIM_BUILDS` names a
//! folder, they share its result there.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs, io};

const SOURCES: [&str; 2] = ["driver", "src/protocol"];

fn main() -> io::Result<()> {
    let mut hasher = DefaultHasher::new();
    let version = Command::new(variable("RUSTC")).arg("-vV").output()?.stdout;
    (version, variable("TARGET"), include_str!("build.rs")).hash(&mut hasher);
    for source in SOURCES {
        println!("cargo::rerun-if-changed={source}");
        hash_tree(Path::new(source), &mut hasher)?;
    }
    // Tells builds apart, so that they can share one cache folder.
    let hash = format!("{:016x}", hasher.finish());
    println!("cargo::rustc-env=TALLOW_SIM_HASH={hash}");

    let object = PathBuf::from(variable("OUT_DIR")).join("libcuda.so.1");
    if variable("CARGO_CFG_TARGET_OS") != "linux" {
        return fs::write(object, []);
    }
    let Some(builds) = env::var_os("TALLOW_SIM_BUILDS").map(PathBuf::from) else {
        return compile(&object);
    };
    fs::create_dir_all(&builds)?;
    let turn = fs::File::create(builds.join(&hash))?;
    turn.lock()?;
    let done = builds.join(hash + ".so");
    if done.exists() {
        return fs::copy(done, object).map(drop);
    }
    compile(&object)?;
    let partial = done.with_extension("partial");
    fs::copy(object, &partial)?;
    fs::rename(partial, done)
}

fn variable(name: &str) -> String {
    env::var(name).unwrap_or_else(|_| panic!("cargo sets {name}"))
}

fn hash_tree(path: &Path, hasher: &mut impl Hasher) -> io::Result<()> {
    path.hash(hasher);
    if path.is_file() {
        return fs::read(path).map(|bytes| bytes.hash(hasher));
    }
    let entries = fs::read_dir(path)?.map(|entry| Ok(entry?.path()));
    let mut entries = entries.collect::<io::Result<Vec<_>>>()?;
    entries.sort();
    entries
        .iter()
        .try_for_each(|entry| hash_tree(entry, hasher))
}

fn compile(object: &Path) -> io::Result<()> {
    let mut rustc = Command::new(variable("RUSTC"));
    rustc
        .args(["driver/lib.rs", "--crate-name=tallow_sim_driver"])
        .args(["--crate-type=cdylib", "--edition=2024", "--cap-lints=allow"])
        .args(["-Copt-level=2", "-Cpanic=abort", "-Cstrip=debuginfo"])
        // Without -Bsymbolic, a program's own cuMemAllocAsync would replace the driver's.
        .arg("-Clink-arg=-Wl,-Bsymbolic,-soname,libcuda.so.1,-z,nodelete")
        .args(["--target", &variable("TARGET"), "-o"])
        .arg(object);
    if let Ok(linker) = env::var("RUSTC_LINKER") {
        rustc.arg(format!("-Clinker={linker}"));
    }
    assert!(
        rustc.status()?.success(),
        "the simulated driver did not compile"
    );
    Ok(())
}
