use std::process::Command;

use serde_json::Value;
use tallow_sim::{GIB, MIB, Quirk, Settings, Simulation};

use crate::support::{Run, tallow};

fn examine(settings: Settings, conf: &str, status: i32) -> Value {
    let simulation = Simulation::new(&settings).unwrap();
    let mut command: Command = tallow(["doctor", "--json"]);
    let run = Run::of(simulation.apply(command.env("TALLOW_CONF", conf))).expect_status(status);
    assert_eq!(simulation.report().unwrap().violations, []);
    run.json()
}

#[test]
fn healthy_cards_pass_the_self_test() {
    let diagnosis = examine(Settings::new().cards([GIB, 2 * GIB]), "", 0);
    assert_eq!(diagnosis["driver"]["simulated"], true);
    let card = &diagnosis["devices"][1];
    assert_eq!(
        (&card["total"], &card["mode"]),
        (&(2 * GIB).into(), &"defragmenting".into())
    );
    assert_eq!(
        card["self_test"],
        "defragmented, reused, released, data intact"
    );
}

#[test]
fn the_mode_follows_the_card_and_the_settings() {
    let mode = |settings, conf| examine(settings, conf, 0)["devices"][0]["mode"].clone();
    assert_eq!(
        mode(Settings::new().quirk(Quirk::NoVirtualMemory), ""),
        "caching"
    );
    assert_eq!(mode(Settings::new(), "observe_only:true"), "observing");
    assert_eq!(mode(Settings::new(), "enabled:false"), "off");
}

#[test]
fn a_problem_is_named_and_fails_the_check() {
    for (settings, problem) in [
        (Settings::new().cards([]), "no GPU"),
        (Settings::new().cards([16 * MIB]), "the self-test failed"),
        (
            Settings::new().quirk(Quirk::NoPools),
            "no stream-ordered allocator",
        ),
    ] {
        let diagnosis = examine(settings, "", 1);
        assert!(
            diagnosis["problems"][0].as_str().unwrap().contains(problem),
            "{diagnosis}"
        );
    }
    assert!(
        examine(Settings::new(), "slak:1", 2)["error"]
            .as_str()
            .unwrap()
            .contains("slak")
    );
}
