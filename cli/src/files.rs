//! Writing files: those that the program unpacks for others to run, and those that it is asked for.

use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use anyhow::Context;
use tempfile::NamedTempFile;

/// Leaves a file that is right untouched, and never shows a half-written one to another process.
pub fn install_file(path: &Path, contents: impl AsRef<[u8]>, mode: u32) -> anyhow::Result<()> {
    let contents = contents.as_ref();
    if fs::read(path).is_ok_and(|present| present == contents) {
        return Ok(());
    }
    let write = || {
        let directory = path.parent().unwrap_or(path);
        fs::create_dir_all(directory)?;
        let mut file = NamedTempFile::new_in(directory)?;
        file.write_all(contents)?;
        fs::set_permissions(&file, fs::Permissions::from_mode(mode))?;
        // The file is closed first, because one that is open for writing cannot be executed.
        anyhow::Ok(file.into_temp_path().persist(path)?)
    };
    write().with_context(|| format!("cannot write {}", path.display()))
}

/// Writes a file whole or not at all, so that a failure leaves an older one as it was.
pub fn write(
    path: &Path,
    contents: impl FnOnce(&mut dyn Write) -> io::Result<()>,
) -> anyhow::Result<()> {
    let fill = |file: &File| {
        let mut writer = BufWriter::new(file);
        contents(&mut writer).and_then(|()| writer.flush())
    };
    let attempt = || {
        // A link, a pipe or a device is written through, not replaced.
        if fs::symlink_metadata(path).is_ok_and(|metadata| !metadata.is_file()) {
            return fill(&File::create(path)?);
        }
        let draft =
            tempfile::Builder::new().make_in(folder_of(path), |path| File::create_new(path))?;
        fill(draft.as_file())?;
        draft.persist(path)?;
        Ok(())
    };
    match attempt() {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        result => result.with_context(|| format!("cannot write {path:?}")),
    }
}

pub fn folder_of(path: &Path) -> &Path {
    path.parent()
        .filter(|folder| !folder.as_os_str().is_empty())
        .unwrap_or(Path::new("."))
}
