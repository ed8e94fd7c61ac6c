//! Programs that record themselves, and what the commands make of their traces.

#![allow(unsafe_code)]

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::Value;
use tallow::with_label;
use tallow_sim::cuda::{Cuda, Stream};
use tallow_sim::{Code, GIB, MIB, Settings};

use crate::support::{Run, tallow};

const STREAM: Stream = Stream::PER_THREAD;

/// Runs `program` in a new process with `TALLOW_CONF=trace:FILE,SETTINGS`, and returns the file.
fn record(file: &str, settings: &str, program: impl FnOnce(Cuda)) -> PathBuf {
    let path = Path::new(env!("CARGO_TARGET_TMPDIR")).join(file);
    let prepare = |child: &mut Command| {
        let _ = fs::remove_file(&path);
        child.env(
            "TALLOW_CONF",
            format!("trace:{},{settings}", path.display()),
        );
    };
    tallow_sim::isolated_with(Settings::new().cards([GIB]), prepare, |sim| {
        tallow::install().unwrap();
        let entry_point = |name: &_| {
            let entry = tallow::__private::entry_points()
                .iter()
                .find(|(known, _)| *known == name);
            entry.map(|&(_, address)| address)
        };
        // SAFETY: each entry point has the signature of the driver's function of that name.
        let cuda = unsafe { sim.cuda().through(entry_point) };
        cuda.bind(0).unwrap();
        program(cuda);
    });
    path
}

/// Holds 300 MiB of weights, and 100 MiB of activations at a time.
fn serve(cuda: Cuda, requests: usize) {
    with_label("weights, \"f16\"", || {
        cuda.alloc_async(300 * MIB, STREAM).unwrap()
    });
    for _ in 0..requests {
        let block = with_label("activations", || {
            cuda.alloc_async(100 * MIB, STREAM).unwrap()
        });
        cuda.free_async(block, STREAM).unwrap();
    }
}

fn report(trace: &Path) -> Value {
    let mut command = tallow(["report", "--json", "-o"]);
    Run::of(command.arg(trace.with_extension("html")).arg(trace))
        .expect_status(0)
        .json()
}

#[track_caller]
fn assert_served(report: &Value, ops: u64) {
    assert_eq!(
        (&report["ops"], &report["peak_live"]),
        (&ops.into(), &(400 * MIB).into())
    );
    assert_eq!(report["owners_at_peak"][0]["name"], "weights, \"f16\"");
}

#[test]
fn a_stream_is_complete_at_exit() {
    let report = report(&record("stream.csv", "backtraces:true", |cuda| {
        serve(cuda, 50)
    }));
    assert_served(&report, 101);
    assert_eq!(report["simulated"], false);
    assert_eq!(report["peak_reserved"], 400 * MIB);
}

#[test]
fn every_kind_of_row_is_written_and_read() {
    let trace = record("every-row.csv", "backtraces:true,limit:64MiB", |cuda| {
        let device = tallow::device(0).unwrap();
        let side = cuda.create_stream().unwrap();
        let allocate = |label, bytes, stream| with_label(label, || cuda.alloc_async(bytes, stream));
        let layers = [0; 8].map(|_| allocate("layers", 6 * MIB, STREAM).unwrap());
        let pool = device.create_pool("scratch");
        let scratch = device.with_pool(&pool, || allocate("mask, \"causal\"", 1000, side));
        for layer in layers.into_iter().step_by(2) {
            cuda.free_async(layer, STREAM).unwrap();
        }
        cuda.synchronize(STREAM).unwrap();
        allocate("kv-cache", 36 * MIB, side).unwrap();
        cuda.free_async(scratch.unwrap().unwrap(), side).unwrap();
        assert_eq!(allocate("logits", 16 * MIB, side), Err(Code::OUT_OF_MEMORY));
    });
    let text = fs::read_to_string(&trace).unwrap();
    for op in ["a", "f", "s", "map", "unmap", "oom", "frame"] {
        assert!(text.contains(&format!("\n{op},")), "no {op} in {text}");
    }
    assert_eq!(report(&trace)["peak_live"], 60 * MIB + 1000);
}

#[test]
fn a_crash_loses_nothing_from_before_the_last_wait() {
    let copy = Path::new(env!("CARGO_TARGET_TMPDIR")).join("crash-copy.csv");
    record("crash.csv", "", |cuda| {
        serve(cuda, 5);
        cuda.synchronize(STREAM).unwrap();
        fs::copy(copy.with_file_name("crash.csv"), &copy).unwrap();
    });
    assert_served(&report(&copy), 11);
}

#[test]
fn a_ring_is_written_when_memory_runs_out_and_counts_older_blocks() {
    let trace = record("ring.csv", "trace_ring:11", |cuda| {
        serve(cuda, 1000);
        assert!(
            !Path::new(env!("CARGO_TARGET_TMPDIR"))
                .join("ring.csv")
                .exists()
        );
        assert_eq!(cuda.alloc_async(GIB, STREAM), Err(Code::OUT_OF_MEMORY));
    });
    assert_served(&report(&trace), 11);
    assert!(
        fs::read_to_string(trace)
            .unwrap()
            .lines()
            .last()
            .unwrap()
            .starts_with("oom,,1073741824,")
    );
}

#[test]
fn an_observed_program_is_shown_as_tallow_would_serve_it() {
    let report = report(&record("observed.csv", "observe_only:true", |cuda| {
        serve(cuda, 3)
    }));
    assert_served(&report, 7);
    assert_eq!(report["simulated"], true);
}

#[test]
fn the_name_can_carry_the_process_id() {
    record("worker-{pid}.csv", "", |_| {
        let own = format!(
            "{}/worker-{}.csv",
            env!("CARGO_TARGET_TMPDIR"),
            std::process::id()
        );
        fs::remove_file(own).unwrap();
    });
}

#[test]
fn a_file_that_another_process_records_to_is_left_alone() {
    let path = Path::new(env!("CARGO_TARGET_TMPDIR")).join("taken.csv");
    tallow_sim::isolated(Settings::new(), |_| {
        fs::write(&path, "theirs").unwrap();
        let theirs = fs::File::open(&path).unwrap();
        theirs.lock().unwrap();
        tallow::Config::default().trace(&path).install().unwrap();
        assert_eq!(fs::read_to_string(&path).unwrap(), "theirs");
        fs::remove_file(path.with_extension(format!("{}.csv", std::process::id()))).unwrap();
    });
}

#[test]
fn a_trace_that_cannot_be_written_fails_the_installation() {
    tallow_sim::isolated(Settings::new(), |_| {
        let error = |config: tallow::Config| config.install().unwrap_err().to_string();
        let nowhere = tallow::Config::default().trace("/no/such/folder/run.csv");
        assert!(error(nowhere.clone()).contains("/no/such/folder/run.csv"));
        assert!(error(nowhere.trace_ring(10)).contains("/no/such/folder/run.csv"));
        assert!(error(tallow::Config::default().trace_ring(10)).contains("add trace:FILE"));
    });
}

#[test]
fn what_is_live_at_exit_is_listed() {
    let log = Path::new(env!("CARGO_TARGET_TMPDIR")).join("live-at-exit.log");
    record("live-at-exit.csv", "live_at_exit:true", |cuda| {
        serve(cuda, 1);
        let log = fs::File::create(&log).unwrap();
        // SAFETY: both descriptors are open.
        unsafe { libc::dup2(std::os::fd::AsRawFd::as_raw_fd(&log), libc::STDERR_FILENO) };
    });
    let log = fs::read_to_string(log).unwrap();
    assert!(
        log.contains("300.00 MiB is still live on GPU 0") && log.contains("weights"),
        "{log}"
    );
    assert!(!log.contains("activations"), "{log}");
}
