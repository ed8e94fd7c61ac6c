//! What holds for every command.

use crate::support::{Run, tallow};

#[test]
fn version_names_the_program() {
    let run = Run::of(&mut tallow(["--version"])).expect_status(0);
    assert_eq!(
        run.stdout.trim(),
        concat!("tallow ", env!("CARGO_PKG_VERSION"))
    );
}

#[test]
fn a_usage_error_is_bad_input_and_still_one_json_object() {
    let run = Run::of(&mut tallow(["completions", "cobol", "--json"])).expect_status(2);
    assert!(run.json()["error"].as_str().unwrap().contains("cobol"));
    assert!(run.stderr.contains("cobol"));
}

#[test]
fn completions_know_the_options() {
    let run = Run::of(&mut tallow(["completions", "bash"])).expect_status(0);
    assert!(run.stdout.contains("--json"));
}

#[test]
fn a_closed_pipe_is_no_error() {
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    let run = Run::of(tallow(["completions", "bash"]).stdout(writer)).expect_status(0);
    assert_eq!(run.stderr, "");
}

#[test]
fn no_color_wins_over_forced_colour() {
    let mut command = tallow(["completions", "cobol"]);
    command.env("CLICOLOR_FORCE", "1");
    assert!(Run::of(&mut command).stderr.contains('\x1b'));
    assert!(
        !Run::of(command.env("NO_COLOR", "1"))
            .stderr
            .contains('\x1b')
    );
}
