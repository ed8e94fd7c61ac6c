//! The files that `tallow run` preloads.
//!
//! The preload library alone catches a program that links the driver. One that opens the driver at
//! run time looks functions up on that handle instead. So two *fronts*, objects without code, take
//! the driver's names, and depend first on the preload library and then on the real driver.

use std::env;
use std::ffi::{CString, OsStr, OsString};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::os::unix::ffi::OsStrExt;
use std::path::{self, Path, PathBuf};

use anyhow::{Context, ensure};
use object::LittleEndian;
use object::read::elf::ElfFile64;
use tallow::__private::shim;

use crate::files::install_file;

const LIBRARY: &[u8] = tallow_preload_embed::library!();
const LIBRARY_NAME: &str = "libtallow_preload.so";
/// ELF's `STV_HIDDEN`: the loader's lookups pass over the symbol.
const HIDDEN: u8 = 2;

/// The path of the preload library, which is unpacked if need be.
pub fn library() -> anyhow::Result<PathBuf> {
    unpack(LIBRARY_NAME, embedded()?)
}

fn embedded() -> anyhow::Result<&'static [u8]> {
    ensure!(
        !LIBRARY.is_empty(),
        "this build of tallow has no preload library"
    );
    Ok(LIBRARY)
}

/// The library without the functions that this machine's driver lacks. Programs find out what the
/// driver can do by looking its functions up.
fn fitted_to_driver(library: &[u8]) -> anyhow::Result<Vec<u8>> {
    let file = ElfFile64::<LittleEndian>::parse(library)?;
    let symbols = file.elf_dynamic_symbol_table();
    let mut fitted = library.to_vec();
    for symbol in symbols.iter() {
        let name = CString::new(symbols.symbol_name(LittleEndian, symbol)?)?;
        if name.as_bytes().starts_with(b"cu") && shim::driver_symbol(&name).is_none() {
            let visibility = library.element_offset(&symbol.st_other.0);
            fitted[visibility.context("the symbol is not in the file")?] = HIDDEN;
        }
    }
    Ok(fitted)
}

/// The value for `LD_PRELOAD`. What is there already stays ahead, as sanitizers require.
pub fn list() -> anyhow::Result<OsString> {
    // The program may change its folder, and LD_LIBRARY_PATH may be relative.
    let driver = path::absolute(OsStr::from_bytes(shim::driver_path()?.as_bytes()))?;
    let library = unpack(LIBRARY_NAME, &fitted_to_driver(embedded()?)?)?;
    ensure!(
        !library.to_string_lossy().contains([' ', ':', '$']),
        "LD_PRELOAD cannot name {}: set XDG_CACHE_HOME to a folder with no space, `:` or `$` in \
         its path",
        library.display()
    );
    let name = |path: &Path| CString::new(path.as_os_str().as_bytes());
    let needed = [name(&library)?, name(&driver)?];

    let mut list = Vec::from_iter(env::var_os("LD_PRELOAD"));
    list.push(library.into());
    for soname in [shim::ALIAS, shim::DRIVER] {
        let front = shim::Object {
            soname,
            needed: &needed.each_ref().map(CString::as_c_str),
            symbols: &[],
        };
        list.push(unpack("front.so", &front.to_bytes())?.into());
    }
    Ok(list.join(OsStr::new(":")))
}

/// Each version of a file gets a folder of its own, so that a running program's is never replaced.
fn unpack(name: &str, contents: &[u8]) -> anyhow::Result<PathBuf> {
    let mut hasher = DefaultHasher::new();
    contents.hash(&mut hasher);
    let folder = tallow_sim::cache_directory()?.join("preload");
    let path = folder.join(format!("{:016x}/{name}", hasher.finish()));
    install_file(&path, contents, 0o755)?;
    Ok(path)
}
