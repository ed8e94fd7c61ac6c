//! Writes the embedded driver to disk, under every name that a program may ask for.

use std::os::unix::fs::symlink;
use std::path::{self, Path, PathBuf};
use std::{env, fs, io};

use crate::Error;

const OBJECT: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/libcuda.so.1"));
pub(crate) const SONAME: &str = "libcuda.so.1";

/// The libraries that the driver also stands in for, with their versions in CUDA 12 and 13.
const STAND_INS: [(&str, &[u32]); 9] = [
    ("cuda", &[]),
    ("cudart", &[12, 13]),
    ("cublas", &[12, 13]),
    ("cublasLt", &[12, 13]),
    ("cudnn", &[9]),
    ("curand", &[10]),
    ("nccl", &[2]),
    ("nvidia-ml", &[1]),
    ("nvrtc", &[12, 13]),
];

/// tallow's folder in the user's cache, or a new private one if that cannot be written.
///
/// # Errors
/// If neither can be made.
pub fn cache_directory() -> Result<PathBuf, Error> {
    let folder = |name| {
        env::var_os(name)
            .map(PathBuf::from)
            .filter(|p| p.is_absolute())
    };
    let is_writable = |own: &Path| {
        fs::create_dir_all(own)
            .and(tempfile::tempfile_in(own))
            .is_ok()
    };
    let cache = folder("XDG_CACHE_HOME").or_else(|| Some(folder("HOME")?.join(".cache")));
    match cache.map(|cache| cache.join("tallow")) {
        Some(own) if is_writable(&own) => Ok(own),
        // Others can write to the temporary folder, so nothing found there may be loaded.
        _ => {
            let private = tempfile::tempdir().map_err(Error::file(&env::temp_dir()))?;
            Ok(private.keep())
        }
    }
}

/// Writes the libraries into the [`cache_directory`], and returns the folder that holds them.
///
/// # Errors
/// As [`write_libraries`].
pub fn libraries() -> Result<PathBuf, Error> {
    write_libraries(cache_directory()?.join("sim"))
}

/// Writes the libraries into `parent/HASH/lib`, unless they are there, and returns that folder.
///
/// Each build of the driver has its own hash, and any number of processes may call this at once.
///
/// # Errors
/// If the folder cannot be written, or the system is not Linux.
pub fn write_libraries(parent: impl AsRef<Path>) -> Result<PathBuf, Error> {
    if cfg!(not(target_os = "linux")) {
        return Err(Error::Unsupported);
    }
    let parent = parent.as_ref();
    let parent = path::absolute(parent).map_err(Error::file(parent))?;
    let folder = parent.join(env!("TALLOW_SIM_HASH")).join("lib");
    write(&folder).map_err(Error::file(&folder))?;
    Ok(folder)
}

fn write(folder: &Path) -> io::Result<()> {
    fs::create_dir_all(folder)?;
    let object = folder.join(SONAME);
    if !fs::read(&object).is_ok_and(|found| found == OBJECT) {
        let staging = tempfile::tempdir_in(folder)?;
        let staged = staging.path().join(SONAME);
        fs::write(&staged, OBJECT)?;
        fs::rename(staged, object)?;
    }
    for (library, versions) in STAND_INS {
        let versioned = versions.iter().map(|v| format!("lib{library}.so.{v}"));
        for name in versioned.chain([format!("lib{library}.so")]) {
            match symlink(SONAME, folder.join(name)) {
                Err(error) if error.kind() != io::ErrorKind::AlreadyExists => return Err(error),
                _ => {}
            }
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_damaged_folder_is_repaired() {
        let parent = tempfile::tempdir().unwrap();
        let folder = write_libraries(&parent).unwrap();
        fs::write(folder.join(SONAME), "cut short").unwrap();
        fs::remove_file(folder.join("libcublas.so")).unwrap();
        assert_eq!(write_libraries(&parent).unwrap(), folder);
        assert!(fs::read(folder.join("libcublas.so")).unwrap() == OBJECT);
    }

    #[test]
    fn an_unusable_folder_is_named() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let error = write_libraries(&file).unwrap_err().to_string();
        assert!(error.contains(file.path().to_str().unwrap()), "{error}");
    }
}
