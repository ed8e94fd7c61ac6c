//! What a capture forbids.

use CaptureMode::{Global, Relaxed, ThreadLocal};

use super::*;

const UNSUPPORTED: Result<(), Code> = Err(Code::STREAM_CAPTURE_UNSUPPORTED);
const INVALIDATED: Result<(), Code> = Err(Code::STREAM_CAPTURE_INVALIDATED);
const REFUSED: [Result<(), Code>; 2] = [UNSUPPORTED, INVALIDATED];
const ALLOWED: [Result<(), Code>; 2] = [Ok(()), Ok(())];

/// The results of `call` during a capture of `stream`, and of ending that capture.
fn during(
    cuda: Cuda,
    stream: Stream,
    mode: CaptureMode,
    call: impl FnOnce() -> Result<(), Code>,
) -> [Result<(), Code>; 2] {
    cuda.begin_capture(stream, mode).unwrap();
    [call(), cuda.end_capture(stream).map(drop)]
}

#[test]
fn the_modes_of_capture_and_thread_decide_what_is_unsafe() {
    on_card(|_, cuda| {
        for capture in CaptureMode::ALL {
            for thread in CaptureMode::ALL {
                let call = || {
                    let before = cuda.exchange_capture_mode(thread).unwrap();
                    let result = cuda.alloc(1).map(drop);
                    cuda.exchange_capture_mode(before).unwrap();
                    result
                };
                let expected = |is_refused| if is_refused { REFUSED } else { ALLOWED };
                let own = during(cuda, OWN, capture, call);
                assert_eq!(own, expected(capture != Relaxed && thread != Relaxed));
                let other = during(cuda, OWN, capture, || on_thread(cuda, call));
                assert_eq!(other, expected(capture == Global && thread == Global));
            }
        }
    });
}

#[test]
fn every_unsafe_call_is_refused() {
    on_card(|_, cuda| {
        let (idle, event) = (cuda.create_stream().unwrap(), cuda.create_event().unwrap());
        let ((address, page), plain) = (mapped_page(cuda), cuda.alloc(1).unwrap());
        let calls: [&dyn Fn() -> Result<(), Code>; 15] = [
            &|| cuda.trim_pool(cuda.default_pool(0)?, 0),
            &|| cuda.free(plain),
            &|| cuda.alloc_async(1, idle).map(drop),
            &|| cuda.free_async(plain, idle),
            &|| cuda.query_event(event),
            &|| cuda.synchronize_event(event),
            &|| cuda.query_stream(idle),
            &|| cuda.synchronize(idle),
            &|| cuda.reserve(PAGE).map(drop),
            &|| cuda.unreserve(address, PAGE),
            &|| cuda.create(PAGE, 0).map(drop),
            &|| cuda.release(page),
            &|| cuda.map(address, PAGE, page),
            &|| cuda.set_access(address, PAGE, 0),
            &|| cuda.unmap(address, PAGE),
        ];
        for (index, call) in calls.iter().enumerate() {
            assert_eq!(
                during(cuda, OWN, ThreadLocal, call),
                REFUSED,
                "call {index}"
            );
        }
    });
}

#[test]
fn some_calls_are_refused_in_every_mode() {
    on_card(|_, cuda| {
        let (context, event) = (cuda.current().unwrap(), cuda.create_event().unwrap());
        let relaxed = |call: &dyn Fn() -> Result<(), Code>| during(cuda, OWN, Relaxed, call);
        assert_eq!(relaxed(&|| cuda.synchronize(OWN)), REFUSED);
        assert_eq!(relaxed(&|| cuda.stream_id(OWN).map(drop)), REFUSED);
        assert_eq!(
            relaxed(&|| on_thread(cuda, || cuda.synchronize_context())),
            REFUSED
        );
        assert_eq!(relaxed(&|| cuda.record_context(context, event)), REFUSED);
        let other_card = || cuda.bind(1).and_then(|_| cuda.synchronize_context());
        assert_eq!(relaxed(&|| on_thread(cuda, other_card)), ALLOWED);
        let query = || {
            cuda.record(event, OWN)
                .and_then(|()| cuda.query_event(event))
        };
        assert_eq!(relaxed(&query), [Err(Code::CAPTURED_EVENT), INVALIDATED]);
        assert_eq!(cuda.query_event(event), Err(Code::INVALID_VALUE));
    });
}

#[test]
fn the_legacy_stream_is_barred_while_a_blocking_one_captures() {
    on_card(|sim, cuda| {
        let implicit = Err(Code::STREAM_CAPTURE_IMPLICIT);
        let launch = || sim.kernel(Stream::LEGACY, &[]);
        assert_eq!(cuda.begin_capture(Stream::LEGACY, Relaxed), UNSUPPORTED);
        assert_eq!(during(cuda, OWN, Relaxed, launch), [implicit, INVALIDATED]);
        let ask = || cuda.capture_status(Stream::LEGACY).map(drop);
        assert_eq!(during(cuda, OWN, Relaxed, ask), [implicit, Ok(())]);
        assert_eq!(
            during(cuda, cuda.create_stream().unwrap(), Relaxed, launch),
            ALLOWED
        );
    });
}

#[test]
fn a_capture_may_wait_only_for_its_own_events_and_must_join_its_forks() {
    on_card(|sim, cuda| {
        let (side, event) = (cuda.create_stream().unwrap(), cuda.create_event().unwrap());
        let wait = || {
            cuda.record(event, side)
                .and_then(|()| cuda.wait_event(OWN, event))
        };
        sim.kernel(side, &[]).unwrap();
        assert_eq!(
            during(cuda, OWN, Relaxed, wait),
            [Err(Code::STREAM_CAPTURE_ISOLATION), INVALIDATED]
        );

        cuda.begin_capture(side, Relaxed).unwrap();
        assert_eq!(
            during(cuda, OWN, Relaxed, wait),
            [Err(Code::STREAM_CAPTURE_MERGE), INVALIDATED]
        );
        assert_eq!(cuda.end_capture(side).map(drop), INVALIDATED);

        let fork = || {
            fence(cuda, OWN, side);
            sim.kernel(side, &[])
        };
        assert_eq!(
            during(cuda, OWN, Relaxed, fork),
            [Ok(()), Err(Code::STREAM_CAPTURE_UNJOINED)]
        );
        assert_eq!(
            during(cuda, OWN, Relaxed, || fork().and_then(|()| wait())),
            ALLOWED
        );
        assert_eq!(cuda.capture_status(side), Ok(0));
    });
}

#[test]
fn an_invalidated_capture_fails_its_work_until_it_ends() {
    on_card(|sim, cuda| {
        cuda.begin_capture(OWN, Global).unwrap();
        let (status, first, _) = cuda.capture_info(OWN).unwrap();
        cuda.alloc(1).unwrap_err();
        assert_eq!((status, cuda.capture_status(OWN)), (1, Ok(2)));
        assert_eq!(sim.kernel(OWN, &[]), INVALIDATED);
        assert_eq!(cuda.end_capture(OWN).map(drop), INVALIDATED);
        cuda.begin_capture(OWN, Global).unwrap();
        assert_ne!(cuda.capture_info(OWN).unwrap().1, first);
    });
}

#[test]
fn only_a_relaxed_capture_may_end_on_another_thread() {
    on_card(|_, cuda| {
        for (mode, expected) in [
            (Global, Err(Code::STREAM_CAPTURE_WRONG_THREAD)),
            (Relaxed, Ok(())),
        ] {
            let stream = cuda.create_stream().unwrap();
            cuda.begin_capture(stream, mode).unwrap();
            assert_eq!(
                on_thread(cuda, || cuda.end_capture(stream).map(drop)),
                expected
            );
        }
    });
}

#[test]
fn a_capture_ends_with_its_stream_or_its_context() {
    on_card(|sim, cuda| {
        let side = on_thread(cuda, || {
            cuda.bind(1).and_then(|_| cuda.create_stream()).unwrap()
        });
        let ends: [&dyn Fn(Stream); 2] = [&|stream| cuda.destroy_stream(stream).unwrap(), &|_| {
            cuda.reset_primary(0).unwrap()
        }];
        for end in ends {
            let stream = cuda.create_stream().unwrap();
            cuda.begin_capture(stream, Global).unwrap();
            fence(cuda, stream, side);
            end(stream);
            assert_eq!(
                (cuda.capture_status(side), sim.kernel(side, &[])),
                (Ok(0), Ok(()))
            );
        }
    });
}
