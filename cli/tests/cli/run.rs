//! `tallow run`, on C programs that know nothing of tallow.

mod functions;
mod process;
mod torch;

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use tallow_sim::{GIB, Report, Settings, Simulation};

use crate::support::{Run, tallow};

const SOURCES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/cli/run");
/// How often the program allocates.
const ROUNDS: u64 = 100;
const UNWRITABLE_TRACE: &str = "trace:nodir/x.csv,limit:20MiB";

static LINKED: LazyLock<PathBuf> =
    LazyLock::new(|| compile("stranger.c", "linked", &["-DLINKED", "-lcuda"]));
static UNLINKED: LazyLock<PathBuf> = LazyLock::new(|| compile("stranger.c", "unlinked", &[]));

pub fn compile(source: &str, name: &str, options: &[&str]) -> PathBuf {
    // Test runners that start a process for each test compile it side by side.
    let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let (staged, program) = (folder.path().join(name), folder.path().with_file_name(name));
    let mut cc = Command::new(if source.ends_with(".cpp") {
        "c++"
    } else {
        "cc"
    });
    cc.arg(Path::new(SOURCES).join(source));
    cc.arg("-L").arg(tallow_sim::libraries().unwrap());
    Run::of(cc.args(options).args(["-ldl", "-o"]).arg(&staged)).expect_status(0);
    std::fs::rename(staged, &program).unwrap();
    program
}

pub fn under_tallow(program: &Path) -> Command {
    let mut run = tallow(["run", "--"]);
    run.arg(program);
    run
}

/// The path of the preload library.
fn library() -> String {
    let found = Run::of(&mut tallow(["run", "--library", "--json"])).expect_status(0);
    found.json()["library"].as_str().unwrap().into()
}

fn simulate(command: &mut Command) -> (Run, Report) {
    let simulation = Simulation::new(&Settings::new().cards([GIB; 2])).unwrap();
    let run = Run::of(simulation.apply(command));
    let report = simulation.report().unwrap();
    assert!(report.violations.is_empty(), "{:#?}", report.violations);
    (run, report)
}

fn allocations_at_the_driver(command: &mut Command) -> u64 {
    let (run, report) = simulate(command);
    run.expect_status(0);
    report.calls_of("cuMemAllocAsync")
}

#[test]
fn every_way_to_the_driver_leads_to_tallow() {
    let ways = [
        (&*LINKED, "linked"),
        (&*LINKED, "asked"),
        (&*UNLINKED, "alias"),
        (&*UNLINKED, "soname"),
        (&*UNLINKED, "asked"),
    ];
    for (program, way) in ways {
        for per_thread in [None, Some(("PER_THREAD", "1"))] {
            let mut alone = Command::new(program);
            let alone = allocations_at_the_driver(alone.arg(way).envs(per_thread));
            let mut run = tallow(["run", "--"]);
            let run = allocations_at_the_driver(run.arg(program).arg(way).envs(per_thread));
            assert_eq!((alone, run), (ROUNDS, 0), "{way}, {per_thread:?}");
        }
    }
}

#[test]
fn it_reaches_a_program_s_children_and_can_be_nested() {
    let mut run = tallow([
        "run",
        "--",
        "sh",
        "-c",
        r#"cd / && "$0" run -- "$1" soname"#,
    ]);
    run.arg(env!("CARGO_BIN_EXE_tallow")).arg(&*UNLINKED);
    assert_eq!(allocations_at_the_driver(&mut run), 0);
}

#[test]
fn settings_reach_the_library() {
    let mut run = tallow(["run", "--"]);
    run.arg(&*LINKED).arg("linked");
    run.env("TALLOW_CONF", "enabled:false");
    assert_eq!(allocations_at_the_driver(&mut run), ROUNDS);
}

#[test]
fn the_status_and_the_output_are_the_program_s() {
    let mut run = tallow(["run", "sh", "-c", "echo $0; exit 7", "--json"]);
    assert_eq!(simulate(&mut run).0.expect_status(7).stdout, "--json\n");
}

#[test]
fn what_cannot_work_is_refused_before_the_program_starts() {
    let cache = tempfile::Builder::new().prefix("a b").tempdir().unwrap();
    let cases = [
        ("absent-program", None, "absent-program"),
        ("true", Some(("TALLOW_CONF", "slak:1")), "slak"),
        ("true", Some(("TALLOW_CONF", UNWRITABLE_TRACE)), "nodir"),
        ("true", Some(("TALLOW_CONF", "trace:/")), "trace"),
        ("true", Some(("TALLOW_CONF", "trace_ring:9")), "trace_ring"),
        (
            "true",
            Some(("XDG_CACHE_HOME", cache.path().to_str().unwrap())),
            "XDG_CACHE_HOME",
        ),
    ];
    for (program, variable, cause) in cases {
        let (run, _) = simulate(tallow(["run", "--", program]).envs(variable));
        let message = run.expect_status(2).stderr;
        assert!(message.contains(cause), "{message}");
    }
}

#[test]
fn a_program_never_runs_on_without_its_settings() {
    let mut by_hand = Command::new(&*LINKED);
    by_hand.arg("linked").env("LD_PRELOAD", library());
    let (run, report) = simulate(by_hand.env("TALLOW_CONF", UNWRITABLE_TRACE));
    assert!(run.expect_status(2).stderr.contains("nodir"));
    assert_eq!(report.calls_of("cuInit"), 0);

    let mut set_later = tallow(["run", "env", &format!("TALLOW_CONF={UNWRITABLE_TRACE}")]);
    let (run, report) = simulate(set_later.arg(&*LINKED).arg("linked"));
    assert!(run.expect_status(2).stderr.contains("nodir"));
    assert_eq!(report.calls_of("cuMemAllocAsync"), 0);
}

#[test]
fn checking_the_trace_leaves_no_file_and_spares_tools_in_other_folders() {
    let folder = tempfile::tempdir().unwrap();
    let traces = folder.path().join("traces");
    std::fs::create_dir(&traces).unwrap();
    let mut run = tallow(["run", "sh", "-c", "cd traces && ls -A"]);
    run.env("TALLOW_CONF", "trace:traces/x.csv")
        .current_dir(&folder);
    assert_eq!(simulate(&mut run).0.expect_status(0).stdout, "");
}

#[test]
fn processes_in_turn_each_keep_a_trace_and_the_next_run_replaces_the_first() {
    let folder = tempfile::tempdir().unwrap();
    for script in [r#""$0" linked && "$0" linked"#, r#""$0" linked"#] {
        let mut run = tallow(["run", "sh", "-c", script]);
        run.arg(&*LINKED).env("TALLOW_CONF", "trace:run.csv");
        simulate(run.current_dir(&folder)).0.expect_status(0);
        let allocations = std::fs::read_dir(&folder).unwrap().map(|file| {
            let text = std::fs::read_to_string(file.unwrap().path()).unwrap();
            text.matches("\na,").count() as u64
        });
        assert_eq!(allocations.collect::<Vec<_>>(), [ROUNDS; 2]);
    }
}

#[test]
fn the_runtime_gets_the_frees_that_are_not_tallow_s_even_with_no_driver() {
    let runtime = compile(
        "runtime.c",
        "libruntime.so",
        &["-DRUNTIME", "-shared", "-fPIC"],
    );
    let program = compile("runtime.c", "runtime", &[runtime.to_str().unwrap()]);
    let mut by_hand = Command::new(&program);
    Run::of(by_hand.env("LD_PRELOAD", library())).expect_status(0);
    simulate(&mut by_hand).0.expect_status(0);
    simulate(&mut under_tallow(&program)).0.expect_status(0);
}
