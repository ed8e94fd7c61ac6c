//! `tallow report` and `tallow export`.

use std::fs;
use std::path::Path;
use std::process::Command;

use serde_json::Value;

use crate::support::{Run, tallow};

const PLAIN: &str =
    "op,id,bytes,stream\na,1,3000000,0\na,2,0,0\na,3,500,1\nf,1,,0\nf,2,,0\na,4,2000000,0\n";

const HOSTILE_LABEL: &str = "</script><img src=x onerror=alert(1)>/*DATA*/&amp;";

fn run_in(folder: &Path, arguments: &[&str], status: i32) -> Value {
    Run::of(tallow(arguments).arg("--json").current_dir(folder))
        .expect_status(status)
        .json()
}

fn hostile_page(folder: &Path) -> String {
    let trace = format!(
        "op,id,bytes,stream,label\na,1,5000000,0,{HOSTILE_LABEL}\na,2,700,0,small\nf,2,,0,\n"
    );
    fs::write(folder.join("<b>run.csv"), trace).unwrap();
    run_in(folder, &["report", "<b>run.csv", "-o", "page.html"], 0);
    fs::read_to_string(folder.join("page.html")).unwrap()
}

#[test]
fn exports_replay_with_the_same_peak() {
    let folder = tempfile::tempdir().unwrap();
    let run = |arguments: &[&str]| run_in(folder.path(), arguments, 0);
    fs::write(folder.path().join("run.csv"), PLAIN).unwrap();
    for (file, first_byte) in [("run.pickle", 0x80), ("run.json", b'{')] {
        run(&["export", "run.csv", "--format", "pytorch", "-o", file]);
        assert_eq!(fs::read(folder.path().join(file)).unwrap()[0], first_byte);
        assert_eq!(
            run(&["replay", file, "--hold-work"])["peak_live"],
            3_000_500
        );
    }
}

#[test]
fn a_failure_leaves_every_file_as_it_was() {
    let folder = tempfile::tempdir().unwrap();
    let files = [
        ("run.csv", PLAIN),
        ("damaged.csv", "op,id,bytes\nf,1,\n"),
        ("page.html", "older"),
    ];
    for (name, contents) in files {
        fs::write(folder.path().join(name), contents).unwrap();
    }
    for (trace, page, cause) in [
        ("damaged.csv", "page.html", "line 2"),
        ("run.csv", "./run.csv", "the trace being read"),
        ("run.csv", "missing/page.html", "no folder"),
    ] {
        let failure = run_in(folder.path(), &["report", trace, "-o", page], 2);
        assert!(
            failure["error"].as_str().unwrap().contains(cause),
            "{failure}"
        );
    }
    for (name, contents) in files {
        assert_eq!(
            fs::read_to_string(folder.path().join(name)).unwrap(),
            contents
        );
    }
}

#[test]
fn labels_and_file_names_reach_the_page_as_data() {
    let page = hostile_page(tempfile::tempdir().unwrap().path());
    let (_, data) = page.split_once("type=\"application/json\">").unwrap();
    let data: Value = serde_json::from_str(data.split('<').next().unwrap()).unwrap();
    assert_eq!(data["owners_at_peak"][0]["name"], HOSTILE_LABEL);
    assert_eq!(data["title"], "<b>run.csv");
}

#[test]
#[ignore = "needs `chromium` on the PATH"]
fn a_browser_draws_every_chart_and_shows_labels_as_text() {
    use std::os::unix::fs::MetadataExt;

    let folder = tempfile::tempdir().unwrap();
    hostile_page(folder.path());
    let is_root = fs::metadata(folder.path()).unwrap().uid() == 0;
    let mut browser = Command::new("chromium");
    browser
        .args([
            "--headless",
            "--disable-gpu",
            "--no-first-run",
            "--enable-logging=stderr",
        ])
        .args([
            "--disable-background-networking",
            "--disable-component-update",
            "--disable-sync",
        ])
        .args(is_root.then_some("--no-sandbox"))
        .arg(format!(
            "--user-data-dir={}/profile",
            folder.path().display()
        ))
        .arg("--dump-dom")
        .arg(folder.path().join("page.html"));
    let run = Run::of(&mut browser).expect_status(0);
    assert!(!run.stderr.contains(":CONSOLE"), "{}", run.stderr);

    let (body, _scripts) = run.stdout.split_once("<script").unwrap();
    assert_eq!(body.matches("<svg").count(), 4);
    assert!(!body.contains("NaN") && !body.contains("undefined"));
    assert!(
        body.contains("</i>&lt;/script&gt;&lt;img src=x onerror=alert(1)&gt;/*DATA*/&amp;amp;<")
    );
    assert!(body.contains(">&lt;b&gt;run.csv</h1>"));
}

#[test]
fn what_is_still_live_is_listed_for_a_stretch_of_time() {
    let report = |table: &str, options: &[&str]| {
        let trace = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&trace, table).unwrap();
        Run::of(tallow(["report"]).arg(trace.path()).args(options))
    };
    let timed = "op,id,bytes,time_us,label\n\
        a,1,4096,0,weights\na,2,2048,2000000,cache\na,3,512,3000000,scratch\n\
        a,4,1024,5000000,in flight\nf,3,,6000000,\n";
    let stretch = ["--from", "1s", "--to", "4s", "--json"];
    let object = report(timed, &stretch).expect_status(0).json();
    let cache = serde_json::json!([{ "name": "cache", "bytes": 2048, "blocks": 1 }]);
    assert_eq!(object["owners_at_end"], cache);
    assert_eq!(report(timed, &["--json"]).json()["live_at_end"], 7168);
    let text = report(timed, &stretch[..4]).stdout;
    assert!(
        text.ends_with("from 1.00s to 4.00s: 2.00 KiB\n    2.00 KiB  \"cache\"\n"),
        "{text}"
    );

    for (table, options, words) in [
        (timed, &["--from", "7s"][..], "past the trace's end"),
        (timed, &["--from", "3s", "--to", "2s"], "later than"),
        ("op,id,bytes\na,1,8\n", &["--to", "2s"], "has none"),
    ] {
        assert!(
            report(table, options)
                .expect_status(2)
                .stderr
                .contains(words)
        );
    }
}
