//! Runs other programs so that none outlives this one.

#![allow(unsafe_code)]

use std::os::unix::process::{CommandExt, ExitStatusExt};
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

/// Runs `command`, and all that it starts but daemons, to their end. A signal to stop goes to all.
pub fn run(command: &mut Command) -> io::Result<Ending> {
    let received = Arc::new(AtomicUsize::new(0));
    for signal in [SIGINT, SIGTERM, SIGHUP]
        .into_iter()
        .filter(|&one| !is_ignored(one))
    {
        signal_hook::flag::register_usize(signal, Arc::clone(&received), signal as usize)?;
    }
    // SAFETY: the call changes only a setting of this process: orphans become its children.
    unsafe { libc::prctl(libc::PR_SET_CHILD_SUBREAPER, 1) };
    let child = tie_to_this_thread(command).spawn()?.id();
    let (mut status, mut deadline) = (None, None);
    loop {
        status = reap(child).or(status);
        let (signal, now) = (received.load(Relaxed) as i32, Instant::now());
        let is_ending = signal != 0 || status.is_some();
        let remaining = if is_ending { descendants() } else { Vec::new() };
        if let Some(status) = status.filter(|_| remaining.is_empty()) {
            let was_stopped = signal != 0;
            return Ok(Ending {
                status,
                was_stopped,
            });
        } else if signal != 0 && deadline.is_none() {
            deadline = Some(now + GRACE);
            // Ctrl-C has reached them already, and a second one often means "at once".
            send(signal, if signal == SIGINT { &[] } else { &remaining });
        } else if deadline.is_some_and(|deadline| now > deadline) {
            send(SIGKILL, &remaining);
        }
        thread::sleep(POLL_INTERVAL);
    }
}

/// As SIGHUP is under `nohup`.
fn is_ignored(signal: i32) -> bool {
    // SAFETY: zeros are a valid `sigaction`, and with no new action the call only fills it.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal, std::ptr::null(), &raw mut action);
        action.sa_sigaction == libc::SIG_IGN
    }
}

/// Collects every child that has ended, and returns the status of `child` if that is among them.
fn reap(child: u32) -> Option<ExitStatus> {
    let next = || {
        let mut status = 0;
        // SAFETY: the call writes only to `status`.
        let id = unsafe { libc::waitpid(-1, &raw mut status, libc::WNOHANG) };
        (id > 0).then(|| (id as u32 == child).then(|| ExitStatus::from_raw(status)))
    };
    std::iter::from_fn(next).flatten().last()
}

fn send(signal: i32, processes: &[u32]) {
    for &process in processes {
        // SAFETY: the call touches no memory.
        unsafe { libc::kill(process as i32, signal) };
    }
}

/// Those that are still running. A daemon, such as a compiler's cache, has left the session.
fn descendants() -> Vec<u32> {
    // SAFETY: the call touches no memory.
    let session = unsafe { libc::getsid(0) }.to_string();
    let with_parent = |entry: fs::DirEntry| {
        let id: u32 = entry.file_name().to_str()?.parse().ok()?;
        let stat = fs::read(entry.path().join("stat")).ok()?;
        // The state, parent, group and session follow the program's name, which may hold anything.
        let stat = String::from_utf8_lossy(&stat);
        let mut fields = stat.rsplit_once(')')?.1.split_whitespace();
        fields.next().filter(|&state| state != "Z")?;
        let parent: u32 = fields.next()?.parse().ok()?;
        (fields.nth(1)? == session).then_some((id, parent))
    };
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    let all = Vec::from_iter(entries.filter_map(with_parent));
    let (mut found, mut next) = (vec![process::id()], 0);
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
