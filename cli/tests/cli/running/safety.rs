//! It must be safe to leave on: other users, bad peers, and programs that do odd things.

use std::io::Read;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};

use super::*;

fn address(name: &str) -> SocketAddr {
    SocketAddr::from_abstract_name(name).unwrap()
}

/// What the socket `name` answers to `bytes` before it hangs up.
fn exchange(name: &str, bytes: &[u8]) -> String {
    let mut stream = UnixStream::connect_addr(&address(name)).unwrap();
    let mut answer = String::new();
    // It may hang up before it has read everything.
    let _ = stream.write_all(bytes);
    let _ = stream.read_to_string(&mut answer);
    answer
}

/// Listens as a process on the same machine as `server` would.
fn pose_beside(server: &Server, token: usize) -> UnixListener {
    let name = server.socket().unwrap();
    let [start, user, _, machine, _] = Vec::from_iter(name.split('/'))[..] else {
        panic!("{name}");
    };
    let name = format!("{start}/{user}/{}/{machine}/{token:x}", std::process::id());
    UnixListener::bind_addr(&address(&name)).unwrap()
}

/// Runs `work` on a thread that is another user's. The system call changes one thread alone.
fn as_another_user<T: Send>(work: impl FnOnce() -> T + Send) -> Option<T> {
    // SAFETY: the call takes any numbers.
    let change = || unsafe { libc::syscall(libc::SYS_setresuid, 4711, 4711, 4711) } == 0;
    thread::scope(|scope| scope.spawn(|| change().then(work)).join().unwrap())
}

#[test]
fn another_user_can_neither_ask_nor_be_asked() {
    let machine = Machine::new();
    let mut server = machine.server();
    server.must("generate", 256);
    let name = server.socket().unwrap();
    let requests = [&b"tallow/1 status\n"[..], b"tallow/1 trim - 0\n"];
    let Some(answers) = as_another_user(|| requests.map(|request| exchange(&name, request))) else {
        return eprintln!("SKIPPED: only root can become another user");
    };
    assert_eq!(answers, ["", ""]);
    assert_eq!(server.mib("reserved"), 384);
    assert!(exchange(&name, requests[0]).starts_with("tallow/1 ok {"));

    let (start, _) = name.rsplit_once('/').unwrap();
    let squat = || UnixListener::bind_addr(&address(&format!("{start}/0"))).unwrap();
    let squatter = as_another_user(squat).unwrap();
    assert_eq!(
        server.json("top", &[])["processes"]
            .as_array()
            .unwrap()
            .len(),
        1
    );
    assert_eq!(squatter.accept().unwrap().0.read(&mut [0]).unwrap(), 0);
}

#[test]
fn callers_that_send_nonsense_or_nothing_harm_nobody() {
    let machine = Machine::new();
    let mut server = machine.server();
    let name = server.socket().unwrap();
    let _silent = [(); 8].map(|()| UnixStream::connect_addr(&address(&name)).unwrap());
    for line in [
        "\n",
        "tallow/2 status\n",
        "tallow/1 trim\n",
        "tallow/1 limit - -5\n",
    ] {
        assert!(exchange(&name, line.as_bytes()).starts_with("tallow/1 no "));
    }
    for bytes in [&b"\xff\xfe\n"[..], &[b'x'; 1 << 20]] {
        assert_eq!(exchange(&name, bytes), "");
    }
    // It hangs up before the answer, which must not raise SIGPIPE.
    let mut hasty = UnixStream::connect_addr(&address(&name)).unwrap();
    hasty.shutdown(std::net::Shutdown::Read).unwrap();
    hasty.write_all(b"tallow/1 snapshot\n").unwrap();
    server.must("generate", 256);
    assert_eq!(server.mib("reserved"), 384);
    server.finish();
}

#[test]
fn peers_that_are_slow_lie_or_speak_another_version_are_passed_over() {
    const ANSWERS: [&[u8]; 6] = [
        b"tallow/2 ok 1 1 newer\n",
        b"\xff\x00\x1b\n",
        b"tallow/1 ok 1 2",
        b"tallow/1 ok -1 x y\n",
        &[b'x'; 1 << 16],
        b"tallow/1 ok 18446744073709551615 18446744073709551615 \x1b[2Jliar\n",
    ];
    let machine = Machine::new();
    let (mut idle, mut server) = (machine.server(), machine.server());
    idle.must("generate", 704);
    for (token, answer) in ANSWERS.into_iter().enumerate() {
        let peer = pose_beside(&server, token);
        let answer = move |stream: std::io::Result<UnixStream>| {
            let mut stream = stream.unwrap();
            let _ = stream.write_all(answer);
            let _ = stream.read_to_end(&mut Vec::new());
        };
        thread::spawn(move || peer.incoming().for_each(answer));
    }
    server.must("load", 600);
    assert_eq!(server.send("load", 600), OUT_OF_MEMORY);
    let errors = server.errors();
    assert!(
        errors.contains(r"\u{1b}[2Jliar") && !errors.contains('\x1b'),
        "{errors}"
    );

    let sample = Run::of(&mut tallow([
        "top",
        &std::process::id().to_string(),
        "--json",
    ]))
    .json();
    assert_eq!(
        sample["unreachable"].as_array().unwrap().len(),
        ANSWERS.len()
    );
    assert!(sample.to_string().contains("another version"));
}

#[test]
fn a_stopped_peer_is_named_and_does_nothing_that_it_was_asked_meanwhile() {
    let machine = Machine::new();
    let [mut stopped, mut idle, mut server] = [(); 3].map(|()| machine.server());
    stopped.must("generate", 128);
    idle.must("generate", 384);
    stopped.stop();
    server.must("load", 400);
    assert_eq!(server.send("load", 400), OUT_OF_MEMORY);
    let row = format!("process {}, which does not answer", stopped.pid());
    assert!(server.errors().contains(&row), "{}", server.errors());

    let mut late = UnixStream::connect_addr(&address(&stopped.socket().unwrap())).unwrap();
    late.write_all(b"tallow/1 trim - 0\n").unwrap();
    late.shutdown(std::net::Shutdown::Both).unwrap();
    assert!(
        stopped
            .ask("trim", &[])
            .expect_status(1)
            .stderr
            .contains("may be stopped")
    );
    stopped.signal(libc::SIGCONT);
    assert_eq!(stopped.mib("reserved"), 256);
}

#[test]
fn a_killed_process_leaves_nothing_although_its_forked_child_lives() {
    let machine = Machine::new();
    let mut server = machine.server();
    server.must("fork", 0);
    let _keeps_the_child = server.child.stdin.take();
    let processes = server.json("top", &[])["processes"].clone();
    assert_eq!(processes.as_array().unwrap().len(), 1);
    server.signal(libc::SIGKILL);
    server.child.wait().unwrap();
    wait_until(|| server.socket().is_none());
}

#[test]
fn a_forked_worker_answers_under_its_own_id_and_shares_its_cache() {
    let machine = Machine::new();
    let mut server = machine.spawn(&[]);
    let worker = server.send("hand-over", 0) as u32;
    let mut server = server.started();
    server.must("generate", 704);
    wait_until(|| socket_of(worker).is_some());
    assert_eq!(server.socket(), None);

    machine.server().must("load", 600);
    let snapshot = Run::of(&mut tallow(["snapshot", &worker.to_string(), "--json"]));
    let snapshot = snapshot.expect_status(0).json();
    assert_eq!(snapshot["devices"][0]["allocated"], 128 << 20);
    server.finish();
}

#[test]
fn the_program_sees_no_socket_and_may_close_all_descriptors() {
    let machine = Machine::new();
    let mut server = machine.server();
    assert_eq!(server.send("sockets", 0), 0);
    server.must("close-all", 0);
    assert_eq!(server.mib("allocated"), 128);
}

#[test]
fn a_program_runs_as_before_where_the_channel_is_forbidden() {
    let machine = Machine::new();
    for call in [libc::SYS_socket, libc::SYS_bind, libc::SYS_close_range] {
        let mut server = machine.spawn(&[("RUST_LOG", "info")]);
        server.must("forbid", call);
        let mut server = server.started();
        wait_until(|| server.errors().contains("cannot reach this process"));
        assert_eq!(server.send("load", 1000), OUT_OF_MEMORY);
        server.must("generate", 512);
        server.finish();
    }
}

#[test]
fn one_setting_turns_it_all_off() {
    let machine = Machine::new();
    let mut idle = machine.server();
    idle.must("generate", 704);
    let mut server = machine
        .spawn(&[("TALLOW_CONF", "background:false")])
        .started();
    assert_eq!((server.send("threads", 0), server.socket()), (1, None));
    assert_eq!(server.send("load", 600), OUT_OF_MEMORY);
    assert_eq!(idle.mib("reserved"), 832);
    let refusal = server.ask("snapshot", &[]).expect_status(2);
    assert!(refusal.stderr.contains("background:false"));
}
