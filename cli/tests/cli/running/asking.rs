//! `tallow top`, and the commands that ask one process.

use std::io::{BufRead, BufReader};
use std::path::Path;

use serde_json::json;
use tallow_sim::MIB;

use super::*;

fn report(trace: &Path, arguments: &[&str]) -> Value {
    let mut command = tallow(["report", "--json"]);
    (Run::of(command.arg(trace).args(arguments)).expect_status(0)).json()
}

#[test]
fn top_shows_every_process_by_card() {
    let machine = Machine::new();
    let (mut first, second) = (machine.server(), machine.server());
    first.must("generate", 256);
    first.send("load", 2000);
    first.must("start", 1);
    first.must("load", 64);

    let sample = Run::of(&mut tallow(["top", "--json"]))
        .expect_status(0)
        .json();
    let devices = |server: &Server| {
        let mut processes = sample["processes"].as_array().unwrap().iter();
        &processes.find(|one| one["pid"] == server.pid()).unwrap()["devices"]
    };
    let (card, other) = (&devices(&first)[0], &devices(&first)[1]);
    let figures = ["allocated", "reserved", "cached", "peak_allocated"];
    assert_eq!(
        figures.map(|key| &card[key]),
        [128, 384, 256, 384].map(|size| size * MIB)
    );
    assert_eq!([&card["failures"], &card["misses"]], [1, 9]);
    assert_eq!(card["pools"][0]["name"], "default");
    assert_eq!(card["owners"][0]["name"], "unlabelled");
    assert_eq!(other["allocated"], 64 * MIB);
    assert!(card["card"] == devices(&second)[0]["card"] && card["card"] != other["card"]);

    let text = first.ask("top", &[&second.pid().to_string()]).stdout;
    assert!(text.contains("these hold 512.00 MiB of 1.00 GiB"), "{text}");
    assert_eq!(text.matches(" server ").count(), 3, "{text}");
}

#[test]
fn a_leak_is_traced_to_its_function_with_no_restart() {
    let machine = Machine::new();
    let mut server = machine.server();
    let mut growth = tallow(["growth", &server.pid().to_string(), "--json"]);
    let growth = growth.stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut growth = growth.spawn().unwrap();
    let mut notes = BufReader::new(growth.stderr.take().unwrap()).lines();
    assert!(notes.next().unwrap().unwrap().starts_with("Watching"));
    for _ in 0..20 {
        server.must("leak", 32);
        server.must("generate", 8);
        thread::sleep(Duration::from_millis(20));
    }
    // SAFETY: the process is a child that has not been waited for.
    unsafe { libc::kill(growth.id() as i32, libc::SIGINT) };

    let growth: Value = serde_json::from_slice(&growth.wait_with_output().unwrap().stdout).unwrap();
    let change = &growth["devices"][0];
    assert_eq!(
        [&change["allocated_before"], &change["allocated"]],
        [128 * MIB, 768 * MIB]
    );
    let mut grown = change["grown"].as_array().unwrap().iter();
    let leak = grown.find(|owner| !owner["function"].is_null()).unwrap();
    assert_eq!(leak["name"], "remember_conversation");
    assert_eq!(
        leak["sites"][0]["frames"],
        json!(["remember_conversation", "serve", "main"])
    );
    assert_eq!(server.json("snapshot", &[])["backtraces"], "false");
}

#[test]
fn stacks_switch_on_and_off_and_growth_counts_from_a_saved_snapshot() {
    let machine = Machine::new();
    let (mut server, other) = (machine.server(), machine.server());
    let file = NamedTempFile::new().unwrap();
    let path = file.path().to_str().unwrap();
    // So that the blocks below are hits, on a route that was made while stacks were off.
    server.must("generate", 256);
    server.json("snapshot", &["-o", path]);
    server.json("stacks", &["all"]);
    server.must("leak", 8);
    server.must("leak", 8);
    assert_eq!(server.json("stacks", &["off"])["backtraces_before"], "true");
    server.must("leak", 2);

    let text = server.ask("growth", &["--since", path]).stdout;
    assert!(
        text.contains("16.00 MiB  remember_conversation (2 blocks)"),
        "{text}"
    );
    assert!(text.contains("2.00 MiB  unlabelled (1 block)"), "{text}");
    let refusal = other.ask("growth", &["--since", path]).expect_status(2);
    assert!(refusal.stderr.contains("of another process"));
    fs::write(path, "op,id\n").unwrap();
    let refusal = server.ask("growth", &["--since", path]).expect_status(2);
    assert!(refusal.stderr.contains("not from `tallow snapshot -o`"));
}

#[test]
fn the_last_report_can_be_had_and_the_first_is_printed_without_a_logger() {
    let machine = Machine::new();
    let mut server = machine.server_with(&[("RUST_LOG", "off")]);
    assert_eq!(server.json("oom", &[])["report"], Value::Null);
    assert_eq!(
        [900, 950].map(|size| server.send("load", size)),
        [OUT_OF_MEMORY; 2]
    );
    assert_eq!(server.json("oom", &[])["report"]["requested"], 950 * MIB);
    assert!(
        server
            .ask("oom", &[])
            .stdout
            .contains("950.00 MiB was asked for")
    );
    let errors = server.errors();
    assert!(
        errors.starts_with("tallow: GPU 0 is out of memory: 900.00 MiB"),
        "{errors}"
    );
    assert_eq!(errors.matches("is out of memory").count(), 1);

    let mut logging = machine.server();
    logging.send("load", 900);
    assert_eq!(logging.errors().matches("is out of memory").count(), 1);
}

#[test]
fn a_trim_gives_idle_pages_back() {
    let machine = Machine::new();
    let mut server = machine.server();
    server.must("generate", 512);
    let trimmed = server.json("trim", &["--keep", "384MiB"]);
    assert_eq!(trimmed["devices"][0]["released"], 256 * MIB);
    server.json("trim", &[]);
    assert_eq!(machine.spawn(&[]).started().send("free", 0), 1024 - 2 * 128);
    let refusal = server.ask("trim", &["--device", "1"]).expect_status(2);
    assert!(refusal.stderr.contains("does not use GPU 1"));
}

#[test]
fn a_trim_starts_no_primary_context_in_a_program_that_has_its_own() {
    let machine = Machine::new();
    let mut server = machine.spawn(&[]);
    server.must("own-context", 0);
    server.must("generate", 512);
    server.wait_until_it_listens();
    server.finish();
    let retains = || {
        machine
            .0
            .report()
            .unwrap()
            .calls_of("cuDevicePrimaryCtxRetain")
    };
    let untrimmed = retains();

    let mut server = machine.spawn(&[]);
    server.must("own-context", 0);
    server.must("generate", 512);
    server.wait_until_it_listens();
    assert_eq!(
        server.json("trim", &[])["devices"][0]["released"],
        512 * MIB
    );
    server.finish();
    assert_eq!(retains(), 2 * untrimmed);
}

#[test]
fn a_limit_binds_until_it_is_lifted() {
    let machine = Machine::new();
    let mut server = machine.server();
    server.must("generate", 512);
    assert_eq!(
        server.json("limit", &["25%"])["devices"][0]["reserved"],
        256 * MIB
    );
    assert_eq!(server.send("generate", 512), OUT_OF_MEMORY);
    assert!(
        server
            .ask("limit", &["1MiB"])
            .stderr
            .contains("still in use")
    );
    server.json("limit", &["none"]);
    server.must("generate", 512);
    server.ask("limit", &["lots"]).expect_status(2);
}

#[test]
fn a_late_recording_has_right_totals_and_shows_what_stayed() {
    for settings in ["", "observe_only:true"] {
        let (machine, folder) = (Machine::new(), tempfile::tempdir().unwrap());
        let mut server = machine.server_with(&[("TALLOW_CONF", settings)]);
        let trace = folder.path().join("late run.csv");
        server.must("plain", 30);
        server.json("stacks", &["all"]);
        server.json("record", &["start", trace.to_str().unwrap()]);
        let again = server.ask("record", &["start", trace.to_str().unwrap()]);
        assert!(again.expect_status(2).stderr.contains("already"));
        server.must("generate", 256);
        server.must("leak", 16);
        server.json("record", &["stop"]);
        server.must("leak", 500);

        let whole = report(&trace, &[]);
        assert_eq!(whole["peak_live"], (128 + 30 + 256) * MIB);
        assert_eq!(whole["live_at_end"], (128 + 30 + 16) * MIB);
        if settings.is_empty() {
            assert_eq!(whole["peak_reserved"], (128 + 30 + 256) * MIB);
            assert_eq!(whole["owners_at_end"][1]["name"], "plain allocations");
        }
        let stayed = json!([{ "name": "remember_conversation", "bytes": 16 * MIB, "blocks": 1 }]);
        assert_eq!(report(&trace, &["--from", "1us"])["owners_at_end"], stayed);
        server.ask("record", &["stop"]).expect_status(2);
    }
}

#[test]
fn a_recording_replaces_an_earlier_trace_and_no_other_file() {
    let (machine, file) = (Machine::new(), NamedTempFile::new().unwrap());
    let (server, start) = (machine.server(), ["start", file.path().to_str().unwrap()]);
    for _ in 0..2 {
        server.json("record", &start);
        server.json("record", &["stop"]);
    }
    fs::write(&file, "weights").unwrap();
    server.ask("record", &start).expect_status(2);
    assert_eq!(fs::read_to_string(&file).unwrap(), "weights");
}

#[test]
fn a_recording_warns_if_few_of_its_blocks_will_have_a_stack() {
    let (machine, folder) = (Machine::new(), tempfile::tempdir().unwrap());
    let (server, trace) = (machine.server(), folder.path().join("run.csv"));
    for (stacks, warns) in [("on", true), ("1MiB", false), ("off", false)] {
        server.json("stacks", &[stacks]);
        let start = server.ask("record", &["start", trace.to_str().unwrap()]);
        let errors = start.expect_status(0).stderr;
        assert_eq!(errors.contains("few blocks"), warns, "{stacks}: {errors}");
        server.json("record", &["stop"]);
    }
}

#[test]
fn a_recording_ends_whole_at_its_cap_or_at_the_exit() {
    let (machine, folder) = (Machine::new(), tempfile::tempdir().unwrap());
    let (mut server, trace) = (machine.server(), folder.path().join("run.csv"));
    let start = |server: &Server, cap| {
        server.ask(
            "record",
            &["start", trace.to_str().unwrap(), "--max-size", cap],
        )
    };
    assert!(
        start(&server, "100")
            .expect_status(2)
            .stderr
            .contains("takes more than")
    );
    start(&server, "20kB").expect_status(0);
    (0..100).for_each(|_| server.must("generate", 8));
    assert!((19_900..=20_000).contains(&trace.metadata().unwrap().len()));
    assert_eq!(report(&trace, &[])["peak_live"], 136 * MIB);
    assert!(
        server
            .ask("snapshot", &[])
            .stdout
            .contains("reached its size cap")
    );

    start(&server, "1MB").expect_status(0);
    server.must("leak", 2);
    server.finish();
    assert_eq!(report(&trace, &[])["live_at_end"], 130 * MIB);
}

#[test]
fn rings_are_written_on_request() {
    let (machine, folder) = (Machine::new(), tempfile::tempdir().unwrap());
    let [own, late] = ["own.csv", "late.csv"].map(|name| folder.path().join(name));
    let settings = format!("trace:{},trace_ring:20", own.display());
    let mut server = machine.server_with(&[("TALLOW_CONF", &settings)]);
    server.json("record", &["start", late.to_str().unwrap(), "--ring", "20"]);
    (0..5).for_each(|_| server.must("generate", 64));
    assert!(!own.exists());
    server.json("record", &["write"]);
    for trace in [own, late] {
        assert_eq!(report(&trace, &[])["peak_live"], 192 * MIB);
    }
}

#[test]
fn what_cannot_be_done_is_said() {
    let machine = Machine::new();
    let server = machine.server_with(&[("TALLOW_CONF", "observe_only:true")]);
    for (command, arguments, words) in [
        ("trim", &[][..], "only observes"),
        ("record", &["write"], "records nothing"),
        ("record", &["start", "/dev/null"], "not an ordinary file"),
        (
            "record",
            &["start", "/no/such/folder.csv"],
            "/no/such/folder.csv",
        ),
        ("record", &["start", "two\nlines"], "one line"),
        ("stacks", &["maybe"], "on, all, off"),
    ] {
        let run = server.ask(command, arguments).expect_status(2);
        assert!(run.stderr.contains(words), "{run:#?}");
    }
}

#[test]
fn a_dry_run_names_the_programs_functions_by_default() {
    let script = r#"printf 'start 0 load 64 generate 128' | "$0" run -- "$1""#;
    let mut run = tallow([
        "sim",
        "--json",
        "--",
        "sh",
        "-c",
        script,
        env!("CARGO_BIN_EXE_tallow"),
    ]);
    let verdict = Run::of(run.arg(&*SERVER)).expect_status(0).json();
    let owners = verdict["owners_at_peak"][0].as_array().unwrap().iter();
    let names: Vec<_> = owners.map(|owner| &owner["name"]).collect();
    assert_eq!(names, ["generate", "load_weights"]);
}
