//! With `recycle_events`, events that were never recorded are recycled, and no others.

use tallow::Config;

use crate::support::*;

fn recycling(settings: Settings, body: impl FnOnce(&Rig)) {
    run_with(settings, Config::default().recycle_events(true), body);
}

fn churn(rig: &Rig) -> u64 {
    for _ in 0..100 {
        rig.cuda
            .destroy_event(rig.cuda.create_event().unwrap())
            .unwrap();
    }
    rig.sim.calls("cuEventCreate")
}

#[test]
fn unused_events_never_reach_the_driver_again() {
    recycling(card(GIB), |rig| assert_eq!(churn(rig), 1));
}

#[test]
fn by_default_no_event_is_recycled() {
    run(card(GIB), |rig| assert_eq!(churn(rig), 100));
}

#[test]
fn a_recorded_event_does_not_come_back_to_delay_its_next_owner() {
    recycling(card(GIB), |rig| {
        let _held = rig.sim.hold(OWN, &[]).unwrap();
        let used = rig.cuda.create_event().unwrap();
        rig.cuda.record(used, OWN).unwrap();
        rig.cuda.destroy_event(used).unwrap();
        assert_eq!(
            rig.cuda.query_event(rig.cuda.create_event().unwrap()),
            Ok(())
        );
        assert_eq!(rig.sim.calls("cuEventDestroy"), 1);
    });
}

#[test]
fn a_recycled_event_orders_a_stream_that_is_added_later() {
    recycling(card(GIB), |rig| {
        churn(rig);
        let event = rig.cuda.create_event().unwrap();
        let held = rig.sim.hold(OWN, &[]).unwrap();
        let later = rig.cuda.create_stream().unwrap();
        rig.cuda.record(event, OWN).unwrap();
        rig.cuda.wait_event(later, event).unwrap();
        assert_eq!(rig.cuda.query_stream(later), Err(Code::NOT_READY));
        held.release();
        rig.cuda.synchronize(later).unwrap();
    });
}

#[test]
fn spare_events_keep_to_their_context_and_end_with_it() {
    recycling(Settings::new().cards([GIB, GIB]), |rig| {
        let is_usable = || rig.cuda.record(rig.cuda.create_event().unwrap(), OWN);
        churn(rig);
        rig.cuda.bind(1).unwrap();
        assert_eq!(is_usable(), Ok(()));

        churn(rig);
        rig.cuda.reset_primary(1).unwrap();
        rig.cuda.bind(1).unwrap();
        assert_eq!(is_usable(), Ok(()));

        churn(rig);
        rig.sim.cuda().runtime_reset().unwrap();
        rig.sim.cuda().runtime_set_card(1).unwrap();
        assert_eq!(is_usable(), Ok(()));
    });
}

#[test]
fn the_spares_of_a_thread_that_exits_serve_the_next() {
    recycling(card(GIB), |rig| {
        for _ in 0..3 {
            rig.on_new_thread(|rig| assert_eq!(churn(rig), 1));
        }
    });
}

#[test]
fn an_event_that_one_thread_records_is_not_recycled_by_another() {
    recycling(card(GIB), |rig| {
        let event = rig.cuda.create_event().unwrap();
        rig.on_new_thread(move |rig| rig.cuda.record(event, OWN).unwrap());
        rig.cuda.destroy_event(event).unwrap();
        assert_eq!(rig.sim.calls("cuEventDestroy"), 1);
    });
}

#[test]
fn nearly_all_events_of_a_large_step_are_recycled_and_none_twice() {
    const COUNT: usize = 50_000;
    recycling(card(GIB), |rig| {
        for _ in 0..2 {
            let events = (0..COUNT).map(|_| rig.cuda.create_event().unwrap());
            let events = std::collections::HashSet::<_>::from_iter(events);
            assert_eq!(events.len(), COUNT);
            (events.into_iter()).for_each(|event| rig.cuda.destroy_event(event).unwrap());
        }
        assert!(rig.sim.calls("cuEventCreate") < COUNT as u64 * 101 / 100);
    });
}
