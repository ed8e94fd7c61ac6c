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
    record_on(GIB, file, settings, program)
}

fn record_on(card: u64, file: &str, settings: &str, program: impl FnOnce(Cuda)) -> PathBuf {
    let path = Path::new(env!("CARGO_TARGET_TMPDIR")).join(file);
    let prepare = |child: &mut Command| {
        let _ = fs::remove_file(&path);
        child.env(
            "TALLOW_CONF",
            format!("trace:{},{settings}", path.display()),
        );
    };
    tallow_sim::isolated_with(
        Settings::new().cards([card]).contents(false),
        prepare,
        |sim| {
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
        },
    );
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
        let plain = with_label("=table", || cuda.alloc(2 * MIB)).unwrap();
        cuda.free(plain).unwrap();
        assert_eq!(allocate("logits", 16 * MIB, side), Err(Code::OUT_OF_MEMORY));
    });
    let text = fs::read_to_string(&trace).unwrap();
    for op in ["a", "d", "f", "s", "map", "unmap", "oom", "frame"] {
        assert!(text.contains(&format!("\n{op},")), "no {op} in {text}");
    }
    assert_eq!(report(&trace)["peak_live"], 62 * MIB);
}

#[test]
fn plain_allocations_are_recorded_and_replayed_as_the_drivers() {
    let trace = record_on(8 * GIB, "plain.csv", "backtraces:true", |cuda| {
        cuda.free(cuda.alloc(3000 * MIB).unwrap()).unwrap();
        with_label("weights", || cuda.alloc(6000 * MIB).unwrap());
        cuda.alloc_async(100 * MIB, STREAM).unwrap();
    });
    let replay = |capacity, status| {
        let mut command = tallow(["replay", "--json", "--capacity", capacity]);
        Run::of(command.arg(&trace)).expect_status(status).json()
    };
    assert_eq!(replay("1GiB", 1)["refusal"]["bytes"], 3000 * MIB);
    assert_eq!(replay("4GiB", 1)["refusal"]["bytes"], 6000 * MIB);
    let figures = replay("8GiB", 0);
    assert_eq!(figures["calls"]["cuMemAlloc_v2"], 2, "{figures}");
    assert!(figures["ns_per_op"].is_number());

    let report = report(&trace);
    assert_eq!(
        [&report["peak_live"], &report["peak_reserved"]],
        [6100 * MIB; 2]
    );
    assert_eq!(report["owners_at_peak"][0]["name"], "weights");
    let text = fs::read_to_string(trace).unwrap();
    assert!(text.find("\nframe,").unwrap() < text.find("\nd,").unwrap());
}

#[test]
fn no_label_becomes_a_formula_and_each_reads_back() {
    const LABELS: [&str; 7] = ["=1+1", "+a", "-a", "@a", "'=a", " =a", "=SUM(A1,\"b\")"];
    let trace = record("formulas.csv", "", |cuda| {
        for (label, size) in LABELS.into_iter().zip((1..=7).rev()) {
            with_label(label, || cuda.alloc_async(size * MIB, STREAM).unwrap());
        }
    });
    let text = fs::read_to_string(&trace).unwrap();
    let allocations = text.lines().filter(|row| row.starts_with("a,"));
    let fields = allocations.map(|row| row.splitn(11, ',').last().unwrap());
    let expected = [
        "'=1+1",
        "'+a",
        "'-a",
        "'@a",
        "''=a",
        "' =a",
        "\"'=SUM(A1,\"\"b\"\")\"",
    ];
    assert_eq!(fields.collect::<Vec<_>>(), expected);
    let report = report(&trace);
    let owners = report["owners_at_peak"].as_array().unwrap().iter();
    assert_eq!(
        owners.map(|owner| &owner["name"]).collect::<Vec<_>>(),
        LABELS
    );
}

#[test]
fn a_ring_leaves_alone_what_another_process_has_written_since_it_began() {
    let theirs = "their ring\n".repeat(50);
    let path = Path::new(env!("CARGO_TARGET_TMPDIR")).join("shared-ring.csv");
    let with_tag = |tag| path.with_extension(format!("{}{tag}.csv", std::process::id()));
    record("shared-ring.csv", "trace_ring:99", |cuda| {
        // The second is from a process with the same id, as in another container.
        let others = [&path, &with_tag("")];
        others
            .iter()
            .for_each(|file| fs::write(file, &theirs).unwrap());
        serve(cuda, 1);
        tallow::write_trace().unwrap();
        cuda.alloc_async(512, STREAM).unwrap();
        tallow::write_trace().unwrap();
        for file in others {
            assert_eq!(fs::read_to_string(file).unwrap(), theirs);
        }
        fs::remove_file(with_tag("")).unwrap();
        fs::rename(with_tag("-2"), &path).unwrap();
    });
    assert_served(&report(&path), 4);
}

#[test]
fn a_ring_replaces_an_earlier_runs_file_and_then_holds_it() {
    tallow_sim::isolated(Settings::new(), |_| {
        let folder = tempfile::tempdir().unwrap();
        let (link, path) = (folder.path().join("link"), folder.path().join("ring.csv"));
        fs::write(&path, "earlier\n".repeat(50)).unwrap();
        std::os::unix::fs::symlink(&path, &link).unwrap();
        (tallow::Config::default()
            .trace(&link)
            .trace_ring(9)
            .install())
        .unwrap();
        tallow::write_trace().unwrap();
        assert!(fs::read_to_string(&path).unwrap().starts_with("# tallow"));
        assert!(fs::File::open(&path).unwrap().try_lock().is_err());
        assert_eq!(fs::read_dir(&folder).unwrap().count(), 2);
    });
}

#[test]
fn a_ring_that_cannot_be_written_leaves_the_one_before() {
    let trace = record("full-disk.csv", "trace_ring:9999", |cuda| {
        serve(cuda, 1);
        tallow::write_trace().unwrap();
        serve(cuda, 4000);
        let limit = libc::rlimit {
            rlim_cur: 100_000,
            rlim_max: 100_000,
        };
        // SAFETY: `limit` is valid, and the signal gets no handler.
        unsafe {
            libc::signal(libc::SIGXFSZ, libc::SIG_IGN);
            libc::setrlimit(libc::RLIMIT_FSIZE, &limit);
        }
        let error = tallow::write_trace().unwrap_err().to_string();
        assert!(error.contains("too large"), "{error}");
        let draft = format!("full-disk.csv.{}.part", std::process::id());
        assert!(!Path::new(env!("CARGO_TARGET_TMPDIR")).join(draft).exists());
    });
    assert_served(&report(&trace), 3);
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
