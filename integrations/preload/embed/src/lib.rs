//! Embeds the preload library in a program, because `cargo install` ships only executables.
//!
//! Cargo builds the shared library of a dependency beside its `rlib`, for the same target and
//! profile, but tells only the compiler where that is. A procedural macro runs in the compiler and
//! can read its arguments. A build script would have to build all of tallow a second time.

use std::env;
use std::path::{Path, PathBuf};

use proc_macro::TokenStream;

/// The bytes of `libtallow_preload.so`, for a program that depends on `tallow-preload`.
///
/// They are empty where Cargo makes no such file: under `cargo check`, and on other systems.
#[proc_macro]
pub fn library(_: TokenStream) -> TokenStream {
    let expression = match shared_library() {
        Some(path) => format!("include_bytes!({path:?})"),
        None => "&[]".to_owned(),
    };
    expression.parse().expect("both forms are expressions")
}

fn shared_library() -> Option<PathBuf> {
    env::args_os().find_map(|argument| {
        let rlib = argument.to_str()?.strip_prefix("tallow_preload=")?;
        let library = format!("{}.so", rlib.strip_suffix(".rlib")?);
        Path::new(&library).canonicalize().ok()
    })
}
