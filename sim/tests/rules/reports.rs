//! The harness itself: it fails when it should, and its report is whole.

use std::process::{self, Command};

use tallow_sim::{Error, Simulation, isolated_with};

use super::*;

fn break_a_rule(sim: Sim) {
    sim.block_end(1);
}

#[test]
#[should_panic = "OutsideBlock"]
fn a_violation_fails_a_test_even_across_a_crash() {
    on_card(|sim, _| {
        break_a_rule(sim);
        process::abort();
    });
}

#[test]
#[should_panic = "the child failed"]
fn a_failure_in_the_child_fails_a_test() {
    on_card(|_, _| process::exit(101));
}

#[test]
#[should_panic = "did not reach the end"]
fn an_early_exit_fails_a_test() {
    on_card(|_, _| process::exit(0));
}

#[test]
#[should_panic = "timed out"]
fn a_hang_fails_a_test() {
    let shorten = |command: &mut Command| _ = command.env("TALLOW_SIM_TIMEOUT", "1");
    isolated_with(settings(), shorten, |sim| {
        sim.cuda().bind(0).unwrap();
        let _held = sim.hold(OWN, &[]).unwrap();
        sim.cuda().synchronize(OWN).unwrap();
    });
}

#[test]
fn a_driver_in_use_cannot_be_loaded_again() {
    on_card(|_, _| assert!(matches!(Sim::load(&settings()), Err(Error::AlreadyLoaded))));
}

#[test]
fn calls_that_take_no_lock_are_counted() {
    on_card(|sim, cuda| {
        let ask = || (0..10).for_each(|_| _ = cuda.current());
        ask();
        on_thread(cuda, || {
            ask();
            cuda.init().unwrap();
        });
        assert_eq!(sim.calls("cuCtxGetCurrent"), 21);
    });
}

#[test]
fn a_report_adds_up_the_processes_of_a_run() {
    let simulation = Simulation::new(&settings()).unwrap();
    for question in [
        "Plain free of an async block; async free of a plain one",
        "An event query from a host function",
    ] {
        let mut command = Command::new(env!("CARGO_BIN_EXE_tallow-conformance"));
        let output = simulation
            .apply(command.args(["ask", question]))
            .output()
            .unwrap();
        assert!(output.status.success(), "{output:?}");
    }
    let report = simulation.report().unwrap();
    assert_eq!(
        (report.calls["cuInit"], report.peak_bytes),
        (2, vec![34 * MIB, 0])
    );
    assert_eq!(report.violations[0].rule, Rule::CallFromCallback);
}

#[test]
fn the_conformance_program_reports_a_card_that_differs() {
    let compare = |card: Settings| {
        let mut command = Command::new(env!("CARGO_BIN_EXE_tallow-conformance"));
        let simulation = Simulation::new(&card).unwrap();
        simulation
            .apply(command.args(["compare", "granularity in MiB"]))
            .output()
            .unwrap()
            .status
            .code()
    };
    assert_eq!(compare(settings()), Some(0));
    assert_eq!(compare(settings().quirk(Quirk::NoVirtualMemory)), Some(1));
    assert_eq!(compare(settings().cards([])), Some(2));
}
