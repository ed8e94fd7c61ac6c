//! Compiles `driver/` into the shared object that the library embeds.
//!
//! Cargo cannot hand one package's `cdylib` to another on stable Rust, and `cargo install` ships
//! only executables. The driver has no dependencies, so one call of rustc builds it.

use std::path::PathBuf;
use std::process::Command;
use std::{env, fs};

fn main() {
    println!("cargo::rerun-if-changed=driver");
    println!("cargo::rerun-if-changed=src/protocol");
    let variable = |name| env::var(name).unwrap_or_else(|_| panic!("cargo sets {name}"));
    let object = PathBuf::from(variable("OUT_DIR")).join("libcuda.so.1");

    if variable("CARGO_CFG_TARGET_OS") == "linux" {
        let mut rustc = Command::new(variable("RUSTC"));
        rustc
            .args(["driver/lib.rs", "--crate-name=tallow_sim_driver"])
            .args(["--crate-type=cdylib", "--edition=2024", "--cap-lints=allow"])
            .args(["-Copt-level=2", "-Cpanic=abort", "-Cstrip=debuginfo"])
            // Without -Bsymbolic, a program's own cuMemAllocAsync would replace the driver's.
            .arg("-Clink-arg=-Wl,-Bsymbolic,-soname,libcuda.so.1,-z,nodelete")
            .args(["--target", &variable("TARGET"), "-o"])
            .arg(&object);
        if let Ok(linker) = env::var("RUSTC_LINKER") {
            rustc.arg(format!("-Clinker={linker}"));
        }
        let status = rustc.status().expect("rustc starts");
        assert!(status.success(), "the simulated driver did not compile");
    } else {
        fs::write(&object, []).expect("OUT_DIR is writable");
    }

    // FNV-1a. It only has to tell builds apart, so that they can share one cache folder.
    let bytes = fs::read(&object).expect("the driver was just written");
    let hash = bytes.iter().fold(0xcbf2_9ce4_8422_2325_u64, |hash, &byte| {
        (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3)
    });
    println!("cargo::rustc-env=TALLOW_SIM_HASH={hash:016x}");
}
