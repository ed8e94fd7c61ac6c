//! Owners that need no labels, and labels that follow work to other threads.

use std::pin::pin;
use std::task::{Context, Poll, Waker};
use std::thread;

use tallow::{Backtraces, Buffer, Config, FixedArena, with_label};

use crate::support::{GIB, MIB, OWN, Rig, card, run, run_with};

#[inline(never)]
fn load_weights(rig: &Rig, bytes: u64) -> u64 {
    rig.cuda.alloc_async(bytes, OWN).unwrap()
}

#[inline(never)]
fn grow_cache(rig: &Rig, bytes: u64) -> u64 {
    rig.cuda.alloc_async(bytes, OWN).expect("there is room")
}

fn owners(rig: &Rig) -> Vec<(String, u64)> {
    let owners = rig.device.snapshot().owners;
    let name = |owner: &tallow::Owner| owner.name().replace("hook::owners::", "");
    (owners.iter().map(|owner| (name(owner), owner.bytes))).collect()
}

#[track_caller]
fn assert_owners(rig: &Rig, expected: &[(&str, u64)]) {
    let expected = expected.iter().map(|&(name, bytes)| (name.into(), bytes));
    assert_eq!(owners(rig), Vec::from_iter(expected));
}

#[test]
fn a_block_without_a_label_belongs_to_the_innermost_function_of_the_programs_own() {
    run_with(card(GIB), Config::default().backtraces(true), |rig| {
        load_weights(rig, 8 * MIB);
        rig.free(grow_cache(rig, 4 * MIB));
        // Hits, and from two places.
        grow_cache(rig, 2 * MIB);
        grow_cache(rig, 2 * MIB);
        with_label("logits", || grow_cache(rig, MIB));
        let expected = [("load_weights", 8), ("grow_cache", 4), ("logits", 1)];
        assert_owners(rig, &expected.map(|(name, size)| (name, size * MIB)));

        let logits = rig.device.snapshot().owners.remove(2);
        assert!(logits.sites[0].frames[0].starts_with("hook::owners::grow_cache"));
        assert!(!logits.is_estimate);
    });
}

#[test]
fn samples_estimate_each_function_and_still_add_up() {
    let config = Config::default().backtraces(Backtraces::Every(MIB));
    run_with(card(GIB), config, |rig| {
        for _ in 0..3000 {
            load_weights(rig, 96 << 10);
            grow_cache(rig, 32 << 10);
        }
        let snapshot = rig.device.snapshot();
        let sum: u64 = snapshot.owners.iter().map(|owner| owner.bytes).sum();
        assert_eq!(sum, snapshot.stats.requested.current);
        for (owner, (name, size)) in owners(rig).iter().zip([("load", 96), ("grow", 32)]) {
            let truth = 3000 * (size << 10);
            let is_near = owner.1.abs_diff(truth) < truth / 4;
            assert!(owner.0.starts_with(name) && is_near, "{snapshot}");
        }
        assert!(snapshot.to_string().contains("load_weights (about "));
    });
}

#[test]
fn arenas_plain_allocations_and_growing_buffers_are_owners() {
    #[inline(never)]
    fn stage(rig: &Rig) -> FixedArena {
        FixedArena::on_device(&rig.context().default_stream(), 8 << 20, 256).unwrap()
    }
    #[inline(never)]
    fn make_table(rig: &Rig) -> u64 {
        rig.cuda.alloc(6 * MIB).unwrap()
    }
    #[inline(never)]
    fn make_history(rig: &Rig) -> Buffer<u8> {
        Buffer::growable(&rig.context().default_stream(), 4 << 20, 64 << 20).unwrap()
    }

    run_with(card(GIB), Config::default().backtraces(true), |rig| {
        let _kept = (stage(rig), make_table(rig), make_history(rig));
        let snapshot = rig.device.snapshot();
        let mut sites = snapshot
            .owners
            .iter()
            .map(|owner| &owner.sites[0].frames[0]);
        for function in ["::stage", "::make_table", "::make_history"] {
            assert!(sites.next().unwrap().contains(function), "{snapshot}");
        }
    });
    run(card(GIB), |rig| {
        make_table(rig);
        load_weights(rig, MIB);
        assert_owners(rig, &[("plain allocations", 6 * MIB), ("unlabelled", MIB)]);
    });
}

#[test]
fn a_label_follows_bound_work_to_another_thread() {
    run(card(GIB), |rig| {
        let work = || {
            rig.cuda.bind(0).unwrap();
            with_label("cache", || rig.allocate(2 * MIB));
        };
        let job = with_label("request", || rig.device.bind(work));
        let worker = || {
            with_label("worker", || {
                job().unwrap();
                rig.allocate(MIB)
            })
        };
        thread::scope(|scope| scope.spawn(worker).join().unwrap());
        assert_owners(rig, &[("request/cache", 2 * MIB), ("worker", MIB)]);
    });
}

#[test]
fn a_bound_future_has_its_label_only_while_it_is_polled() {
    run(card(GIB), |rig| {
        let task = std::future::poll_fn(|_| {
            rig.allocate(2 * MIB);
            Poll::<()>::Pending
        });
        let mut task = pin!(with_label("task", || rig.device.bind_future(task)));
        for _ in 0..2 {
            let mut context = Context::from_waker(Waker::noop());
            assert!(task.as_mut().poll(&mut context).is_pending());
            rig.allocate(MIB);
        }
        assert_owners(rig, &[("task", 4 * MIB), ("unlabelled", 2 * MIB)]);
    });
}

#[test]
fn the_setting_takes_a_switch_a_word_or_a_size() {
    let parse = |value| format!("backtraces:{value}").parse::<Config>();
    for (value, backtraces) in [
        ("True", Backtraces::All),
        ("false", Backtraces::Off),
        ("sampled", Backtraces::Sampled),
        ("2 MiB", Backtraces::Every(2 * MIB)),
    ] {
        assert_eq!(parse(value), Ok(Config::default().backtraces(backtraces)));
    }
    for value in ["0", "some", "5%"] {
        assert!(parse(value).unwrap_err().to_string().contains("sampled"));
    }
}
