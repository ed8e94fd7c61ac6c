//! Pools that sleep to disk, and what can go wrong there.

#![allow(unsafe_code)]

use std::fs::{self, File};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};

use tallow::{Pool, SleepError};

use crate::sleep::{assert_nothing_is_left, load};
use crate::support::*;

fn sleep(rig: &Rig, pool: &Pool, folder: &Path) -> Result<(), SleepError> {
    // SAFETY: the simulated driver fails a test that uses a sleeping block.
    unsafe { rig.device.sleep_to_disk(pool, folder) }
}

/// This process's descriptors for files in `folder`: the only way to a file without a name.
pub fn open_files_in(folder: &Path) -> Vec<PathBuf> {
    let descriptors = fs::read_dir("/proc/self/fd").unwrap().flatten();
    let is_inside = |path: &PathBuf| path.read_link().is_ok_and(|to| to.starts_with(folder));
    descriptors.map(|fd| fd.path()).filter(is_inside).collect()
}

fn with_model(body: impl FnOnce(&Rig, &Pool, Vec<Owned>, &Path)) {
    run(card(64 * MIB), |rig| {
        let scratch = tempfile::tempdir().unwrap();
        let (pool, weights) = load(rig, "model");
        body(rig, &pool, weights, scratch.path());
        assert_eq!(open_files_in(scratch.path()), [] as [PathBuf; 0]);
        assert_nothing_is_left(rig);
    });
}

#[test]
fn the_file_is_private_and_nameless_and_gives_every_byte_back() {
    with_model(|rig, pool, weights, scratch| {
        let folder = scratch.join("not/yet");
        sleep(rig, pool, &folder).unwrap();
        assert_eq!(rig.sim.used_bytes(0), 0);
        let file = fs::metadata(&open_files_in(&folder)[0]).unwrap();
        assert_eq!((file.mode() & 0o077, file.nlink()), (0, 0));
        assert_eq!(file.len(), pool.stats().asleep);
        assert_eq!(fs::read_dir(&folder).unwrap().count(), 0);

        rig.device.wake(pool).unwrap();
        assert!(weights.iter().all(Owned::is_intact));
    });
}

#[test]
fn the_file_goes_with_the_last_sleeping_block() {
    with_model(|rig, pool, weights, scratch| {
        sleep(rig, pool, scratch).unwrap();
        drop(weights);
    });
}

#[test]
fn a_short_or_altered_file_is_found_out_and_the_pool_sleeps_on() {
    with_model(|rig, pool, weights, scratch| {
        sleep(rig, pool, scratch).unwrap();
        let path = &open_files_in(scratch)[0];
        let whole = fs::read(path).unwrap();
        let file = File::options().write(true).open(path).unwrap();
        let damaged_at = || match rig.device.wake(pool) {
            Err(SleepError::Damaged { offset, .. }) => offset,
            other => panic!("{other:?}"),
        };

        file.set_len(whole.len() as u64 - 1).unwrap();
        assert_eq!(damaged_at(), 32 * MIB);
        file.write_all_at(&[whole[9 << 20] ^ 1], 9 << 20).unwrap();
        assert_eq!(damaged_at(), 8 * MIB);
        assert_eq!(rig.sim.used_bytes(0), 0);

        file.write_all_at(&whole, 0).unwrap();
        rig.device.wake(pool).unwrap();
        assert!(weights.iter().all(Owned::is_intact));
    });
}

#[test]
fn a_full_disk_or_a_bad_folder_leaves_the_pool_awake() {
    with_model(|rig, pool, weights, scratch| {
        fs::write(scratch.join("file"), "").unwrap();
        let limit = libc::rlimit {
            rlim_cur: 20 * MIB,
            rlim_max: 20 * MIB,
        };
        // SAFETY: the test has this process to itself. Writes past the limit now fail.
        unsafe {
            libc::signal(libc::SIGXFSZ, libc::SIG_IGN);
            assert_eq!(libc::setrlimit(libc::RLIMIT_FSIZE, &limit), 0);
        }
        for folder in [scratch, &scratch.join("file")] {
            let error = sleep(rig, pool, folder).unwrap_err();
            assert!(matches!(error, SleepError::File { .. }), "{error:?}");
            assert_eq!(pool.stats().asleep, 0);
            assert!(weights.iter().all(Owned::is_intact));
        }
    });
}
