//! Contexts that end, the process's exit, and fork.

#![allow(unsafe_code)]

use tallow::{Captures, Config};
use tallow_sim::Quirk;
use tallow_sim::cuda::{CaptureMode, Stream};

use crate::support::*;

/// Leaves events and busy cache on a created stream, both default ones and another thread's.
fn use_every_kind_of_stream(rig: &Rig) {
    for stream in [rig.cuda.create_stream().unwrap(), OWN, Stream::LEGACY] {
        let event = rig.cuda.create_event().unwrap();
        let block = rig.allocate_on(stream, 700 * MIB);
        rig.cuda.free_async(block, stream).unwrap();
        rig.cuda.record(event, stream).unwrap();
        let unrecorded = rig.cuda.create_event().unwrap();
        rig.cuda.destroy_event(unrecorded).unwrap();
    }
}

#[test]
fn a_reset_gives_the_idle_cache_back_and_leaves_no_dead_event_in_use() {
    let platforms = [
        (card(GIB), Config::default()),
        (card(GIB), Config::default().captures(Captures::Ask)),
        (card(GIB).quirk(Quirk::NoVirtualMemory), Config::default()),
        (
            card(GIB).quirk(Quirk::DriverVersion(12000)),
            Config::default(),
        ),
    ];
    for (settings, config) in platforms {
        run_with(settings, config, |rig| {
            let worker = rig.worker();
            for _ in 0..3 {
                worker.run(use_every_kind_of_stream);
                use_every_kind_of_stream(rig);
                rig.cuda.reset_primary(0).unwrap();
                assert_eq!(rig.sim.used_bytes(0), 0);
                rig.cuda.bind(0).unwrap();
            }
        });
    }
}

#[test]
fn so_does_dropping_the_last_device_but_not_any_earlier_one() {
    run(card(GIB), |rig| {
        rig.cuda.bind(0).unwrap();
        use_every_kind_of_stream(rig);
        rig.cuda.release_primary(0).unwrap();
        assert_eq!(rig.sim.used_bytes(0), 700 * MIB);
        rig.cuda.release_primary(0).unwrap();
        assert_eq!(rig.sim.used_bytes(0), 0);

        rig.cuda.bind(0).unwrap();
        use_every_kind_of_stream(rig);
        rig.assert_nothing_is_left();
    });
}

#[test]
fn whichever_call_fails_as_a_context_ends_no_dead_event_is_used() {
    run(card(GIB).contents(false), |rig| {
        for nth in 1.. {
            let failures = rig.sim.injected_failures();
            let survivor = rig.allocate_on(rig.cuda.create_stream().unwrap(), MIB);
            rig.on_new_thread(|rig| rig.free(rig.allocate(MIB)));
            rig.sim.fail_nth(nth, Code::UNKNOWN);
            let release = || rig.cuda.release_primary(0);
            release().or_else(|_| release()).unwrap();
            rig.sim.clear_failures();

            rig.cuda.bind(0).unwrap();
            rig.free(survivor);
            rig.assert_nothing_is_left();
            if rig.sim.injected_failures() == failures {
                break;
            }
        }
    });
}

#[test]
fn a_context_can_end_while_another_thread_asks_about_its_card() {
    run(Settings::new().cards([GIB, GIB]).contents(false), |rig| {
        let monitor = rig.worker_in(rig.cuda.retain_primary(1).unwrap());
        let (running, stopped) = std::sync::mpsc::channel::<()>();
        let monitored = monitor.start(move |rig| {
            while stopped.try_recv() == Err(std::sync::mpsc::TryRecvError::Empty) {
                rig.device.memory_info().unwrap();
            }
        });
        for _ in 0..300 {
            let (stream, block) = (rig.cuda.create_stream().unwrap(), rig.allocate(MIB));
            rig.cuda.free_async(block, stream).unwrap();
            rig.cuda.release_primary(0).unwrap();
            std::thread::sleep(std::time::Duration::from_micros(200));
            rig.cuda.bind(0).unwrap();
        }
        drop(running);
        monitored.recv().expect("the monitor has not panicked");
    });
}

#[test]
fn a_context_that_a_library_still_holds_lives_on() {
    run(card(GIB), |rig| {
        rig.sim.cuda().retain_primary(0).unwrap();
        let stream = rig.cuda.create_stream().unwrap();
        let block = rig.allocate_on(stream, 8 * MIB);
        rig.cuda.release_primary(0).unwrap();

        let _busy = rig.sim.hold(stream, &[block]).unwrap();
        rig.cuda.free_async(block, stream).unwrap();
        assert_ne!(rig.allocate(8 * MIB), block);
    });
}

#[test]
fn a_live_block_survives_a_reset_and_its_page_is_shared_again() {
    run(card(GIB), |rig| {
        let first = rig.allocate(1000);
        rig.stamp(first, 1000);
        let mut blocks = vec![first];
        for _ in 0..20 {
            rig.cuda.reset_primary(0).unwrap();
            rig.cuda.bind(0).unwrap();
            blocks.push(rig.allocate(1000));
        }
        rig.assert_stamped(first, 1000);
        assert_eq!(rig.sim.used_bytes(0), 2 * MIB);
        blocks.into_iter().for_each(|block| rig.free(block));
        rig.assert_nothing_is_left();
    });
}

#[test]
fn a_reset_out_of_sight_is_noticed_at_the_next_retain() {
    run(card(GIB), |rig| {
        for _ in 0..3 {
            use_every_kind_of_stream(rig);
            rig.sim.cuda().reset_primary(0).unwrap();
            rig.cuda.bind(0).unwrap();
        }
        rig.assert_nothing_is_left();
    });
}

#[test]
fn without_virtual_memory_no_block_lies_in_the_pages_of_a_context_that_has_ended() {
    run(card(GIB).quirk(Quirk::NoVirtualMemory), |rig| {
        let primary = rig.cuda.current().unwrap();
        let stream = rig.cuda.create_stream().unwrap();
        let created = rig.cuda.create_context(0).unwrap();
        let (ours, theirs) = (rig.allocate_on(stream, 1000), rig.allocate(1000));
        rig.cuda.destroy_context(created).unwrap();
        rig.cuda.set_current(primary).unwrap();
        for block in [ours, theirs, rig.allocate_on(stream, 1000)] {
            rig.stamp(block, 1000);
            rig.assert_stamped(block, 1000);
        }
    });
}

#[test]
fn a_reset_ends_a_capture() {
    run(card(GIB), |rig| {
        rig.cuda.begin_capture(OWN, CaptureMode::Relaxed).unwrap();
        rig.cuda.reset_primary(0).unwrap();
        rig.cuda.bind(0).unwrap();
        use_every_kind_of_stream(rig);
        rig.assert_nothing_is_left();
    });
}

#[test]
fn a_created_context_shares_the_card_and_can_be_destroyed() {
    run(card(GIB), |rig| {
        let primary = rig.cuda.current().unwrap();
        use_every_kind_of_stream(rig);
        let created = rig.cuda.create_context(0).unwrap();
        use_every_kind_of_stream(rig);
        rig.cuda.destroy_context(created).unwrap();
        rig.cuda.set_current(primary).unwrap();
        use_every_kind_of_stream(rig);
        rig.assert_nothing_is_left();
    });
}

#[test]
fn after_the_driver_has_shut_down_frees_and_thread_exits_still_end() {
    run(card(GIB), |rig| {
        let stream = rig.cuda.create_stream().unwrap();
        let worker = rig.worker();
        let theirs = worker.run(|rig| rig.allocate(100 * MIB));
        let on_stream = rig.allocate_on(stream, 100 * MIB);
        let rest = rig.fill(100 * MIB);
        let _busy = rig.sim.hold(OWN, &rest).unwrap();
        rig.sim.shut_down();

        rig.free(theirs);
        rig.cuda.free_async(on_stream, stream).unwrap();
        rest.into_iter().for_each(|block| rig.free(block));
        worker.exit();
        assert_eq!(rig.device.stats().allocated.current, 0);
        assert_eq!(rig.cuda.alloc_async(MIB, OWN), Err(Code::DEINITIALIZED));
        assert_eq!(rig.cuda.destroy_stream(stream), Err(Code::DEINITIALIZED));
        assert_eq!(rig.cuda.release_primary(0), Err(Code::DEINITIALIZED));
    });
}

#[test]
fn a_child_forked_in_the_middle_of_a_miss_gets_errors_and_no_cached_block() {
    run(card(GIB).quirk(Quirk::BlockingUnmap), |rig| {
        let stream = rig.cuda.create_stream().unwrap();
        let [live, cached] = [(); 2].map(|()| rig.allocate_on(stream, MIB));
        rig.cuda.free_async(cached, stream).unwrap();
        let pool = rig.device.create_pool("parent");
        let busy = rig.sim.hold(stream, &[live]).unwrap();
        let other = rig.worker();
        let miss = other.start(|rig| rig.allocate(100 * MIB));
        rig.until_a_thread_blocks();

        let refused = Code::NOT_INITIALIZED;
        assert!(in_forked_child(|| {
            let is_inert = pool.empty_cache().is_ok_and(|bytes| bytes == 0);
            drop(pool);
            is_inert
                && rig.cuda.alloc_async(MIB, stream) == Err(refused)
                && rig.cuda.alloc_async(MIB, OWN) == Err(refused)
                && rig.cuda.free_async(live, stream) == Err(refused)
                && rig.device.empty_cache() == Ok(0)
                && rig.device.stats().reserved.current == 0
                && rig.device.memory_info().is_err()
        }));
        busy.release();
        miss.recv().unwrap();
        assert_eq!(rig.allocate_on(stream, MIB), cached);
    });
}

/// Whether `check` holds in a child, which must not hang.
fn in_forked_child(check: impl FnOnce() -> bool) -> bool {
    // SAFETY: the child runs only `check`, and leaves without the parent's exit handlers.
    unsafe {
        let child = libc::fork();
        if child == 0 {
            libc::alarm(20);
            libc::_exit(i32::from(!check()));
        }
        let mut status = -1;
        libc::waitpid(child, &raw mut status, 0) == child && status == 0
    }
}
