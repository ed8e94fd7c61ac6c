//! Asks the operating system how much host memory and disk space this process can have.

use std::path::{Path, PathBuf};
use std::{env, fs, io};

/// What [`Resources`](crate::plan::Resources) leaves to be found.
pub(crate) trait Machine {
    fn host_available(&self) -> io::Result<u64>;
    fn disk_free(&self, folder: &Path) -> io::Result<u64>;
}

pub(crate) struct ThisMachine;

impl Machine for ThisMachine {
    fn host_available(&self) -> io::Result<u64> {
        host_available(Path::new("/"))
    }

    fn disk_free(&self, folder: &Path) -> io::Result<u64> {
        free_space(&nearest_existing_folder(folder)?)
    }
}

/// `TMPDIR` if it is set. Otherwise `/var/tmp`, because `/tmp` is often held in memory.
pub(crate) fn default_scratch() -> PathBuf {
    let on_disk = Path::new("/var/tmp");
    if env::var_os("TMPDIR").is_none() && on_disk.is_dir() {
        on_disk.to_owned()
    } else {
        env::temp_dir()
    }
}

/// The files of one version of the cgroup memory controller.
struct Controller {
    /// As `/proc/self/cgroup` names it.
    name: &'static str,
    mount: &'static str,
    limits: &'static [&'static str],
    usage: &'static str,
    file_cache: [&'static str; 2],
}

const CONTROLLERS: [Controller; 2] = [
    Controller {
        name: "",
        mount: "sys/fs/cgroup",
        limits: &["memory.max", "memory.high"],
        usage: "memory.current",
        file_cache: ["active_file", "inactive_file"],
    },
    Controller {
        name: "memory",
        mount: "sys/fs/cgroup/memory",
        limits: &["memory.limit_in_bytes"],
        usage: "memory.usage_in_bytes",
        file_cache: ["total_active_file", "total_inactive_file"],
    },
];

impl Controller {
    /// The least `figure` of the process's group and those above it, if any has one.
    ///
    /// A container may be told a path whose lower parts it cannot see. Those are skipped, and
    /// the walk ends at the mount point, which is then the container's own group.
    fn least(&self, root: &Path, memberships: &str, figure: Figure) -> Option<u64> {
        let group = memberships.lines().find_map(|line| {
            let (controllers, group) = line.split_once(':')?.1.split_once(":/")?;
            let mut names = controllers.split(',');
            names.any(|name| name == self.name).then_some(group)
        })?;
        let mount = root.join(self.mount);
        let groups = Path::new(group).ancestors();
        groups.filter_map(|g| figure(self, &mount.join(g))).min()
    }

    fn limit_in(&self, group: &Path) -> Option<u64> {
        let limits = self.limits.iter();
        limits.filter_map(|file| number(&group.join(file))).min()
    }

    /// File cache counts as room, since the kernel drops it on demand. Taken as used, as the
    /// `sysinfo` crate takes it, it would leave no budget once a model's weights have been read.
    fn room_in(&self, group: &Path) -> Option<u64> {
        let limit = self.limit_in(group)?;
        let stat = fs::read_to_string(group.join("memory.stat")).unwrap_or_default();
        let cache = self.file_cache.iter().filter_map(|key| field(&stat, key));
        let usage = number(&group.join(self.usage)).unwrap_or(0);
        Some(limit.saturating_sub(usage.saturating_sub(cache.sum())))
    }
}

type Figure = fn(&Controller, &Path) -> Option<u64>;

/// The machine's memory, or the limit of the process's cgroup if that is less.
pub(crate) fn host_total() -> io::Result<u64> {
    within_cgroups(Path::new("/"), "MemTotal:", Controller::limit_in)
}

fn host_available(root: &Path) -> io::Result<u64> {
    within_cgroups(root, "MemAvailable:", Controller::room_in)
}

/// The least of the machine's figure, which has this `key`, and the cgroups' own.
fn within_cgroups(root: &Path, key: &str, figure: Figure) -> io::Result<u64> {
    let meminfo = fs::read_to_string(root.join("proc/meminfo"))?;
    let kibibytes = field(&meminfo, key).ok_or_else(|| {
        let name = key.trim_end_matches(':');
        io::Error::other(format!("/proc/meminfo does not give {name}"))
    })?;
    let memberships = fs::read_to_string(root.join("proc/self/cgroup")).unwrap_or_default();
    let groups = CONTROLLERS.iter();
    let groups = groups.filter_map(|controller| controller.least(root, &memberships, figure));
    Ok(groups.fold(kibibytes.saturating_mul(1024), u64::min))
}

fn number(file: &Path) -> Option<u64> {
    fs::read_to_string(file).ok()?.trim().parse().ok()
}

/// The number after `key` in a table with one entry on each line.
fn field(table: &str, key: &str) -> Option<u64> {
    table.lines().find_map(|line| {
        let mut words = line.split_whitespace();
        (words.next()? == key).then(|| words.next()?.parse().ok())?
    })
}

/// A folder that is yet to be made will be on the file system of its nearest ancestor.
fn nearest_existing_folder(folder: &Path) -> io::Result<PathBuf> {
    for ancestor in std::path::absolute(folder)?.ancestors() {
        match ancestor.metadata() {
            Ok(found) if found.is_dir() => return Ok(ancestor.to_owned()),
            Ok(_) => return Err(io::ErrorKind::NotADirectory.into()),
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            Err(error) => return Err(error),
        }
    }
    Err(io::ErrorKind::NotFound.into())
}

#[cfg(target_os = "linux")]
fn free_space(folder: &Path) -> io::Result<u64> {
    let status = rustix::fs::statvfs(folder)?;
    Ok(status.f_bavail.saturating_mul(status.f_frsize))
}

#[cfg(not(target_os = "linux"))]
fn free_space(_: &Path) -> io::Result<u64> {
    Err(io::ErrorKind::Unsupported.into())
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use super::*;

    const MEMINFO: (&str, &str) = ("proc/meminfo", "MemFree: 1 kB\nMemAvailable:   1000 kB\n");

    fn available_with(files: &[(&str, &str)]) -> io::Result<u64> {
        let root = tempfile::tempdir()?;
        for (name, text) in files {
            let path = root.path().join(name);
            fs::create_dir_all(path.parent().unwrap())?;
            fs::write(path, text)?;
        }
        host_available(root.path())
    }

    #[test]
    fn without_a_limit_the_kernels_estimate_stands() {
        let unlimited = [
            MEMINFO,
            ("proc/self/cgroup", "0::/job\n"),
            ("sys/fs/cgroup/job/memory.max", "max\n"),
        ];
        assert_eq!(available_with(&unlimited).unwrap(), 1_024_000);
        assert_eq!(available_with(&[MEMINFO]).unwrap(), 1_024_000);
        assert!(available_with(&[("proc/meminfo", "MemFree: 1 kB")]).is_err());
    }

    #[test]
    fn the_tightest_group_decides_and_its_file_cache_is_room() {
        let files = [
            MEMINFO,
            ("proc/self/cgroup", "0::/pod/job\n"),
            ("sys/fs/cgroup/pod/job/memory.max", "9000\n"),
            ("sys/fs/cgroup/pod/job/memory.current", "1000\n"),
            ("sys/fs/cgroup/pod/memory.max", "20000\n"),
            ("sys/fs/cgroup/pod/memory.high", "10000\n"),
            ("sys/fs/cgroup/pod/memory.current", "9500\n"),
            (
                "sys/fs/cgroup/pod/memory.stat",
                "anon 6000\ninactive_file 3000\nactive_file 500\n",
            ),
        ];
        assert_eq!(available_with(&files).unwrap(), 4000);
    }

    #[test]
    fn a_version_1_container_finds_its_limit_at_the_mount_point() {
        let files = [
            MEMINFO,
            ("proc/self/cgroup", "5:cpu:/\n4:hugetlb,memory:/docker/1f\n"),
            ("sys/fs/cgroup/memory/memory.limit_in_bytes", "8000\n"),
            ("sys/fs/cgroup/memory/memory.usage_in_bytes", "5000\n"),
            ("sys/fs/cgroup/memory/memory.stat", "total_active_file 70\n"),
        ];
        assert_eq!(available_with(&files).unwrap(), 3070);
    }

    #[test]
    fn a_missing_folder_is_measured_where_it_will_be_and_not_made() {
        let parent = tempfile::tempdir().unwrap();
        let folder = parent.path().join("not/yet");
        assert_eq!(nearest_existing_folder(&folder).unwrap(), parent.path());
        assert!(ThisMachine.disk_free(&folder).unwrap() > 0);
        assert!(!parent.path().join("not").exists());
    }

    #[test]
    fn a_file_is_no_scratch_folder() {
        let file = tempfile::NamedTempFile::new().unwrap();
        for path in [file.path().to_owned(), file.path().join("below")] {
            let error = ThisMachine.disk_free(&path).unwrap_err();
            assert_eq!(error.kind(), io::ErrorKind::NotADirectory);
        }
    }
}
