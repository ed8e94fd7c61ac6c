//! The compiler wrapper of `tallow sim`, on small crates that bear CubeCL's names.

use std::fs;
use std::path::Path;

use crate::support::{Run, tallow};

const PROGRAM: &str = r#"
fn main() {
    println!("{}", cubecl_cuda::USES_NVRTC);
    unsafe { cubecl_llvm::LLVMShutdown() }
}
"#;

fn write_crate(folder: &Path, name: &str, manifest_end: &str, files: &[(&str, &str)]) {
    let manifest = format!("[package]\nname = {name:?}\nedition = \"2021\"\n{manifest_end}");
    fs::create_dir_all(folder.join("src")).unwrap();
    for (file, text) in files.iter().chain(&[("Cargo.toml", manifest.as_str())]) {
        fs::write(folder.join(file), text).unwrap();
    }
}

#[test]
fn a_program_that_would_download_llvm_builds_and_says_so_if_it_calls_it() {
    let folder = tempfile::tempdir().unwrap();
    let app = folder.path();
    let llvm = [
        ("build.rs", r#"fn main() { panic!("no network") }"#),
        ("src/lib.rs", "extern \"C\" {\npub fn LLVMShutdown();\n}"),
    ];
    let cuda = r#"pub const USES_NVRTC: bool = cfg!(feature = "cpp");"#;
    let dependencies = "[dependencies]\ncubecl-cuda.path = 'cuda'\ncubecl-llvm.path = 'llvm'";
    write_crate(&app.join("llvm"), "cubecl-llvm", "", &llvm);
    write_crate(
        &app.join("cuda"),
        "cubecl-cuda",
        "",
        &[("src/lib.rs", cuda)],
    );
    write_crate(app, "app", dependencies, &[("src/main.rs", PROGRAM)]);

    let mut sim = tallow([
        "sim",
        "--target-dir=builds",
        "--",
        env!("CARGO"),
        "run",
        "--offline",
    ]);
    let run = Run::of(sim.current_dir(app)).expect_status(1);
    assert_eq!(run.stdout, "true\n", "{run:#?}");
    assert!(
        run.stderr.contains("LLVMShutdown: a program built under"),
        "{run:#?}"
    );
}
