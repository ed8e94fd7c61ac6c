//! `tallow plan`.

use std::fs;

use serde_json::json;

use crate::support::{Run, tallow};

const EXAMPLE: &str = include_str!("../../../examples/plan.toml");
const BUDGETS: &str = "budgets = { device = 1000, host = 0, disk = 0 }\n";

fn plan(content: impl AsRef<[u8]>, options: &[&str]) -> Run {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("job"), content).unwrap();
    Run::of(tallow(["plan", "job"]).args(options).current_dir(&folder))
}

#[test]
fn the_example_prints_what_the_manual_shows() {
    let run = plan(EXAMPLE, &[]).expect_status(0);
    let manual = include_str!("../../../docs/limits-and-planning.md");
    assert!(run.stdout.contains("Fits"));
    assert!(manual.contains(&run.stdout), "{}", run.stdout);
}

#[test]
fn json_gives_batches_tiers_and_peaks() {
    let job = json!({
        "version": 1,
        "prefetch": 0,
        "batch_multiple": 8,
        "budgets": { "device": "1 kB", "host": 300, "disk": 0, "scratch": "spill" },
        "stages": [{ "repeat": 2, "fixed": 100, "per_item": 7, "items": 500, "kept": 300 }],
    });
    let answer = plan(job.to_string(), &["--json"]).expect_status(0).json();
    assert_eq!(
        (&answer["version"], &answer["fits"]),
        (&json!(1), &json!(true))
    );
    assert_eq!(
        answer["peak"],
        json!({ "device": 960, "host": 300, "disk": 0 })
    );
    assert_eq!(
        answer["stages"][0],
        json!({
            "name": "stage 1",
            "steps": [{ "name": "step 1", "items": 500, "batch": 80 }],
            "kept": 300,
            "tier": "host",
            "device_peak": 960,
        })
    );
}

#[test]
fn options_win_over_the_file_and_missing_budgets_are_found() {
    let job = "[budgets]\ndevice = 1\n[[stages]]\nfixed = '1GiB'";
    let options = [
        "--device",
        "2GiB",
        "--devices",
        "2",
        "--scratch",
        "not/yet",
        "--json",
    ];
    let budgets = &plan(job, &options).expect_status(0).json()["budgets"];
    assert_eq!(budgets["device"], 2_u64 << 30);
    assert_eq!(budgets["devices"], 2);
    assert!(budgets["host"].as_u64() > Some(0) && budgets["disk"].as_u64() > Some(0));
}

#[test]
fn a_job_that_does_not_fit_fails_and_says_where() {
    let run = plan(EXAMPLE, &["--device", "2.5GiB", "--json"]).expect_status(1);
    assert_eq!(run.json()["fits"], false);
    assert_eq!(
        run.json()["shortfall"],
        json!({
            "kind": "step_too_large",
            "stage": "embed",
            "step": "step 1",
            "needed": (3072_u64 + 4) << 20,
            "budget": 2560_u64 << 20,
        })
    );
    let run = plan(EXAMPLE, &["--host", "1GiB", "--disk", "1GB"]).expect_status(1);
    assert!(run.stdout.contains("on disk"), "{run:#?}");
}

#[test]
fn a_file_reads_the_same_however_it_was_saved() {
    let clean = plan(EXAMPLE, &["--json"]).expect_status(0).stdout;
    let marked = format!("\u{feff}{}", EXAMPLE.replace('\n', "\r\n"));
    for saved in [
        marked.clone().into_bytes(),
        marked.encode_utf16().flat_map(u16::to_le_bytes).collect(),
        marked.encode_utf16().flat_map(u16::to_be_bytes).collect(),
        EXAMPLE.replace('\n', "\r").into_bytes(),
        EXAMPLE.replace("\"200GB\"", "2e11").into_bytes(),
        EXAMPLE.replace("= 512", "= 512.0").into_bytes(),
        EXAMPLE.replace("= 32", "= '32'").into_bytes(),
        EXAMPLE.replace("\"layer\"", "' layer '").into_bytes(),
    ] {
        assert_eq!(plan(saved, &["--json"]).stdout, clean);
    }
}

#[test]
fn bad_files_are_refused_with_the_cause() {
    let long_name = format!("[[stages]]\nname = '{}'", "n".repeat(201));
    for (content, cause) in [
        ("", "no `stages`"),
        ("version = 2\nnovelty = 1", "format version 2"),
        ("[[stages]]\nkeeps = 1", "unknown field `keeps`"),
        ("[[stages]]\nkept = '36 GBs'", "found \"36 GBs\" at line 3"),
        ("[[stages]]\nkept = -1", "expected a size"),
        ("[[stages]]\nkept = 1.5", "expected a whole number"),
        ("[[stages]]\nkept = true", "expected a size"),
        ("[[stages]]\nkept = '5%'", "only budgets take a share"),
        (
            "[[stages]]\nper_item = 1",
            "stage 1: step 1 gives `per_item`",
        ),
        ("[[stages]]\nfixed = 1\nsteps = [{}]", "belong in those"),
        ("[[stages]]\nrepeat = 4000000000", "the limit is 1000000"),
        ("[[stages]]\nitems = 2.5", "expected a whole number"),
        ("[[stages]]\nrepeat = 0", "nonzero"),
        (&long_name, "longer than 200"),
    ] {
        let run = plan(format!("{BUDGETS}{content}"), &[]).expect_status(2);
        assert!(run.stderr.contains(cause), "{content:?}: {run:#?}");
    }
    for (content, cause) in [
        (b"{\"stages\": [\n{\"kept\": []}]}".to_vec(), "at line 2"),
        (b"\n# caf\xe9".to_vec(), "valid UTF-8"),
        (b"```toml\n".to_vec(), "Markdown fence"),
        (vec![b' '; (16 << 20) + 1], "larger than 16.00 MiB"),
        (format!("a = {}", "[".repeat(99_999)).into(), "at line 1"),
    ] {
        let run = plan(content, &[]).expect_status(2);
        assert!(run.stderr.contains(cause), "{run:#?}");
    }
}

#[test]
fn names_stay_text_on_the_terminal() {
    let run = plan(format!("{BUDGETS}[[stages]]\nname = \"a\\nb\\u0007\""), &[]);
    assert!(run.expect_status(0).stdout.contains(r"a\nb\u{7}"));
}
