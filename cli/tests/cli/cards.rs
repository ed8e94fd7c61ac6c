//! The commands that look at the machine's cards: `info`, `probe`, and `plan` without a budget.

use std::process::Command;

use serde_json::json;
use tallow_sim::{GIB, MIB, Quirk, Settings, Simulation};

use crate::support::{Run, tallow};

fn on(settings: Settings, command: &mut Command) -> Run {
    let simulation = Simulation::new(&settings).unwrap();
    simulation.apply(command);
    let run = Run::of(command);
    assert_eq!(simulation.report().unwrap().violations, []);
    run
}

fn two_cards() -> Settings {
    Settings::new().cards([24 * GIB, 8 * GIB]).contents(false)
}

#[test]
fn info_lists_each_card_and_what_a_limit_leaves_of_it() {
    let mut command = tallow(["info", "--json"]);
    let run = on(two_cards(), command.env("TALLOW_CONF", "limit:10GiB"));
    let devices = &run.expect_status(0).json()["devices"];
    let sizes = |card: usize| ["total", "free", "available"].map(|key| devices[card][key].clone());
    assert_eq!(sizes(0), [24 * GIB, 24 * GIB, 10 * GIB]);
    assert_eq!(sizes(1), [8 * GIB; 3]);

    let text = on(two_cards(), &mut tallow(["info"])).stdout;
    let name = devices[1]["name"].as_str().unwrap();
    assert!(name.len() > 3 && text.contains(name) && text.contains("8.00 GiB"));
}

#[test]
fn probe_finds_the_whole_of_an_empty_card_and_less_beside_a_context() {
    let probe = || tallow(["probe", "--device", "1", "--json"]);
    for settings in [two_cards(), two_cards().quirk(Quirk::NoVirtualMemory)] {
        let answer = on(settings, &mut probe()).expect_status(0).json();
        assert_eq!(answer, json!({ "device": 1, "largest_block": 8 * GIB }));
    }
    let answer = on(two_cards().charges(true), &mut probe()).json();
    assert!((7 * GIB..8 * GIB - MIB).contains(&answer["largest_block"].as_u64().unwrap()));
}

#[test]
fn a_wrong_ordinal_is_bad_input_and_a_machine_without_cards_fails_the_check() {
    let run = on(two_cards(), &mut tallow(["probe", "--device", "2"]));
    assert!(run.expect_status(2).stderr.contains("no GPU 2"));

    let none = || Settings::new().cards([]);
    on(none(), &mut tallow(["probe"])).expect_status(1);
    let run = on(none(), &mut tallow(["info", "--json"])).expect_status(0);
    assert_eq!(run.json(), json!({ "devices": [] }));
}

#[test]
fn plan_measures_the_cards_that_it_is_to_use() {
    let job = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&job, "[[stages]]").unwrap();
    let plan = |settings, devices| {
        let mut command = tallow(["plan", "--json", "--devices", devices]);
        on(settings, command.arg(job.path()))
    };
    let budget = |devices| plan(two_cards(), devices).json()["budgets"]["device"].clone();
    assert_eq!(budget("1"), 24 * GIB - 24 * GIB / 10);
    assert_eq!(budget("2"), 7 * GIB);
    plan(two_cards(), "3").expect_status(2);
    let run = plan(Settings::new().cards([]), "1").expect_status(2);
    assert!(run.stderr.contains("give the device budget"));
}
