//! Linux's abstract Unix sockets, between processes of one user.

#![allow(unsafe_code)]

use std::io::{self, ErrorKind};
use std::os::fd::{AsRawFd, OwnedFd};
use std::time::Instant;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketAddrUnix, SocketFlags};

/// Callers queue up at a process that is stopped.
const BACKLOG: i32 = 1024;
/// How the kernel shows every user that the process's user namespace has no number for.
const STRANGER: u32 = 65534;

pub(super) struct Listener(OwnedFd);

pub(super) struct Connection {
    socket: OwnedFd,
    pid: Option<u32>,
}

/// This process's user. It fails where others could not be told from it.
pub(super) fn user() -> io::Result<u32> {
    let user = rustix::process::geteuid().as_raw();
    let knows_all = |map: String| map.split_whitespace().eq(["0", "0", "4294967295"]);
    if user == STRANGER && !knows_all(std::fs::read_to_string("/proc/self/uid_map")?) {
        return Err(ErrorKind::PermissionDenied.into());
    }
    Ok(user)
}

/// Gives the calling thread, and those that it starts, an empty table of descriptors of their own.
/// The program can then neither close theirs nor hand them to a child. They must use none of the
/// program's, and so must not log or call the driver.
pub(super) fn leave_descriptors() -> io::Result<()> {
    // SAFETY: with this flag the call closes nothing in the table that other threads use. The system
    // call predates glibc's wrapper.
    match unsafe {
        libc::syscall(
            libc::SYS_close_range,
            0,
            u32::MAX,
            libc::CLOSE_RANGE_UNSHARE,
        )
    } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

impl Listener {
    pub(super) fn bind(name: &str) -> io::Result<Self> {
        let socket = open(SocketFlags::CLOEXEC)?;
        net::bind(
            &socket,
            &SocketAddrUnix::new_abstract_name(name.as_bytes())?,
        )?;
        net::listen(&socket, BACKLOG)?;
        Ok(Self(socket))
    }

    /// Waits for a caller. `None` if it was another user's, or has gone.
    pub(super) fn accept(&self) -> io::Result<Option<Connection>> {
        match net::accept_with(&self.0, SocketFlags::CLOEXEC | SocketFlags::NONBLOCK) {
            Err(Errno::INTR | Errno::CONNABORTED) => Ok(None),
            socket => Ok(Connection::of_same_user(socket?).ok()),
        }
    }
}

impl Connection {
    /// It never waits: a full queue gives [`ErrorKind::WouldBlock`].
    pub(super) fn to(name: &str) -> io::Result<Self> {
        let socket = open(SocketFlags::CLOEXEC | SocketFlags::NONBLOCK)?;
        net::connect(
            &socket,
            &SocketAddrUnix::new_abstract_name(name.as_bytes())?,
        )?;
        Self::of_same_user(socket)
    }

    fn of_same_user(socket: OwnedFd) -> io::Result<Self> {
        let mut peer = libc::ucred {
            pid: 0,
            uid: 0,
            gid: 0,
        };
        let mut length = size_of_val(&peer) as libc::socklen_t;
        let (raw, out) = (socket.as_raw_fd(), (&raw mut peer).cast());
        // SAFETY: the call writes at most `length` bytes. rustix's form cannot hold the id 0, which
        // a process in another namespace has.
        if unsafe { libc::getsockopt(raw, libc::SOL_SOCKET, libc::SO_PEERCRED, out, &mut length) }
            != 0
        {
            return Err(io::Error::last_os_error());
        } else if peer.uid != user()? {
            return Err(ErrorKind::PermissionDenied.into());
        }
        let pid = (peer.pid > 0).then_some(peer.pid as u32);
        Ok(Self { socket, pid })
    }

    /// The other side's id, if this process can see it.
    pub(super) fn pid(&self) -> Option<u32> {
        self.pid
    }

    pub(super) fn send_line(&self, line: &str, deadline: Instant) -> io::Result<()> {
        let line = format!("{line}\n");
        let mut rest = line.as_bytes();
        while !rest.is_empty() {
            match net::send(&self.socket, rest, SendFlags::NOSIGNAL) {
                Err(Errno::AGAIN) => self.wait(PollFlags::OUT, deadline)?,
                sent => rest = &rest[sent?..],
            }
        }
        Ok(())
    }

    /// What has arrived already is read even after the deadline.
    pub(super) fn receive_line(&self, max_bytes: usize, deadline: Instant) -> io::Result<String> {
        let (mut line, mut part) = (Vec::new(), [0; 4096]);
        while line.pop_if(|last| *last == b'\n').is_none() {
            match net::recv(&self.socket, &mut part, RecvFlags::empty()) {
                Err(Errno::AGAIN) => self.wait(PollFlags::IN, deadline)?,
                Ok((0, _)) => return Err(ErrorKind::UnexpectedEof.into()),
                received => line.extend(&part[..received?.0]),
            }
            if line.len() > max_bytes {
                return Err(ErrorKind::InvalidData.into());
            }
        }
        String::from_utf8(line).map_err(|_| ErrorKind::InvalidData.into())
    }

    /// Whether the other side has hung up.
    pub(super) fn is_abandoned(&self) -> bool {
        let mut watched = [PollFd::new(&self.socket, PollFlags::empty())];
        poll(&mut watched, Some(&Timespec::default())) != Ok(0)
    }

    /// It may return early.
    fn wait(&self, events: PollFlags, deadline: Instant) -> io::Result<()> {
        let left = deadline.checked_duration_since(Instant::now());
        let left = left.and_then(|left| Timespec::try_from(left).ok());
        let left = left.ok_or(ErrorKind::TimedOut)?;
        match poll(&mut [PollFd::new(&self.socket, events)], Some(&left)) {
            Ok(_) | Err(Errno::INTR) => Ok(()),
            Err(error) => Err(error.into()),
        }
    }
}

fn open(flags: SocketFlags) -> io::Result<OwnedFd> {
    let kind = net::SocketType::STREAM;
    Ok(net::socket_with(AddressFamily::UNIX, kind, flags, None)?)
}
