//! Several programs on one card.

use tallow_sim::MIB;

use super::*;

/// How many of so many requests fail, if two servers take them in turn or in a row, by lot.
fn failures(servers: &mut [Server; 2], requests: usize) -> usize {
    let mut random = fastrand::Rng::with_seed(1);
    let mut serve = |_: &_| servers[random.usize(..2)].send("generate", random.i64(400..=760)) != 0;
    (0..requests).filter(&mut serve).count()
}

#[test]
fn two_servers_whose_peaks_do_not_fit_together_serve_a_thousand_requests() {
    let machine = Machine::new();
    let mut servers = [machine.server(), machine.server()];
    assert_eq!(failures(&mut servers, 1000), 0, "{}", servers[0].errors());
    drop(servers);

    let alone = || {
        machine
            .spawn(&[("TALLOW_CONF", "background:false")])
            .started()
    };
    let failed = failures(&mut [alone(), alone()], 1000);
    println!("with background:false, {failed} of the same requests fail");
    assert!(failed >= 250);
}

#[test]
fn every_kind_of_request_gets_a_neighbours_idle_pages() {
    let machine = Machine::new();
    let mut idle = machine.server();
    for command in ["load", "plain", "create"] {
        idle.must("generate", 704);
        machine.server().must(command, 600);
    }
}

#[test]
fn nobody_gets_what_a_program_has_told_the_drivers_pool_to_keep() {
    let machine = Machine::new();
    let (mut keeper, mut other) = (machine.server(), machine.server());
    keeper.must("keep", 512);
    keeper.must("generate", 704);
    other.must("load", 256);
    for command in ["load", "plain", "create"] {
        assert_eq!(other.send(command, 256), OUT_OF_MEMORY);
    }
    keeper.must("generate", 384);
}

#[test]
fn the_headroom_is_refilled_from_a_neighbours_cache() {
    let machine = Machine::new();
    let (mut idle, mut busy) = (machine.server(), machine.server());
    idle.must("generate", 512);
    busy.must("load", 250);
    assert!(busy.send("free", 0) >= 1024 / 16);
    assert!(
        idle.mib("reserved") >= 512,
        "it gives no more than is needed"
    );
}

#[test]
fn a_request_that_cannot_succeed_costs_no_neighbour_its_cache_and_names_them() {
    let machine = Machine::new();
    let (mut other, mut server) = (machine.server(), machine.server());
    other.must("load", 300);
    other.must("generate", 128);
    assert_eq!(server.send("load", 600), OUT_OF_MEMORY);
    assert_eq!(other.mib("reserved"), 556);

    let neighbour = serde_json::json!({ "pid": other.pid(), "name": "server", "bytes": 556 * MIB });
    assert_eq!(
        server.json("oom", &[])["report"]["neighbours"][0],
        neighbour
    );
    let row = format!("556.00 MiB  process {} (server)", other.pid());
    assert!(server.errors().contains(&row), "{}", server.errors());
}

#[test]
fn nobody_is_asked_for_a_limits_sake_or_on_another_card_or_machine() {
    let (machine, elsewhere) = (Machine::new(), Machine::new());
    let on_second_card = machine.server_with(&[("CUDA_VISIBLE_DEVICES", "1")]);
    let mut idle = [machine.server(), on_second_card, elsewhere.server()];
    idle.iter_mut().for_each(|one| one.must("generate", 512));
    let mut server = machine.server_with(&[("TALLOW_CONF", "limit:500MiB")]);
    assert_eq!(server.send("load", 400), OUT_OF_MEMORY);
    assert_eq!(idle[0].mib("reserved"), 640);

    server.json("limit", &["none"]);
    server.must("load", 760);
    assert_eq!(
        idle.each_ref().map(|one| one.mib("reserved")),
        [128, 640, 640]
    );
}
