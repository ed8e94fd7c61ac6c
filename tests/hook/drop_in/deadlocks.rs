//! On a crowded card, nothing waits for work that the driver would not wait for. The held kernels
//! stand for collectives: each ends only after the rest of its program.

use tallow_sim::cuda::{CaptureMode, Stream};
use tallow_sim::{Held, Quirk, Work};

use crate::support::*;

const MOST: u64 = 600 * MIB;

#[test]
fn memory_that_was_freed_before_a_long_kernel_serves_others_beside_it() {
    let waits: [fn(&Rig, Stream); 4] = [
        |_, _| {},
        |rig, stream| rig.cuda.synchronize(stream).unwrap(),
        |rig, _| rig.cuda.synchronize_context().unwrap(),
        |rig, stream| {
            let event = rig.cuda.create_event().unwrap();
            rig.cuda.record(event, stream).unwrap();
            rig.cuda.synchronize_event(event).unwrap();
        },
    ];
    run(card(GIB).contents(false), |rig| {
        let taker = rig.stream();
        for (wait, is_plain) in waits
            .into_iter()
            .flat_map(|wait| [(wait, false), (wait, true)])
        {
            for giver in [rig.stream(), OWN, Stream::LEGACY] {
                rig.use_and_free(giver, MOST);
                wait(rig, giver);
                let _kernel = rig.sim.hold(giver, &[]).unwrap();
                if is_plain {
                    let block = rig.cuda.alloc(MOST).unwrap();
                    rig.cuda.free_async(block, taker).unwrap();
                } else {
                    rig.step(taker, MOST);
                }
                assert_eq!(rig.sim.blocked_threads(), 0);
            }
        }
    });
}

#[test]
fn a_neighbour_that_is_freed_after_the_kernel_does_not_hold_up_the_rest() {
    run(card(GIB).contents(false), |rig| {
        let (giver, taker) = (rig.stream(), rig.stream());
        let [early, late] = [MOST, 300 * MIB].map(|bytes| rig.allocate_on(giver, bytes));
        rig.cuda.free_async(early, giver).unwrap();
        let _kernel = rig.sim.hold(giver, &[late]).unwrap();
        rig.cuda.free_async(late, giver).unwrap();
        rig.step(taker, MOST);
    });
}

#[test]
fn a_stream_waits_only_for_the_earliest_frees_that_will_do() {
    run(card(GIB).contents(false), |rig| {
        let (giver, taker) = (rig.stream(), rig.stream());
        let [early, late] = [480 * MIB; 2].map(|bytes| rig.allocate_on(giver, bytes));
        let short = rig.sim.hold(giver, &[early]).unwrap();
        rig.cuda.free_async(early, giver).unwrap();
        let _long = rig.sim.hold(giver, &[late]).unwrap();
        rig.cuda.free_async(late, giver).unwrap();

        rig.allocate_on(taker, 500 * MIB);
        assert_eq!(rig.device.stats().reuse.stream_waits, 1);
        short.release();
        rig.cuda.synchronize(taker).unwrap();
    });
}

#[test]
fn the_headroom_is_used_before_any_stream_waits() {
    run(card(GIB).contents(false), |rig| {
        let (giver, taker) = (rig.stream(), rig.stream());
        let block = rig.allocate_on(giver, 950 * MIB);
        let _kernel = rig.sim.hold(giver, &[block]).unwrap();
        rig.cuda.free_async(block, giver).unwrap();
        rig.step(taker, 60 * MIB);
    });
}

#[test]
fn small_frees_are_known_to_have_finished_after_a_wait() {
    for is_of_context in [false, true] {
        run(card(GIB).contents(false), |rig| {
            let (giver, taker) = (rig.stream(), rig.stream());
            rig.step(giver, 512);
            rig.use_and_free(giver, MIB + 512);
            match is_of_context {
                true => rig.cuda.synchronize_context().unwrap(),
                false => rig.cuda.synchronize(giver).unwrap(),
            }
            let _kernel = rig.sim.hold(giver, &[]).unwrap();
            rig.step(taker, GIB);
        });
    }
}

#[test]
fn a_block_that_another_stream_frees_does_not_wait_for_its_own_streams_later_work() {
    run(card(GIB).contents(false), |rig| {
        let (owner, user, taker) = (rig.stream(), rig.stream(), rig.stream());
        let block = rig.allocate_on(owner, MOST);
        rig.cuda.synchronize(owner).unwrap();
        rig.cuda.free_async(block, user).unwrap();
        let _kernels = [owner, user].map(|stream| rig.sim.hold(stream, &[]).unwrap());
        rig.step(taker, MOST);
    });
}

#[test]
fn a_block_that_another_stream_frees_does_not_wait_for_ever_for_its_own_stream() {
    run(card(GIB).contents(false), |rig| {
        let (owner, user) = (rig.stream(), rig.stream());
        let block = rig.allocate_on(owner, MOST);
        rig.cuda.synchronize(owner).unwrap();
        let _kernel = rig.sim.hold(owner, &[]).unwrap();
        rig.cuda.free_async(block, user).unwrap();
        rig.step(user, MOST);
    });
}

#[test]
fn a_busy_stream_can_use_at_once_what_it_has_freed_of_anothers() {
    run(card(GIB).contents(false), |rig| {
        let (owner, user) = (rig.stream(), rig.stream());
        rig.allocate_on(owner, 3 * MIB);
        let block = rig.allocate_on(owner, MOST);
        rig.cuda.synchronize(owner).unwrap();
        let _kernel = rig.sim.hold(user, &[block]).unwrap();
        rig.cuda.free_async(block, user).unwrap();
        rig.allocate_on(user, MOST);
        assert_eq!(rig.sim.blocked_threads(), 0);
    });
}

#[test]
fn without_virtual_memory_a_page_goes_back_beside_a_long_kernel() {
    run(
        card(GIB).quirk(Quirk::NoVirtualMemory).contents(false),
        |rig| {
            let _kernel = rig.sim.hold(rig.stream(), &[]).unwrap();
            let stream = rig.stream();
            rig.step(stream, MOST);
            rig.step(stream, MOST + 100 * MIB);
        },
    );
}

#[test]
fn a_stream_does_not_wait_for_a_free_that_is_too_small_to_serve_it() {
    run(card(GIB).work(Work::UntilWaited).contents(false), |rig| {
        let (giver, user, taker) = (rig.stream(), rig.stream(), rig.stream());
        let small = rig.allocate_on(taker, 4096);
        rig.cuda.synchronize(taker).unwrap();
        let _long = rig.sim.hold(user, &[small]).unwrap();
        rig.cuda.free_async(small, user).unwrap();
        let large = rig.allocate_on(giver, MOST);
        let short = rig.sim.hold(giver, &[large]).unwrap();
        rig.cuda.free_async(large, giver).unwrap();

        rig.allocate_on(taker, MOST);
        short.release();
        rig.sim.finish();
        assert_eq!(rig.cuda.query_stream(taker), Ok(()));
    });
}

/// Fills the card, and has `borrower` take a block from among the live ones of `lender`.
fn borrow_last_block(rig: &Rig, lender: Stream, borrower: Stream) -> u64 {
    let gap = [(); 2].map(|()| rig.allocate_on(lender, MIB))[1];
    rig.allocate_on(lender, GIB - 2 * MIB);
    rig.cuda.free_async(gap, lender).unwrap();
    rig.cuda.synchronize(lender).unwrap();
    assert_eq!(rig.allocate_on(borrower, MIB), gap);
    rig.cuda.synchronize(borrower).unwrap();
    gap
}

#[test]
fn a_stream_does_not_wait_for_the_later_work_of_one_that_borrowed_its_block() {
    run(card(GIB).contents(false), |rig| {
        let (lender, borrower) = (rig.stream(), rig.stream());
        let block = borrow_last_block(rig, lender, borrower);
        let _kernel = rig.sim.hold(borrower, &[]).unwrap();
        rig.cuda.free_async(block, lender).unwrap();
        rig.step(lender, MIB);
        assert_eq!(rig.device.stats().reuse.stream_waits, 0);
    });
}

#[test]
fn a_lent_block_stays_with_the_stuck_stream_that_freed_it() {
    run(card(GIB).contents(false), |rig| {
        let (lender, borrower) = (rig.stream(), rig.stream());
        let block = borrow_last_block(rig, lender, borrower);
        let kernel = rig.sim.hold(lender, &[block]).unwrap();
        rig.cuda.free_async(block, lender).unwrap();
        assert!(rig.cuda.alloc(MIB).is_err());

        rig.allocate_on(borrower, MIB);
        assert_eq!(rig.device.stats().reuse.stream_waits, 1);
        kernel.release();
    });
}

#[test]
fn no_stream_waits_for_the_end_of_one_that_did_more_after_its_last_free() {
    run(card(GIB).contents(false), |rig| {
        let (giver, taker) = (rig.stream(), rig.stream());
        rig.step(giver, 512);
        rig.use_and_free(giver, MIB + 512);
        let kernel = rig.sim.hold(giver, &[]).unwrap();
        rig.cuda.destroy_stream(giver).unwrap();
        let worker = rig.worker();
        let taken = worker.start(move |rig| rig.allocate_on(taker, GIB));
        std::thread::sleep(std::time::Duration::from_millis(200));
        kernel.release();
        taken.recv().unwrap();
        assert_eq!(rig.device.stats().reuse.stream_waits, 0);
    });
}

#[test]
fn a_block_that_is_freed_plainly_does_not_wait_for_ever_for_its_own_stream() {
    run(card(GIB).contents(false), |rig| {
        let owner = rig.stream();
        let block = rig.allocate_on(owner, MOST);
        rig.cuda.synchronize(owner).unwrap();
        let _kernel = rig.sim.hold(owner, &[]).unwrap();
        rig.cuda.free(block).unwrap();
        rig.cuda.alloc(MOST).unwrap();
    });
}

#[test]
fn a_block_that_the_driver_would_call_free_serves_before_any_stream_waits() {
    for is_plain in [true, false] {
        run(card(GIB).contents(false), |rig| {
            let (owner, user, taker) = (rig.stream(), rig.stream(), rig.stream());
            let [large, small] = [900 * MIB, 100 * MIB].map(|bytes| rig.allocate_on(owner, bytes));
            rig.cuda.synchronize(owner).unwrap();
            let _kernel = rig.sim.hold(owner, &[large]).unwrap();
            rig.cuda.free_async(large, owner).unwrap();
            match is_plain {
                true => rig.cuda.free(small).unwrap(),
                false => rig.cuda.free_async(small, user).unwrap(),
            }
            rig.allocate_on(taker, 90 * MIB);
            assert_eq!(rig.device.stats().reuse.stream_waits, 0);
        });
    }
}

#[test]
fn a_free_on_another_card_does_not_wait_for_ever_for_this_cards_default_stream() {
    run(Settings::new().cards([GIB; 2]).contents(false), |rig| {
        let stream = rig.stream();
        let block = rig.allocate_on(stream, MOST);
        rig.cuda.synchronize(stream).unwrap();
        let _kernel = rig.sim.hold(Stream::LEGACY, &[]).unwrap();
        rig.cuda.bind(1).unwrap();
        rig.cuda.free_async(block, Stream::LEGACY).unwrap();
        rig.cuda.bind(0).unwrap();
        rig.step(stream, MOST);
    });
}

#[test]
fn a_legacy_block_that_a_blocking_stream_frees_needs_no_fence_on_the_legacy_stream() {
    run(card(GIB).contents(false), |rig| {
        let block = rig.allocate_on(Stream::LEGACY, MOST);
        rig.free(block);
        let _kernel = rig.sim.hold(OWN, &[]).unwrap();
        // Such a fence would put this thread's stream behind the kernel.
        rig.on_new_thread(|rig| rig.step(OWN, MOST));
    });
}

#[test]
fn of_two_streams_the_one_that_freed_first_is_waited_for() {
    for first in [0, 1] {
        run(card(GIB).contents(false), |rig| {
            let (givers, taker) = ([rig.stream(), rig.stream()], rig.stream());
            let blocks = givers.map(|giver| rig.allocate_on(giver, 480 * MIB));
            let [early, _late] = [first, 1 - first].map(|index| {
                let kernel = rig.sim.hold(givers[index], &[blocks[index]]).unwrap();
                rig.cuda.free_async(blocks[index], givers[index]).unwrap();
                kernel
            });
            rig.allocate_on(taker, 400 * MIB);
            early.release();
            rig.cuda.synchronize(taker).unwrap();
        });
    }
}

#[test]
fn a_stream_that_finishes_by_itself_is_preferred_to_one_that_freed_earlier() {
    run(card(GIB).work(Work::UntilWaited).contents(false), |rig| {
        let (stuck, quick, taker) = (rig.stream(), rig.stream(), rig.stream());
        let [early, late] = [stuck, quick].map(|giver| rig.allocate_on(giver, 480 * MIB));
        let _kernel = rig.sim.hold(stuck, &[early]).unwrap();
        rig.cuda.free_async(early, stuck).unwrap();
        rig.cuda.free_async(late, quick).unwrap();
        rig.step(taker, 400 * MIB);
    });
}

#[test]
fn what_is_idle_in_the_drivers_pool_serves_before_any_stream_waits() {
    run(card(GIB).contents(false), |rig| {
        let (giver, taker) = (rig.stream(), rig.stream());
        let block = rig.allocate_on(giver, 480 * MIB);
        let _kernel = rig.sim.hold(giver, &[block]).unwrap();
        rig.cuda.free_async(block, giver).unwrap();
        // The driver serves a stream whose creation tallow has not seen.
        rig.use_and_free(rig.sim.cuda().create_stream().unwrap(), 480 * MIB);
        rig.step(taker, 400 * MIB);
    });
}

#[test]
fn a_legacy_block_that_a_librarys_blocking_stream_frees_needs_no_such_fence() {
    run(card(GIB).contents(false), |rig| {
        let theirs = rig.sim.cuda().create_blocking_stream().unwrap();
        let block = rig.allocate_on(Stream::LEGACY, MOST);
        let _kernel = rig.sim.hold(OWN, &[]).unwrap();
        rig.cuda.free_async(block, theirs).unwrap();
        rig.on_new_thread(|rig| rig.step(OWN, MOST));
    });
}

#[test]
fn a_stuck_stream_that_takes_a_little_of_a_block_in_use_leaves_the_rest_to_others() {
    for is_its_own in [false, true] {
        run(card(GIB).contents(false), |rig| {
            let (giver, stuck, taker) = (rig.stream(), rig.stream(), rig.stream());
            let block = rig.allocate_on(if is_its_own { stuck } else { giver }, MOST);
            rig.order(stuck, giver);
            let short = rig.sim.hold(giver, &[block]).unwrap();
            rig.cuda.free_async(block, giver).unwrap();
            rig.order(giver, stuck);
            let _long = rig.sim.hold(stuck, &[]).unwrap();
            rig.allocate_on(stuck, 20 * MIB);

            short.release();
            rig.step(taker, MOST);
        });
    }
}

#[test]
fn a_full_card_reuses_a_block_that_is_freed_while_its_own_stream_captures() {
    run(card(GIB).contents(false), |rig| {
        let (owner, user) = (rig.stream(), rig.stream());
        let block = rig.allocate_on(owner, MOST);
        rig.cuda.synchronize(owner).unwrap();
        let (graph, ()) = rig.capture(owner, CaptureMode::Relaxed, || {
            rig.cuda.free_async(block, user).unwrap();
        });
        rig.step(user, MOST);
        rig.discard(graph);
    });
}

#[test]
fn work_that_makes_progress_is_waited_for_before_the_headroom_is_used() {
    run(card(GIB).contents(false).work(Work::UntilWaited), |rig| {
        let (giver, taker) = (rig.stream(), rig.stream());
        rig.allocate_on(taker, 620 * MIB);
        rig.use_and_free(giver, 180 * MIB);
        rig.allocate_on(taker, 210 * MIB);
        assert!(rig.sim.used_bytes(0) <= GIB - 64 * MIB);
    });
}

#[test]
fn reusing_a_block_of_the_legacy_streams_puts_no_blocking_stream_behind_another() {
    run(card(GIB).contents(false), |rig| {
        let (user, stuck) = (rig.stream(), rig.cuda.create_blocking_stream().unwrap());
        let block = rig.allocate_on(Stream::LEGACY, MOST);
        rig.order(Stream::LEGACY, user);
        rig.cuda.free_async(block, user).unwrap();
        let _kernel = rig.sim.hold(stuck, &[]).unwrap();
        rig.step(user, MOST);
        rig.step(OWN, MIB);
    });
}

#[test]
fn a_librarys_small_block_does_not_send_the_driver_a_request_that_needs_tallows_pages() {
    run(card(GIB).contents(false), |rig| {
        let (giver, taker) = (rig.stream(), rig.stream());
        rig.sim.cuda().alloc_async(MIB, giver).unwrap();
        let block = rig.allocate_on(giver, MOST);
        let _kernel = rig.sim.hold(giver, &[block]).unwrap();
        rig.cuda.free_async(block, giver).unwrap();
        rig.allocate_on(taker, MOST);
    });
}

#[test]
fn reusing_another_threads_block_puts_no_blocking_stream_behind_a_stuck_one() {
    let holds: [fn(&Rig) -> Held; 3] = [
        |rig| rig.sim.hold(OWN, &[]).unwrap(),
        |rig| {
            let stream = rig.cuda.create_blocking_stream().unwrap();
            rig.sim.hold(stream, &[]).unwrap()
        },
        |rig| {
            rig.on_new_thread(|rig| {
                rig.allocate(MIB);
                rig.sim.hold(OWN, &[]).unwrap()
            })
        },
    ];
    for hold in holds {
        run(card(GIB).contents(false), |rig| {
            let (owner, user) = (rig.worker(), rig.stream());
            let block = owner.run(move |rig| {
                let block = rig.allocate(MOST);
                rig.order(OWN, user);
                block
            });
            rig.cuda.free_async(block, user).unwrap();
            let _kernel = hold(rig);
            rig.step(user, MOST);
            owner.run(|rig| rig.step(OWN, MIB));
        });
    }
}

#[test]
fn a_block_that_the_driver_would_call_free_serves_before_the_headroom_is_used() {
    run(card(GIB).contents(false), |rig| {
        let (owner, user) = (rig.worker(), rig.stream());
        rig.allocate_on(user, 700 * MIB);
        let block = owner.run(|rig| {
            let block = rig.allocate(200 * MIB);
            rig.sim.cuda().synchronize(OWN).unwrap();
            block
        });
        rig.cuda.free_async(block, user).unwrap();
        rig.allocate_on(user, 100 * MIB);
        assert!(rig.sim.used_bytes(0) <= GIB - 64 * MIB);
    });
}

#[test]
fn a_stuck_stream_does_not_keep_what_it_took_back_and_did_not_use() {
    run(card(GIB).contents(false), |rig| {
        let (owner, other) = (rig.stream(), rig.stream());
        let block = rig.allocate_on(owner, 300 * MIB);
        rig.cuda.synchronize(owner).unwrap();
        rig.step(other, 400 * MIB);
        let _kernel = rig.sim.hold(owner, &[]).unwrap();
        rig.cuda.free(block).unwrap();
        // Too large for the freed block, so it takes the other stream's pages.
        rig.allocate_on(owner, 400 * MIB);
        rig.step(other, MOST);
    });
}

#[test]
fn without_virtual_memory_a_stuck_stream_can_join_its_own_pages_to_the_rest() {
    let board = card(GIB).quirk(Quirk::NoVirtualMemory);
    run(board.contents(false), |rig| {
        let stream = rig.stream();
        let block = rig.allocate_on(stream, 300 * MIB);
        let kernel = rig.sim.hold(stream, &[block]).unwrap();
        rig.cuda.free_async(block, stream).unwrap();
        let whole = rig.allocate_on(stream, 900 * MIB);
        assert_eq!(rig.sim.blocked_threads(), 0);
        rig.cuda.free_async(whole, stream).unwrap();
        kernel.release();
        rig.cuda.synchronize(stream).unwrap();
        rig.step(stream, 900 * MIB);
    });
}

#[test]
fn a_program_can_forbid_waits_between_streams() {
    const ALLOW_INTERNAL_DEPENDENCIES: u32 = 3;
    run(card(GIB).contents(false), |rig| {
        let pool = rig.cuda.default_pool(0).unwrap();
        (rig.cuda
            .set_pool_attribute(pool, ALLOW_INTERNAL_DEPENDENCIES, 0))
        .unwrap();
        let (giver, taker) = (rig.stream(), rig.stream());
        let block = rig.allocate_on(giver, MOST);
        let _kernel = rig.sim.hold(giver, &[block]).unwrap();
        rig.cuda.free_async(block, giver).unwrap();
        assert_eq!(rig.cuda.alloc_async(MOST, taker), Err(Code::OUT_OF_MEMORY));
        rig.cuda.synchronize(taker).unwrap();
    });
}
