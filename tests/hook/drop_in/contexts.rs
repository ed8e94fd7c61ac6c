//! A context ends when the driver would end it, and holds up nothing else.

use crate::support::*;

#[test]
fn releasing_a_context_that_lives_on_waits_for_nothing() {
    run(card(GIB), |rig| {
        let (library, own) = (rig.sim.cuda(), rig.stream());
        library.retain_primary(0).unwrap();
        let block = rig.allocate_on(own, 64 * MIB);
        let _own = rig.sim.hold(own, &[block]).unwrap();
        rig.cuda.free_async(block, own).unwrap();
        let _theirs = rig.sim.hold(library.create_stream().unwrap(), &[]).unwrap();
        rig.cuda.release_primary(0).unwrap();
        assert_eq!(rig.sim.blocked_threads(), 0);
    });
}

#[test]
fn a_thread_that_waits_for_the_device_holds_up_no_other() {
    run(card(GIB), |rig| {
        rig.sim.cuda().retain_primary(0).unwrap();
        let block = rig.allocate(64 * MIB);
        let kernel = rig.sim.hold(OWN, &[block]).unwrap();
        rig.free(block);
        let trimmer = rig.worker();
        let trimmed = trimmer.start(|rig| rig.device.empty_cache());
        rig.until_a_thread_blocks();

        let stream = rig.stream();
        rig.step(stream, 8 * MIB);
        rig.capture(stream, tallow_sim::cuda::CaptureMode::Relaxed, || {});
        rig.cuda.release_primary(0).unwrap();
        kernel.release();
        trimmed.recv().unwrap().unwrap();
    });
}

#[test]
fn a_wait_that_was_given_up_does_not_keep_the_context_past_its_last_release() {
    run(card(GIB).contents(false), |rig| {
        let (slow, other) = (rig.stream(), rig.stream());
        rig.cuda.alloc(100 * MIB).unwrap();
        let block = rig.allocate_on(slow, 300 * MIB);
        let kernel = rig.sim.hold(slow, &[block]).unwrap();
        rig.cuda.free_async(block, slow).unwrap();
        rig.step(other, 300 * MIB);
        assert_eq!(rig.sim.blocked_threads(), 1, "tallow's own");

        std::thread::scope(|scope| {
            scope.spawn(|| {
                std::thread::sleep(std::time::Duration::from_millis(600));
                kernel.release();
            });
            rig.cuda.release_primary(0).unwrap();
            rig.cuda.bind(0).unwrap();
        });
        rig.device.empty_cache().unwrap();
        assert_eq!(rig.sim.used_bytes(0), 0);
    });
}

#[test]
fn a_context_that_is_slow_to_end_holds_up_no_other() {
    run(card(GIB).contents(false), |rig| {
        let (giver, taker, primary) = (rig.stream(), rig.stream(), rig.cuda.current().unwrap());
        let block = rig.allocate_on(giver, 600 * MIB);
        let second = rig.cuda.create_context(0).unwrap();
        let kernel = rig.sim.hold(rig.stream(), &[]).unwrap();
        rig.cuda.set_current(primary).unwrap();
        let ender = rig.worker();
        let ended = ender.start(move |rig| rig.cuda.destroy_context(second));
        rig.until_a_thread_blocks();

        rig.cuda.free_async(block, giver).unwrap();
        rig.step(taker, 600 * MIB);
        kernel.release();
        ended.recv().unwrap().unwrap();
    });
}
