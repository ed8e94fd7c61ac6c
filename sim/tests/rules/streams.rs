//! Streams, events, and when work finishes.

use std::cell::Cell;
use std::sync::mpsc;

use super::races::use_block;
use super::*;

#[test]
fn the_legacy_stream_orders_blocking_streams_only() {
    on_card(|sim, cuda| {
        let (blocking, free) = (
            cuda.create_blocking_stream().unwrap(),
            cuda.create_stream().unwrap(),
        );
        for (first, second, is_ordered) in [
            (OWN, Stream::LEGACY, true),
            (Stream::NULL, blocking, true),
            (OWN, blocking, false),
            (free, Stream::LEGACY, false),
            (Stream::LEGACY, free, false),
        ] {
            let (address, _) = mapped_page(cuda);
            use_block(sim, address, 512, first);
            use_block(sim, address, 512, second);
            assert_eq!(
                sim.take_violations().is_empty(),
                is_ordered,
                "{first:?}, {second:?}"
            );
        }
    });
}

#[test]
fn each_thread_has_its_own_stream_in_each_context() {
    on_card(|_, cuda| {
        let id = || cuda.stream_id(OWN).unwrap();
        let mut ids = vec![id(), on_thread(cuda, id), on_thread(cuda, id)];
        assert_eq!(id(), ids[0]);
        cuda.bind(1).unwrap();
        ids.push(id());
        ids.sort();
        ids.dedup();
        assert_eq!(ids.len(), 4);
    });
}

#[test]
fn stream_zero_depends_on_the_symbol() {
    on_card(|sim, cuda| {
        let plain = on_thread(cuda, || cuda.alloc_async(512, Stream::NULL).unwrap());
        sim.kernel(OWN, &[plain]).unwrap();
        broke(sim, &[]);
        let per_thread = on_thread(cuda, || cuda.alloc_async_ptsz(512, Stream::NULL).unwrap());
        sim.kernel(OWN, &[per_thread]).unwrap();
        broke(sim, &[Rule::UseBeforeAllocation]);
    });
}

#[test]
fn look_up_picks_the_variant() {
    on_card(|_, cuda| {
        for (name, version, flags, symbol) in [
            (c"cuMemAllocAsync", 12000, 0, c"cuMemAllocAsync"),
            (c"cuMemAllocAsync", 12000, 2, c"cuMemAllocAsync_ptsz"),
            (c"cuMemAlloc", 12000, 2, c"cuMemAlloc_v2"),
            (c"cuMemcpyHtoD", 12000, 2, c"cuMemcpyHtoD_v2_ptds"),
            (
                c"cuStreamGetCaptureInfo",
                12000,
                1,
                c"cuStreamGetCaptureInfo_v2",
            ),
            (
                c"cuStreamGetCaptureInfo",
                13000,
                1,
                c"cuStreamGetCaptureInfo_v3",
            ),
        ] {
            assert_eq!(
                cuda.find_function(name, version, flags).ok(),
                cuda.symbol(symbol),
                "{symbol:?}"
            );
        }
        assert_eq!(cuda.find_function(c"malloc", 13000, 0), Ok(0));
    });
}

#[test]
fn a_destroyed_streams_handle_goes_to_the_next_and_its_work_runs_on() {
    on_card(|sim, cuda| {
        let (old, event) = (cuda.create_stream().unwrap(), cuda.create_event().unwrap());
        let (address, _) = mapped_page(cuda);
        use_block(sim, address, 512, old);
        cuda.record(event, old).unwrap();
        cuda.destroy_stream(old).unwrap();
        assert_eq!(cuda.query_event(event), Err(Code::NOT_READY));
        assert_eq!(cuda.synchronize(old), Err(Code::INVALID_HANDLE));
        broke(sim, &[Rule::StaleHandle]);

        assert_eq!(cuda.create_stream(), Ok(old));
        use_block(sim, address, 512, old);
        broke(sim, &[Rule::UnorderedReuse]);
        cuda.synchronize_event(event).unwrap();
    });
}

#[test]
fn a_context_or_legacy_event_covers_an_exited_threads_stream() {
    on_card(|sim, cuda| {
        let [own, whole, legacy] = [(); 3].map(|()| cuda.create_event().unwrap());
        let held = on_thread(cuda, || sim.hold(OWN, &[]).unwrap());
        cuda.record(own, OWN).unwrap();
        cuda.record_context(cuda.current().unwrap(), whole).unwrap();
        cuda.record(legacy, Stream::LEGACY).unwrap();
        let finished = || {
            sim.finish();
            [own, whole, legacy].map(|event| cuda.query_event(event).is_ok())
        };
        assert_eq!(finished(), [true, false, false]);
        held.release();
        assert_eq!(finished(), [true; 3]);
    });
}

#[test]
fn a_threads_stream_outlasts_its_thread_locals() {
    struct OnExit(Cuda, mpsc::Sender<u64>);
    impl Drop for OnExit {
        fn drop(&mut self) {
            self.1.send(self.0.stream_id(OWN).unwrap()).unwrap();
        }
    }
    thread_local!(static LOCAL: Cell<Option<OnExit>> = const { Cell::new(None) });

    on_card(|_, cuda| {
        let (send, receive) = mpsc::channel();
        let id = on_thread(cuda, || {
            LOCAL.set(Some(OnExit(cuda, send)));
            cuda.stream_id(OWN).unwrap()
        });
        assert_eq!(receive.recv(), Ok(id));
    });
}

#[test]
fn events_belong_to_a_context_and_waits_bind_to_a_record() {
    on_card(|sim, cuda| {
        let (event, stream) = (cuda.create_event().unwrap(), cuda.create_stream().unwrap());
        assert_eq!(cuda.query_event(event), Ok(()), "it was never recorded");
        let held = sim.hold(OWN, &[]).unwrap();
        cuda.record(event, OWN).unwrap();

        cuda.bind(1).unwrap();
        assert_eq!(cuda.record(event, OWN), Err(Code::INVALID_HANDLE));
        cuda.wait_event(OWN, event).unwrap();
        cuda.record(event, stream).unwrap();
        cuda.destroy_event(event).unwrap();
        blocks(sim, || cuda.synchronize_context(), || held.release()).unwrap();
        assert_eq!(cuda.query_event(event), Err(Code::INVALID_HANDLE));
        broke(sim, &[Rule::StaleHandle]);
    });
}

#[test]
fn polling_finishes_late_work_but_never_held_work() {
    for (work, finishes) in [
        (Work::Immediate, true),
        (Work::Late, true),
        (Work::UntilWaited, false),
    ] {
        bound(settings().work(work), |sim, cuda| {
            let polled = || (0..1000).any(|_| cuda.query_stream(OWN).is_ok());
            let held = sim.hold(OWN, &[]).unwrap();
            (0..5000).for_each(|_| sim.kernel(OWN, &[]).unwrap());
            assert!(!polled());
            held.release();
            assert_eq!(cuda.query_stream(OWN).is_ok(), work == Work::Immediate);
            assert_eq!(polled(), finishes);
        });
    }
}

#[test]
fn late_work_on_unordered_streams_finishes_in_either_order() {
    bound(settings().work(Work::Late), |_, cuda| {
        let (address, other) = (cuda.alloc(1).unwrap(), cuda.create_stream().unwrap());
        let last_writer = |_| {
            cuda.fill(address, 1, 1, OWN).unwrap();
            cuda.fill(address, 2, 1, other).unwrap();
            cuda.synchronize_context().unwrap();
            cuda.read(address, 1, OWN).unwrap()[0]
        };
        let winners: Vec<_> = (0..40).map(last_writer).collect();
        assert!(winners.contains(&1) && winners.contains(&2), "{winners:?}");
    });
}

#[test]
fn a_host_function_runs_in_order_and_may_not_call_the_driver() {
    on_card(|sim, cuda| {
        let (send, receive) = mpsc::channel();
        let held = sim.hold(OWN, &[]).unwrap();
        cuda.launch_host(OWN, move || send.send(cuda.current()).unwrap())
            .unwrap();
        sim.finish();
        assert!(receive.try_recv().is_err());
        held.release();
        cuda.synchronize(OWN).unwrap();
        assert_eq!(receive.try_recv(), Ok(Err(Code::NOT_PERMITTED)));
        broke(sim, &[Rule::CallFromCallback]);
    });
}

#[test]
#[allow(unsafe_code)]
fn a_launch_attribute_records_an_event() {
    use tallow_sim::cuda::LaunchAttribute;
    on_card(|sim, cuda| {
        let module = cuda
            .load_module(c".visible .entry nothing()\n{\n}")
            .unwrap();
        let kernel = cuda.function(module, c"nothing").unwrap();
        let _held = sim.hold(OWN, &[]).unwrap();
        for attribute in [
            LaunchAttribute::PROGRAMMATIC_EVENT,
            LaunchAttribute::COMPLETION_EVENT,
        ] {
            let event = cuda.create_event().unwrap();
            // SAFETY: the kernel takes no parameters.
            unsafe { cuda.launch_and_record(kernel, attribute, event, OWN) }.unwrap();
            assert_eq!(cuda.query_event(event), Err(Code::NOT_READY));
        }
    });
}
