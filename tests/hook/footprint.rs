//! How far reserved memory may pass live memory, on a card with room to spare.

use std::collections::VecDeque;

use tallow_sim::cuda::{Event, Stream};
use tallow_sim::{Quirk, Work};

use crate::actors::Dice;
use crate::support::*;

const ROUNDS: u64 = 30;

fn roomy() -> Settings {
    card(80 * GIB).contents(false)
}

/// From `least` up to `doublings` times doubled, as often small as large.
fn size(dice: &mut Dice, least: u64, doublings: u64) -> u64 {
    let scale = least << dice.below(doublings);
    scale + dice.below(scale)
}

fn assert_each_is_tight(program: impl Fn(&Rig, &mut Dice)) {
    assert_each_is_within(10, roomy(), program);
}

/// Runs a program for each seed. None may reserve more than this `share` and 32 MiB past its peak.
fn assert_each_is_within(share: u64, card: Settings, program: impl Fn(&Rig, &mut Dice)) {
    let seeds = std::env::var("TALLOW_PROGRAMS").map_or(12, |count| count.parse().unwrap());
    run(card, |rig| {
        for seed in 0..seeds {
            let scope = rig.device.scope("one program");
            program(rig, &mut Dice(seed));
            let stats = scope.pool().stats();
            let (reserved, live) = (stats.reserved.peak, stats.requested.peak);
            let bound = live + live / share + 32 * MIB;
            assert!(reserved <= bound, "seed {seed}: {reserved} for {live}");
        }
    });
}

#[test]
fn loops_whose_blocks_outlive_a_round_stay_tight() {
    assert_each_is_tight(|rig, dice| {
        let requests = [(); 48].map(|()| {
            let longest = if dice.one_in(4) { 48 } else { 6 };
            (size(dice, MIB, 9), 1 + dice.below(longest))
        });
        let mut live = Vec::new();
        for (now, &(bytes, lifetime)) in (0..48 * ROUNDS).zip(requests.iter().cycle()) {
            let ended = live.extract_if(.., |&mut (_, end)| end == now);
            ended.for_each(|(block, _)| rig.free(block));
            live.push((rig.allocate(bytes), now + lifetime));
            if now % 48 == 0 {
                rig.cuda.synchronize(OWN).unwrap();
            }
        }
        live.into_iter().for_each(|(block, _)| rig.free(block));
    });
}

#[test]
fn loops_that_replace_one_of_a_few_tensors_stay_tight() {
    assert_each_is_tight(|rig, dice| {
        let mut tensors = vec![None; 3 + dice.below(6) as usize];
        let steps = (0..8 + dice.below(32))
            .map(|_| (dice.below(tensors.len() as u64), size(dice, 2 * MIB, 9)));
        let steps = Vec::from_iter(steps);
        for _ in 0..ROUNDS {
            for &(index, bytes) in &steps {
                let old = tensors[index as usize].replace(rig.allocate(bytes));
                old.inspect(|&block| rig.free(block));
            }
            rig.cuda.synchronize(OWN).unwrap();
        }
        tensors.into_iter().flatten().for_each(|one| rig.free(one));
    });
}

#[test]
fn without_virtual_memory_a_growing_scratch_replaces_its_pages() {
    run(roomy().quirk(Quirk::NoVirtualMemory), |rig| {
        rig.allocate(GIB);
        (1..=200).for_each(|step| rig.step(OWN, step * 4 * MIB));
        let stats = rig.device.stats();
        assert!(
            stats.reserved.peak <= stats.requested.peak * 5 / 4,
            "{stats}"
        );
    });
}

/// Has `waiter` wait for all that is queued on `stream`.
fn order(rig: &Rig, stream: Stream, waiter: Stream) -> Event {
    let event = rig.cuda.create_event().unwrap();
    rig.cuda.record(event, stream).unwrap();
    rig.cuda.wait_event(waiter, event).unwrap();
    event
}

#[test]
fn a_host_that_runs_ahead_of_two_ordered_streams_needs_no_more_than_they_do() {
    run(roomy(), |rig| {
        let (fetch, compute) = (rig.stream(), rig.stream());
        let _kernel = rig.sim.hold(compute, &[]).unwrap();
        let mut layers = VecDeque::from([rig.allocate_on(fetch, 256 * MIB)]);
        for _ in 0..32 {
            layers.push_back(rig.allocate_on(fetch, 256 * MIB));
            order(rig, fetch, compute);
            let layer = layers.pop_front().unwrap();
            rig.sim.kernel(compute, &[layer]).unwrap();
            rig.cuda.free_async(layer, compute).unwrap();
            order(rig, compute, fetch);
        }
        assert_eq!(rig.device.stats().reserved.peak, 512 * MIB);
    });
}

#[test]
fn streams_that_hand_over_by_events_share_their_pages() {
    run(roomy(), |rig| {
        let streams = [(); 4].map(|()| rig.stream());
        let _kernel = rig.sim.hold(streams[0], &[]).unwrap();
        for pair in streams.windows(2) {
            rig.use_and_free(pair[0], GIB);
            order(rig, pair[0], pair[1]);
        }
        rig.use_and_free(streams[3], GIB);
        assert_eq!(rig.device.stats().reserved.peak, GIB);
    });
}

#[test]
fn an_event_says_nothing_of_frees_after_its_record_or_of_its_handles_next_owner() {
    run(roomy(), |rig| {
        let (giver, taker, late) = (rig.stream(), rig.stream(), rig.stream());
        let [first, second] = [GIB; 2].map(|bytes| rig.allocate_on(giver, bytes));
        let _kernel = rig.sim.hold(giver, &[first, second]).unwrap();
        rig.cuda.free_async(first, giver).unwrap();
        let event = order(rig, giver, taker);
        rig.cuda.free_async(second, giver).unwrap();
        rig.cuda.destroy_event(event).unwrap();

        let fresh = rig.cuda.create_event().unwrap();
        rig.cuda.wait_event(late, fresh).unwrap();
        rig.allocate_on(late, GIB);
        assert_eq!(rig.device.stats().reserved.peak / GIB, 3);
        rig.allocate_on(taker, 2 * GIB);
        assert_eq!(rig.device.stats().reserved.peak / GIB, 4);
    });
}

#[test]
fn an_event_that_is_recorded_again_unseen_lets_no_memory_be_reused_out_of_order() {
    run(roomy().work(Work::UntilWaited), |rig| {
        let (giver, taker) = (rig.stream(), rig.stream());
        rig.use_and_free(giver, GIB);
        let event = rig.cuda.create_event().unwrap();
        rig.cuda.record(event, giver).unwrap();
        rig.sim.cuda().record(event, taker).unwrap();
        rig.cuda.wait_event(taker, event).unwrap();
        // The race detector judges this.
        rig.step(taker, GIB);
    });
}

#[test]
fn pipelines_whose_streams_lag_behind_the_host_stay_within_a_quarter() {
    assert_each_is_within(4, roomy().work(Work::UntilWaited), |rig, dice| {
        let streams = Vec::from_iter((0..2 + dice.below(4)).map(|_| rig.stream()));
        let layers = [(); 12].map(|()| size(dice, 8 * MIB, 6));
        let mut live = VecDeque::new();
        for (step, &bytes) in layers.iter().cycle().take(120).enumerate() {
            let stream = streams[step % streams.len()];
            let block = rig.allocate_on(stream, bytes);
            rig.sim.kernel(stream, &[block]).unwrap();
            live.push_back((block, stream));
            if live.len() > 4 {
                // As gradients are, it may be freed on a side stream.
                let (block, owner) = live.pop_front().unwrap();
                let user = if dice.one_in(2) { streams[0] } else { owner };
                order(rig, owner, user);
                rig.sim.kernel(user, &[block]).unwrap();
                rig.cuda.free_async(block, user).unwrap();
            }
        }
        (live.into_iter()).for_each(|(block, stream)| rig.cuda.free_async(block, stream).unwrap());
        rig.cuda.synchronize_context().unwrap();
    });
}

#[test]
fn a_stream_that_is_stuck_is_waited_for_once_and_then_the_pool_grows() {
    run(roomy(), |rig| {
        let (stuck, taker) = (rig.stream(), rig.stream());
        let _kernel = rig.sim.hold(stuck, &[]).unwrap();
        rig.use_and_free(stuck, 8 * GIB);
        rig.allocate_on(taker, 4 * GIB);
        let polls = rig.sim.calls("cuEventQuery");
        rig.step(taker, 4 * GIB);
        assert!(rig.sim.calls("cuEventQuery") - polls < 20);
        assert_eq!(rig.device.stats().reuse.stream_waits, 0);
    });
}

#[test]
fn servers_whose_requests_leave_blocks_behind_stay_tight() {
    assert_each_is_tight(|rig, dice| {
        let (weights, mut kept) = (rig.allocate(size(dice, 256 * MIB, 4)), Vec::new());
        for _ in 0..150 {
            let (tokens, mut live) = (size(dice, 16, 9), VecDeque::new());
            for width in [1, 3, 1, tokens.div_ceil(512), 1, 4, 4, 1].repeat(3) {
                live.push_back(rig.allocate(tokens * width * 3072));
                if live.len() > 3 {
                    rig.free(live.pop_front().unwrap());
                }
            }
            kept.push(rig.allocate(size(dice, MIB, 2)));
            live.into_iter().for_each(|block| rig.free(block));
            if kept.len() > 50 {
                rig.free(kept.swap_remove(dice.below(50) as usize));
            }
            rig.cuda.synchronize(OWN).unwrap();
        }
        (kept.into_iter().chain([weights])).for_each(|block| rig.free(block));
    });
}
