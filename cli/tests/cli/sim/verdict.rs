//! What a run ends with.

use std::os::unix::process::CommandExt;
use std::process::Command;

use serde_json::{Value, json};

use super::Folder;
use crate::support::{Run, tallow};

const MIB: u64 = 1 << 20;

/// Builds program.c and runs it with `arguments`. Returns the run and its report.
fn run(options: &str, arguments: &str) -> (Run, Value) {
    run_script(options, &format!("exec ./program {arguments}"))
}

/// In the `script`, `hold MIB` returns once a process in the background holds that much.
fn run_script(options: &str, script: &str) -> (Run, Value) {
    let folder = Folder::with(&[("program.c", include_str!("program.c"))]);
    let script = format!(
        "cc program.c -lcuda -o program; mkfifo ready
         hold() {{ ./program hold $1 > ready & read line < ready; }}
         {script}"
    );
    let mut command = folder.sim(&format!("{options} --report report.json"), &script);
    let run = Run::of(heeding_ctrl_c(&mut command));
    let report = serde_json::from_str(&folder.read("report.json"));
    let report = report.unwrap_or_else(|_| panic!("no report: {run:#?}"));
    (run, report)
}

/// A shell starts its background jobs with that signal ignored, and these tests may be one.
#[allow(unsafe_code)]
fn heeding_ctrl_c(command: &mut Command) -> &mut Command {
    // SAFETY: it makes one system call, which is allowed between fork and exec.
    unsafe {
        command.pre_exec(|| {
            libc::signal(libc::SIGINT, libc::SIG_DFL);
            Ok(())
        })
    }
}

#[test]
fn a_program_that_fits_is_told_the_smallest_card() {
    let (run, report) = run("--gpu 24GiB --allowance 512MiB", "allocate 1024");
    let run = run.expect_status(0);
    assert_eq!(run.stdout, "allocated 1024 MiB\n");
    for words in [
        "kernels are not run",
        "it fits.",
        "peak 1.00 GiB of 24.00 GiB; the smallest card that would do: 1.50 GiB",
        "Not seen: the CUDA context",
    ] {
        assert!(run.stderr.contains(words), "{words}: {run:#?}");
    }
    assert_eq!(report["fits"], true);
    assert_eq!(report["peak_bytes"], json!([1024 * MIB]));
    assert_eq!(report["smallest_card_bytes"], json!([1536 * MIB]));
    assert_eq!(report["calls"]["cuMemAllocAsync"], 1);
    assert_eq!(report["violations"], json!([]));
}

#[test]
fn each_card_has_its_own_peak() {
    let (_, report) = run("--gpu 64MiB --gpu 2GiB", "allocate 128 1");
    assert_eq!(report["peak_bytes"], json!([0, 128 * MIB]));
    assert_eq!(report["outcome"], "fits");
}

#[test]
fn running_out_of_memory_fails_and_claims_no_size() {
    let (run, report) = run("--gpu 1GiB", "allocate 2048");
    assert!(run.expect_status(1).stderr.contains("does not fit"));
    assert_eq!(report["fits"], false);
    assert_eq!(report["exit_code"], 7);
    assert_eq!(report["smallest_card_bytes"], json!([null]));
}

#[test]
fn a_program_that_survives_a_refusal_does_not_fit() {
    let (run, report) = run("--gpu 4GiB", "retry 5120");
    let said = run.expect_status(1).stderr;
    assert!(
        said.contains("was refused 5.00 GiB more on card 0"),
        "{said}"
    );
    assert!(!said.contains("would do: "), "{said}");
    assert_eq!(report["outcome"], "out_of_memory");
    assert_eq!(report["exit_code"], 0);
    assert_eq!(report["refusals"][0]["bytes"], 5120 * MIB);
    assert_eq!(report["smallest_card_bytes"], json!([null]));
}

#[test]
fn the_processes_of_a_run_share_its_cards() {
    let two = "hold 6016; ./program allocate 6016 || true; kill $!";
    let (_, report) = run_script("--gpu 8GiB", two);
    assert_eq!(report["outcome"], "out_of_memory");
    let (_, report) = run_script("--gpu 16GiB", two);
    assert_eq!(report["outcome"], "fits");
    assert_eq!(report["peak_bytes"], json!([2 * 6016 * MIB]));
}

#[test]
fn a_process_that_is_killed_gives_its_memory_back() {
    let in_turn = "hold 6016; kill -9 $!; wait; ./program allocate 6016";
    let (_, report) = run_script("--gpu 8GiB", in_turn);
    assert_eq!(report["outcome"], "fits");
    assert_eq!(report["peak_bytes"], json!([6016 * MIB]));
}

#[test]
fn a_supervisors_signal_ends_every_process_and_gives_the_verdict() {
    // The output ends only when the process in the background has.
    let (run, report) = run_script("", "hold 64; kill -TERM $PPID; sleep 600");
    assert!(run.expect_status(0).stderr.contains("when it was stopped"));
    assert_eq!(report["stopped"], true);
    assert_eq!(report["peak_bytes"], json!([64 * MIB]));
}

#[test]
fn the_build_the_driver_and_nvidia_smi_agree_on_a_model() {
    let script = "echo $CUDA_COMPUTE_CAP; ./program describe 2; hold 64
        nvidia-smi --query-gpu=name,compute_cap,memory.total,memory.used --format=csv; kill $!";
    let (run, _) = run_script("--gpu RTX4090", script);
    let expected = "89\nallocated 2 MiB\n8.9\n\
                    name, compute_cap, memory.total [MiB], memory.used [MiB]\n\
                    NVIDIA GeForce RTX 4090 (simulated), 8.9, 24564 MiB, 64 MiB\n";
    assert_eq!(run.expect_status(0).stdout, expected);
    let (run, _) = run_script("", "echo $CUDA_COMPUTE_CAP; ./program describe 2");
    assert_eq!(run.stdout, "80\nallocated 2 MiB\n8.0\n");
}

#[test]
fn the_users_own_compute_capability_is_kept() {
    let script = "echo $CUDA_COMPUTE_CAP; nvidia-smi --query-gpu=compute_cap --format=csv,noheader";
    let folder = Folder::with(&[]);
    let with = |value| {
        Run::of(
            folder
                .sim("--gpu t4", script)
                .env("CUDA_COMPUTE_CAP", value),
        )
    };
    assert_eq!(with("90a").stdout, "90a\n9.0\n");
    assert!(
        with("new")
            .expect_status(2)
            .stderr
            .contains("CUDA_COMPUTE_CAP")
    );
}

#[test]
fn a_program_that_links_cudnn_nccl_and_nvml_runs_and_is_checked() {
    let folder = Folder::with(&[("main.c", include_str!("libraries.c"))]);
    let run = |argument| {
        let script = format!("cc main.c -lcudnn -lnccl -lnvidia-ml -lcuda; ./a.out {argument}");
        Run::of(&mut folder.sim("--gpu t4", &script))
    };
    assert_eq!(
        run("").expect_status(0).stdout,
        "rank 2, Tesla T4 (simulated), 64 MiB\n"
    );
    assert!(
        run("late")
            .expect_status(1)
            .stderr
            .contains("ncclAllGather")
    );
}

#[test]
fn a_tight_fit_fails_only_when_an_allowance_was_asked_for() {
    let (warned, report) = run("--gpu 1GiB", "allocate 768");
    assert!(warned.expect_status(0).stderr.contains("may be too small"));
    assert_eq!(report["outcome"], "tight");

    let (exact, _) = run("--gpu 1GiB --allowance 256MiB", "allocate 768");
    exact.expect_status(0);
    let (failed, report) = run("--gpu 1GiB --allowance 257MiB", "allocate 768");
    failed.expect_status(1);
    assert_eq!(report["fits"], false);
}

#[test]
fn a_broken_driver_rule_fails_a_program_that_succeeded() {
    for work in ["immediate", "late", "until-waited"] {
        let (run, report) = run(&format!("--work {work}"), "use-after-free 4");
        let said = run.expect_status(1).stderr;
        assert!(said.contains("Broken driver rules") && !said.contains("it fits"));
        assert_eq!(report["fits"], Value::Null);
        assert_eq!(report["exit_code"], 0);
        assert_eq!(report["violations"].as_array().unwrap().len(), 1);
    }
}

#[test]
fn an_interrupted_server_still_gets_its_verdict() {
    let (run, report) = run("", "serve 64");
    run.expect_status(0);
    assert_eq!(report["peak_bytes"], json!([64 * MIB]));
}

#[test]
fn json_is_alone_on_standard_output() {
    let (run, report) = run("--json", "allocate 64");
    assert_eq!(run.json(), report);
    assert!(run.stderr.contains("allocated 64 MiB"));
}

#[test]
fn a_command_that_uses_no_card_is_not_said_to_fit() {
    let folder = Folder::with(&[]);
    let idle = Run::of(&mut folder.sim("--json", "true")).expect_status(0);
    assert_eq!(idle.json()["outcome"], "unused");
    let failed = Run::of(&mut folder.sim("--json", "exit 3")).expect_status(1);
    assert_eq!(failed.json()["outcome"], "failed");
    assert_eq!(failed.json()["fits"], Value::Null);
}

#[test]
fn bad_input_is_named_and_nothing_is_run() {
    let folder = Folder::with(&[]);
    for (options, cause) in [
        ("--gpu lots", "rtx4090"),
        ("--pace soon", "soon"),
        ("--gpu 24", "give a unit"),
        ("--report missing/report.json", "missing/report.json"),
    ] {
        let run = Run::of(&mut folder.sim(options, "echo ran")).expect_status(2);
        assert!(run.stderr.contains(cause), "{run:#?}");
        assert_eq!(run.stdout, "");
    }
    let run = Run::of(&mut tallow(["sim", "--", "no-such-program"])).expect_status(2);
    assert!(run.stderr.contains("cannot run `no-such-program`"));
}

#[test]
fn workers_that_are_each_given_a_card_do_not_share_one() {
    let script = "hold 6016; CUDA_VISIBLE_DEVICES=1 ./program allocate 4096; kill $!";
    let (_, report) = run_script("--gpu 8GiB --gpu 8GiB", script);
    assert_eq!(report["outcome"], "fits");
    assert_eq!(report["peak_bytes"], json!([6016 * MIB, 4096 * MIB]));
}

#[test]
fn a_process_in_the_background_counts() {
    let script = "(sleep 0.3; ./program allocate 2048) &";
    let (_, report) = run_script("--gpu 1GiB", script);
    assert_eq!(report["outcome"], "out_of_memory");
}

#[test]
fn a_program_that_ignores_ctrl_c_is_ended_all_the_same() {
    let (_, report) = run_script("", "trap '' INT; hold 64; kill -INT $PPID; sleep 600");
    assert_eq!(
        (&report["stopped"], &report["exit_code"]),
        (&json!(true), &Value::Null)
    );
}
