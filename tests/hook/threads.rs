//! Memory passes between threads, but never ahead of the work that still uses it.

use std::cell::RefCell;
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use tallow::Config;
use tallow_sim::cuda::{CaptureMode, Context, Stream};
use tallow_sim::{Quirk, Work};

use crate::actors::are_apart;
use crate::support::*;

/// A driver that can fence a whole context, and one that cannot.
fn new_and_old(settings: Settings) -> [Settings; 2] {
    [
        settings.clone(),
        settings.quirk(Quirk::DriverVersion(12000)),
    ]
}

#[test]
fn each_thread_has_a_per_thread_stream_of_its_own() {
    for settings in new_and_old(card(GIB)) {
        run(settings, |rig| {
            let first = rig.allocate(8 * MIB);
            let _busy = rig.sim.hold(OWN, &[first]).unwrap();
            rig.free(first);

            let second = rig.on_new_thread(|rig| rig.allocate(8 * MIB));
            assert!(are_apart(first, second, 8 * MIB));
        });
    }
}

#[test]
fn on_a_full_card_the_device_waits_for_another_thread_and_the_host_does_not() {
    for settings in new_and_old(card(GIB)) {
        run(settings, |rig| {
            let first = rig.allocate(800 * MIB);
            let _busy = rig.sim.hold(OWN, &[first]).unwrap();
            rig.free(first);

            rig.on_new_thread(|rig| rig.allocate(800 * MIB));
            assert_eq!(rig.device.stats().reuse.stream_waits, 1);
        });
    }
}

#[test]
fn a_block_dropped_on_another_thread_waits_for_the_stream_that_allocated_it() {
    run(card(GIB), |rig| {
        let block = rig.allocate(8 * MIB);
        let _busy = rig.sim.hold(OWN, &[block]).unwrap();
        let next = rig.on_new_thread(move |rig| {
            rig.free(block);
            rig.allocate(8 * MIB)
        });
        assert!(are_apart(block, next, 8 * MIB));
    });
}

#[test]
fn a_block_dropped_on_another_thread_waits_for_that_threads_stream_too() {
    run(card(GIB), |rig| {
        let block = rig.allocate(8 * MIB);
        let busy = rig.on_new_thread(move |rig| {
            let busy = rig.sim.hold(OWN, &[block]).unwrap();
            rig.free(block);
            busy
        });
        assert!(are_apart(block, rig.allocate(8 * MIB), 8 * MIB));

        busy.release();
        rig.sim.finish();
        assert_eq!(rig.allocate(8 * MIB), block);
    });
}

#[test]
fn a_thread_with_no_context_can_free_and_still_has_none() {
    run(card(GIB), |rig| {
        let block = rig.allocate(8 * MIB);
        let context = rig.worker_in(Context::default()).run(move |rig| {
            rig.free(block);
            rig.cuda.current().unwrap()
        });
        assert_eq!(context, Context::default());

        rig.sim.finish();
        assert_eq!(rig.allocate(8 * MIB), block);
    });
}

#[test]
fn a_model_unloaded_by_a_thread_with_no_context_can_be_loaded_again() {
    let load = |rig: &Rig| Vec::from_iter((0..300).map(|_| rig.allocate(12 * MIB)));
    for settings in new_and_old(card(4 * GIB)) {
        run(settings, |rig| {
            let weights = rig.on_new_thread(load);
            let server = rig.worker_in(Context::default());
            server.run(|rig| weights.into_iter().for_each(|block| rig.free(block)));

            rig.assert_nothing_is_left();
            rig.on_new_thread(load);
        });
    }
}

#[test]
fn a_thousand_short_threads_share_the_same_few_pages_and_events() {
    for settings in new_and_old(card(GIB)) {
        run(settings, |rig| {
            for _ in 0..1000 {
                rig.on_new_thread(|rig| rig.free(rig.allocate(8 * MIB)));
            }
            assert!(rig.sim.peak_bytes(0) <= 128 * MIB && rig.sim.events() <= 16);
            rig.assert_nothing_is_left();
        });
    }
}

#[test]
fn threads_whose_work_never_ends_by_itself_still_pass_memory_on() {
    run(card(256 * MIB).work(Work::UntilWaited), |rig| {
        for _ in 0..200 {
            rig.on_new_thread(|rig| rig.free(rig.allocate(8 * MIB)));
        }
        rig.assert_nothing_is_left();
    });
}

#[test]
fn a_thread_local_destructor_can_free_before_or_after_tallows_own() {
    struct Tensor(Rig, u64);

    impl Drop for Tensor {
        fn drop(&mut self) {
            self.0.sim.kernel(OWN, &[self.1]).unwrap();
            self.0.free(self.1);
        }
    }

    thread_local! {
        static EARLY: RefCell<Option<Tensor>> = const { RefCell::new(None) };
        static LATE: RefCell<Option<Tensor>> = const { RefCell::new(None) };
    }
    run(card(GIB).work(Work::UntilWaited), |rig| {
        rig.on_new_thread(|rig| {
            // Destructors run in the opposite order to that of first use.
            LATE.set(None);
            LATE.set(Some(Tensor(rig.clone(), rig.allocate(300 * MIB))));
            EARLY.set(Some(Tensor(rig.clone(), rig.allocate(300 * MIB))));
        });
        rig.free(rig.allocate(900 * MIB));
        rig.assert_nothing_is_left();
    });
}

#[test]
fn an_idle_threads_cache_serves_the_others_without_growth() {
    run(card(4 * GIB), |rig| {
        let idle = rig.worker();
        idle.run(|rig| {
            let blocks = Vec::from_iter((0..6).map(|_| rig.allocate(10 * MIB)));
            blocks.into_iter().for_each(|block| rig.free(block));
            rig.cuda.synchronize(OWN).unwrap();
        });

        rig.allocate(60 * MIB);
        assert_eq!(rig.sim.peak_bytes(0), 60 * MIB);
    });
}

#[test]
fn while_the_card_has_room_no_thread_is_put_behind_anothers_later_work() {
    for settings in new_and_old(card(4 * GIB)) {
        run(settings, |rig| {
            rig.free(rig.allocate(30 * MIB));
            // Like a collective, this ends only when the other thread has got on.
            let _collective = rig.sim.hold(OWN, &[]).unwrap();
            rig.on_new_thread(|rig| {
                for size in [30, 200, 500] {
                    rig.free(rig.allocate(size * MIB));
                    rig.cuda.synchronize(OWN).unwrap();
                }
            });
            assert_eq!(rig.device.stats().reuse.stream_waits, 0);
        });
    }
}

#[test]
fn the_host_waits_as_the_last_step_before_failing() {
    run(card(GIB), |rig| {
        // A plain free names no stream, so it leaves no fence that another stream could wait for.
        let owner = rig.cuda.create_stream().unwrap();
        let block = rig.allocate_on(owner, 800 * MIB);
        let busy = rig.sim.hold(owner, &[block]).unwrap();
        rig.cuda.free(block).unwrap();

        let waiter = rig.worker();
        let result = waiter.start(|rig| rig.allocate(800 * MIB));
        rig.until_a_thread_blocks();
        rig.free(rig.allocate(10 * MIB));
        busy.release();
        result.recv().unwrap();
    });
}

#[test]
fn hits_and_frees_go_on_while_a_mapping_call_blocks() {
    run(card(GIB).quirk(Quirk::BlockingUnmap), |rig| {
        let other = rig.worker();
        let theirs = other.run(|rig| rig.allocate(MIB));
        let ours = rig.allocate(1000);
        let busy = rig.sim.hold(OWN, &[ours]).unwrap();
        let miss = other.start(|rig| rig.allocate(100 * MIB));
        rig.until_a_thread_blocks();

        rig.free(rig.allocate(1000));
        rig.free(theirs);
        rig.free(ours);
        assert_eq!(rig.device.stats().allocated.current, 0);
        busy.release();
        miss.recv().unwrap();
    });
}

#[test]
fn a_full_card_lends_free_bytes_of_another_threads_partly_used_pages() {
    let config = Config::default().headroom(0);
    run_with(card(64 * MIB), config, |rig| {
        let blocks = rig.fill(MIB);
        let _busy = rig.sim.hold(OWN, &blocks).unwrap();
        rig.thin_out(&blocks);

        let borrowed = rig.on_new_thread(|rig| {
            let borrowed = rig.allocate(MIB);
            rig.free(borrowed);
            borrowed
        });
        assert!(blocks.contains(&borrowed));
        let again = rig.fill(MIB);
        rig.sim.kernel(OWN, &again).unwrap();
        assert_eq!(again.len(), 32);
    });
}

#[test]
fn the_null_stream_is_the_threads_own_only_through_the_ptsz_names() {
    run(card(GIB), |rig| {
        let first = rig.cuda.alloc_async_ptsz(8 * MIB, Stream::NULL).unwrap();
        let _busy = rig.sim.hold(OWN, &[first]).unwrap();
        rig.cuda.free_async_ptsz(first, Stream::NULL).unwrap();

        let (plain, ptsz) = rig.on_new_thread(|rig| {
            let ptsz = rig.cuda.alloc_async_ptsz(8 * MIB, Stream::NULL).unwrap();
            rig.sim.kernel(OWN, &[ptsz]).unwrap();
            let plain = rig.allocate_on(Stream::NULL, 8 * MIB);
            rig.cuda.free_async(plain, Stream::NULL).unwrap();
            (plain, ptsz)
        });
        assert!(are_apart(first, plain, 8 * MIB) && are_apart(first, ptsz, 8 * MIB));
        assert_eq!(rig.allocate(8 * MIB), first);
        assert_eq!(rig.allocate_on(Stream::LEGACY, 8 * MIB), plain);
    });
}

#[test]
fn a_possible_user_that_a_capture_keeps_from_being_fenced_is_not_given_up_at_once() {
    let late = card(GIB).work(Work::UntilWaited).contents(false);
    run(late, |rig| {
        let (cuda, sim, context) = (rig.cuda, rig.sim, rig.cuda.current().unwrap());
        let ((send, block), (end, ended)) = (mpsc::channel(), mpsc::channel::<()>());
        let owner = thread::spawn(move || {
            cuda.set_current(context).unwrap();
            let block = cuda.alloc_async(600 * MIB, OWN).unwrap();
            sim.kernel(OWN, &[block]).unwrap();
            // While a blocking stream captures, nobody else can fence this thread's stream.
            let captured = cuda.create_blocking_stream().unwrap();
            cuda.begin_capture(captured, CaptureMode::ThreadLocal)
                .unwrap();
            send.send(block).unwrap();
            thread::sleep(Duration::from_millis(300));
            cuda.destroy_graph(cuda.end_capture(captured).unwrap())
                .unwrap();
            let _ = ended.recv();
        });
        let taker = rig.stream();
        cuda.free_async(block.recv().unwrap(), taker).unwrap();
        // The race detector judges this.
        rig.step(taker, 600 * MIB);
        drop(end);
        owner.join().unwrap();
    });
}
