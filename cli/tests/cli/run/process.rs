//! tallow leaves the rest of the process as it is: its loader, its signals and its exit.

use std::path::PathBuf;
use std::sync::LazyLock;

use super::{compile, simulate, under_tallow};

/// The settings that bring a thread, exit handlers and more locks.
const BUSY: &str = "trace:run.csv,live_at_exit:true,release_idle_after:1ms";

static SIGNALS: LazyLock<PathBuf> = LazyLock::new(|| compile("signals.c", "signals", &["-lcuda"]));

#[test]
fn a_constructor_may_use_cuda_while_another_thread_starts_to() {
    let library = compile(
        "constructor.c",
        "libconstructor.so",
        &["-DLIBRARY", "-shared", "-fPIC"],
    );
    let program = compile(
        "constructor.c",
        "constructor",
        &["-rdynamic", "-pthread", "-lcuda"],
    );
    let folder = tempfile::tempdir().unwrap();
    for settings in ["", BUSY] {
        for early_steps in 0..6 {
            let mut run = under_tallow(&program);
            run.arg(&library).arg(early_steps.to_string());
            run.env("TALLOW_CONF", settings).env("RUST_LOG", "debug");
            let (run, _) = simulate(run.current_dir(&folder));
            assert_eq!(run.status, Some(0), "{early_steps}, {settings:?}: {run:#?}");
        }
    }
}

#[test]
fn a_signal_handler_may_exit_from_inside_the_allocator() {
    let folder = tempfile::tempdir().unwrap();
    let mut run = under_tallow(&SIGNALS);
    run.arg("exit")
        .env("TALLOW_CONF", BUSY)
        .current_dir(&folder);
    let complaints = simulate(&mut run).0.expect_status(42).stderr;
    assert!(complaints.contains("events are lost"), "{complaints}");
    assert!(complaints.contains("cannot be listed"), "{complaints}");
}

#[test]
fn tallow_s_thread_takes_none_of_the_program_s_signals() {
    let mut run = under_tallow(&SIGNALS);
    run.arg("wait").env("TALLOW_CONF", "release_idle_after:1ms");
    simulate(&mut run).0.expect_status(0);
}

#[test]
fn a_thread_with_a_small_stack_can_allocate() {
    let program = compile("small_stack.c", "small_stack", &["-pthread", "-lcuda"]);
    simulate(&mut under_tallow(&program)).0.expect_status(0);
}
