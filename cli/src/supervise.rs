//! Runs other programs so that none outlives this one.

#![allow(unsafe_code)]

use std::os::unix::process::CommandExt;
use std::process::{Command, ExitStatus};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};
use std::{fs, io, process, thread};

use signal_hook::consts::{SIGHUP, SIGINT, SIGKILL, SIGTERM};

const POLL_INTERVAL: Duration = Duration::from_millis(10);
/// How long a program gets to end after it has been told to. Supervisors kill after ten seconds.
const GRACE: Duration = Duration::from_secs(5);

/// How a program ended.
#[derive(Clone, Copy)]
pub struct Ending {
    pub status: ExitStatus,
    /// It was told to, as a server is.
    pub was_stopped: bool,
}

/// Has the kernel kill the program when the thread that starts it ends.
pub fn tie_to_this_thread(command: &mut Command) -> &mut Command {
    let tie = || {
        // SAFETY: the call changes only a setting of the new process.
        unsafe { libc::prctl(libc::PR_SET_PDEATHSIG, SIGKILL) };
        Ok(())
    };
    // SAFETY: `tie` makes one system call, which is allowed between fork and exec.
    unsafe { command.pre_exec(tie) }
}

/// Runs `command` to its end. A signal to stop goes to it and all that it has started.
pub fn run(command: &mut Command) -> io::Result<Ending> {
    let received = Arc::new(AtomicUsize::new(0));
    for signal in [SIGINT, SIGTERM, SIGHUP] {
        signal_hook::flag::register_usize(signal, Arc::clone(&received), signal as usize)?;
    }
    // SAFETY: the call changes only a setting of this process: orphans become its children.
    unsafe { libc::prctl(libc::PR_SET_CHILD_SUBREAPER, 1) };
    let mut child = tie_to_this_thread(command).spawn()?;
    let (mut status, mut told) = (None, None);
    loop {
        status = status.map_or_else(|| child.try_wait(), |status| Ok(Some(status)))?;
        let signal = received.load(Relaxed) as i32;
        // Ctrl-C has reached them already, and a program may take its time over that.
        let must_end = signal != 0 && (signal != SIGINT || status.is_some());
        let remaining = if must_end {
            descendants(process::id())
        } else {
            Vec::new()
        };
        if let Some(status) = status.filter(|_| remaining.is_empty()) {
            let was_stopped = signal != 0;
            return Ok(Ending {
                status,
                was_stopped,
            });
        } else if must_end && told.is_none() {
            told = Some(Instant::now());
            send(if signal == SIGINT { SIGTERM } else { signal }, &remaining);
        } else if told.is_some_and(|told| told.elapsed() > GRACE) {
            send(SIGKILL, &remaining);
        }
        thread::sleep(POLL_INTERVAL);
    }
}

fn send(signal: i32, processes: &[u32]) {
    for &process in processes {
        // SAFETY: the call touches no memory.
        unsafe { libc::kill(process as i32, signal) };
    }
}

/// Those that are still running.
fn descendants(ancestor: u32) -> Vec<u32> {
    let with_parent = |entry: fs::DirEntry| {
        let id: u32 = entry.file_name().to_str()?.parse().ok()?;
        let stat = fs::read(entry.path().join("stat")).ok()?;
        // The state and the parent follow the program's name, which may hold anything.
        let stat = String::from_utf8_lossy(&stat);
        let mut fields = stat.rsplit_once(')')?.1.split_whitespace();
        fields.next().filter(|&state| state != "Z")?;
        Some((id, fields.next()?.parse::<u32>().ok()?))
    };
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    let all = Vec::from_iter(entries.filter_map(with_parent));
    let (mut found, mut next) = (vec![ancestor], 0);
    while let Some(&parent) = found.get(next) {
        found.extend(
            all.iter()
                .filter(|&&(_, own)| own == parent)
                .map(|&(id, _)| id),
        );
        next += 1;
    }
    found.split_off(1)
}
