//! `TALLOW_CONF`, and its page in the manual.

use std::collections::BTreeSet;

use tallow::{Config, Error};

use crate::support::*;

fn with_variable(value: &'static str, body: impl FnOnce(Sim)) {
    let set = |command: &mut std::process::Command| {
        command.env("TALLOW_CONF", value);
    };
    tallow_sim::isolated_with(card(GIB), set, body);
}

#[test]
fn the_manual_lists_every_key_and_no_other() {
    let page = include_str!("../../docs/settings.md");
    let listed = page
        .lines()
        .filter_map(|row| Some(row.strip_prefix("| `")?.split_once('`')?.0));
    assert_eq!(listed.collect::<BTreeSet<_>>(), Config::keys().collect());
}

#[test]
fn the_variable_wins_over_the_program() {
    with_variable("limit:25%", |_| {
        Config::default().limit(GIB / 2).install().unwrap();
        assert_eq!(tallow::device(0).unwrap().limit(), Some(GIB / 4));
    });
}

#[test]
fn a_wrong_variable_fails_the_installation() {
    with_variable("limits:25%", |_| {
        let error = tallow::install().unwrap_err();
        assert!(matches!(error, Error::Config(_)) && error.to_string().contains("\"limits\""));
    });
}

#[test]
fn installing_again_is_harmless_unless_it_would_change_a_setting() {
    with_variable("", |_| {
        let config = Config::default().limit(GIB / 2);
        assert_eq!(config.clone().install(), Ok(()));
        assert_eq!((tallow::install(), config.install()), (Ok(()), Ok(())));
        assert_eq!(Config::default().install(), Err(Error::AlreadyInstalled));
    });
}
