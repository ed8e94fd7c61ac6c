//! Typed buffers on the card and in pinned host memory, used through cudarc.

use tallow::cudarc::driver::sys::CUresult;
use tallow::cudarc::driver::{CudaContext, DriverError};
use tallow::{Buffer, Config, Error, FixedArena, PinnedBuffer, Size};
use tallow_sim::cuda::{CaptureMode, Stream};
use tallow_sim::{Quirk, Work};

use crate::support::*;

/// Elements of four bytes in a MiB.
const WORDS: usize = 1 << 18;

fn is_out_of_memory<T>(result: Result<T, Error>) -> bool {
    matches!(result, Err(Error::Driver(status)) if status.code() == Code::OUT_OF_MEMORY.0)
}

fn copies(rig: &Rig) -> u64 {
    let calls = rig.sim.report().calls;
    let copies = calls.iter().filter(|(name, _)| name.contains("Memcpy"));
    copies.map(|(_, count)| count).sum()
}

#[test]
fn each_kind_has_its_own_counters_and_reuses_its_address() {
    run(card(GIB), |rig| {
        let stream = rig.context().default_stream();
        let pinned = rig.device.pinned_pool().unwrap();
        let allocated = || [rig.device.stats(), pinned.stats()].map(|s| s.allocated.current);
        let mut addresses = Vec::new();
        for _ in 0..3 {
            let on_card = Buffer::<f32>::zeros(&stream, 1024).unwrap();
            assert_eq!(allocated(), [4096, 0]);
            let on_host = PinnedBuffer::<u16>::zeros(&stream, 256).unwrap();
            assert_eq!(allocated(), [4096, 512]);
            addresses.push([on_card.address(), on_host.address()]);
            drop(on_card);
            assert_eq!(allocated(), [0, 512]);
            drop(on_host);
            assert_eq!(allocated(), [0, 0]);
        }
        assert_eq!(addresses, [addresses[0]; 3]);
        assert_eq!(rig.sim.calls("cuMemHostAlloc"), 1);
        assert_eq!(pinned.empty_cache(), Ok(2 * MIB));
        assert_eq!(rig.sim.calls("cuMemFreeHost"), 1);
    });
}

#[test]
fn a_reused_buffer_is_zeros_again() {
    run(card(GIB), |rig| {
        let stream = rig.context().default_stream();
        for _ in 0..2 {
            let mut on_card = Buffer::<u32>::zeros(&stream, 3).unwrap();
            let mut on_host = PinnedBuffer::<u32>::zeros(&stream, 3).unwrap();
            assert_eq!(stream.clone_dtoh(&on_card).unwrap(), [0; 3]);
            assert_eq!(on_host.as_slice().unwrap(), [0; 3]);
            on_host.as_mut_slice().unwrap().fill(7);
            stream.memcpy_htod(&on_host, &mut on_card).unwrap();
            assert_eq!(stream.clone_dtoh(&on_card).unwrap(), [7; 3]);
        }
    });
}

#[test]
fn empty_and_absurd_lengths_are_handled() {
    run(card(GIB), |rig| {
        let stream = rig.context().default_stream();
        assert!(Buffer::<u64>::zeros(&stream, 0).unwrap().is_empty());
        let empty = PinnedBuffer::<u64>::zeros(&stream, 0).unwrap();
        assert_eq!(empty.as_slice().unwrap(), [0; 0]);
        // The first would wrap round to eight bytes.
        for len in [(1 << 61) + 1, 1 << 50] {
            assert!(is_out_of_memory(Buffer::<u64>::zeros(&stream, len)));
            assert!(is_out_of_memory(PinnedBuffer::<u64>::zeros(&stream, len)));
        }
        let refusal = Buffer::<u8>::growable(&stream, 2, 1).unwrap_err();
        assert!(matches!(refusal, Error::TooLong { len: 2, .. }));
    });
}

#[test]
fn the_host_never_sees_a_pinned_buffer_in_the_middle_of_a_copy() {
    run(card(GIB).work(Work::UntilWaited), |rig| {
        let context = rig.context();
        for stream in [context.default_stream(), context.per_thread_stream()] {
            let mut on_card = Buffer::<u32>::zeros(&stream, 2).unwrap();
            let mut staged = PinnedBuffer::<u32>::zeros(&stream, 2).unwrap();
            staged.as_mut_slice().unwrap().fill(1);
            let waits = rig.sim.calls("cuStreamSynchronize");
            stream.memcpy_htod(&staged, &mut on_card).unwrap();
            assert_eq!(rig.sim.calls("cuStreamSynchronize"), waits);

            staged.as_mut_slice().unwrap().fill(2);
            stream.memcpy_dtoh(&on_card, &mut staged).unwrap();
            let read = move || staged.as_slice().unwrap().to_vec();
            assert_eq!(std::thread::spawn(read).join().unwrap(), [1, 1]);
        }
    });
}

#[test]
fn a_pinned_buffer_is_reused_only_after_its_copies_on_any_stream() {
    run(card(GIB).work(Work::UntilWaited), |rig| {
        let own = rig.context().default_stream();
        for stream in [own.clone(), own.fork().unwrap()] {
            let mut on_card = Buffer::<u32>::zeros(&stream, 2).unwrap();
            let mut staged = PinnedBuffer::<u32>::zeros(&own, 2).unwrap();
            staged.as_mut_slice().unwrap().fill(5);
            stream.memcpy_htod(&staged, &mut on_card).unwrap();
            drop(staged);
            let _successor = PinnedBuffer::<u32>::zeros(&own, 2).unwrap();
            assert_eq!(stream.clone_dtoh(&on_card).unwrap(), [5, 5]);
        }
    });
}

#[test]
fn a_pinned_buffer_that_is_dropped_in_a_capture_is_reused_after_its_copies() {
    run(card(GIB).work(Work::UntilWaited), |rig| {
        let stream = rig.context().new_stream().unwrap();
        let mut on_card = Buffer::<u32>::zeros(&stream, 2).unwrap();
        let mut staged = PinnedBuffer::<u32>::zeros(&stream, 2).unwrap();
        staged.as_mut_slice().unwrap().fill(5);
        stream.memcpy_htod(&staged, &mut on_card).unwrap();
        let handle = Stream(stream.cu_stream().addr());
        rig.capture(handle, CaptureMode::Relaxed, || drop(staged));

        drop(PinnedBuffer::<u32>::zeros(&stream, 2).unwrap());
        assert_eq!(stream.clone_dtoh(&on_card).unwrap(), [5, 5]);
        let pinned = rig.device.pinned_pool().unwrap();
        pinned.empty_cache().unwrap();
        assert_eq!(pinned.stats().reserved.current, 0);
    });
}

#[test]
fn a_pinned_buffer_carries_data_between_cards() {
    run(
        Settings::new().cards([GIB, GIB]).work(Work::UntilWaited),
        |rig| {
            let [first, second] =
                [0, 1].map(|card| CudaContext::new(card).unwrap().per_thread_stream());
            let source = first.clone_htod(&[3_u32, 4]).unwrap();
            let mut target = second.alloc_zeros::<u32>(2).unwrap();
            let mut staged = PinnedBuffer::<u32>::zeros(&first, 2).unwrap();
            first.memcpy_dtoh(&source, &mut staged).unwrap();
            second.memcpy_htod(&staged, &mut target).unwrap();
            assert_eq!(
                rig.cuda.current().unwrap().0,
                second.context().cu_ctx().addr()
            );
            staged.as_mut_slice().unwrap().fill(0);
            assert_eq!(second.clone_dtoh(&target).unwrap(), [3, 4]);
        },
    );
}

#[test]
fn an_error_that_cudarc_has_stored_skips_no_wait() {
    run(card(GIB).work(Work::UntilWaited), |rig| {
        let own = rig.context().default_stream();
        for stream in [own.clone(), own.fork().unwrap()] {
            let source = stream.clone_htod(&[3_u32, 4]).unwrap();
            let mut staged = PinnedBuffer::<u32>::zeros(&own, 2).unwrap();
            stream.memcpy_dtoh(&source, &mut staged).unwrap();
            let earlier = Err(DriverError(CUresult::CUDA_ERROR_INVALID_VALUE));
            own.context().record_err::<()>(earlier);
            assert_eq!(staged.as_slice().unwrap(), [3, 4]);
            assert_eq!(own.context().check_err(), earlier);
        }
    });
}

#[test]
fn buffers_and_arenas_can_be_dropped_during_a_capture() {
    run(card(GIB), |rig| {
        let context = rig.context();
        let mut on_card = context.default_stream().alloc_zeros::<u32>(2).unwrap();
        let streams = [
            context.default_stream(),
            context.per_thread_stream(),
            context.new_stream().unwrap(),
        ];
        let staged = streams.map(|stream| {
            let staged = PinnedBuffer::<u32>::zeros(&stream, 2).unwrap();
            stream.memcpy_htod(&staged, &mut on_card).unwrap();
            staged
        });
        let arena = FixedArena::on_device(&context.default_stream(), 64 << 20, 8).unwrap();
        rig.capture(OWN, CaptureMode::Global, || drop((staged, arena)));
        assert!(rig.sim.used_bytes(0) < 64 * MIB);
    });
}

#[test]
fn copies_on_other_streams_stay_in_order_beside_a_capture() {
    run(card(GIB).work(Work::UntilWaited), |rig| {
        let context = rig.context();
        let [own, from, to, captured] = [(); 4].map(|()| context.new_stream().unwrap());
        let source = from.clone_htod(&[3_u32, 4]).unwrap();
        let mut target = to.alloc_zeros::<u32>(2).unwrap();
        let mut staged = PinnedBuffer::<u32>::zeros(&own, 2).unwrap();
        let captured = Stream(captured.cu_stream().addr());
        rig.capture(captured, CaptureMode::Relaxed, || {
            from.memcpy_dtoh(&source, &mut staged).unwrap();
            to.memcpy_htod(&staged, &mut target).unwrap();
            assert_eq!(staged.as_slice().unwrap(), [3, 4]);
        });
        assert_eq!(to.clone_dtoh(&target).unwrap(), [3, 4]);
    });
}

#[test]
fn pinned_pages_that_have_died_in_a_reset_are_not_used() {
    run(card(GIB), |rig| {
        let new = || PinnedBuffer::<u8>::zeros(&rig.context().default_stream(), 8).unwrap();
        let survivor = new();
        rig.sim.cuda().reset_primary(0).unwrap();
        let successor = new();
        assert_eq!(rig.sim.calls("cuMemHostAlloc"), 2);
        assert!(survivor.as_slice().is_err());
        drop(survivor);
        assert_ne!(new().address(), successor.address());
    });
}

#[test]
fn the_pinned_pool_has_a_limit_and_serves_no_tensors() {
    run(card(GIB), |rig| {
        let stream = rig.context().default_stream();
        let pinned = rig.device.pinned_pool().unwrap();
        pinned.set_limit(Some(Size::bytes(4 * MIB))).unwrap();
        let _all = PinnedBuffer::<u32>::zeros(&stream, 4 * WORDS).unwrap();
        assert!(is_out_of_memory(PinnedBuffer::<u8>::zeros(&stream, 1)));
        let refusal = rig.device.set_current_pool(&pinned);
        assert!(matches!(refusal, Err(Error::ForeignPool { .. })));
    });
}

#[test]
fn cached_pinned_pages_go_with_the_programs_last_hold_on_the_context() {
    run(card(GIB), |rig| {
        let staged = PinnedBuffer::<u8>::zeros(&rig.context().default_stream(), 1).unwrap();
        rig.cuda.release_primary(0).unwrap();
        assert_eq!(staged.as_slice().unwrap(), [0]);
        drop(staged);
        assert_eq!(rig.sim.calls("cuMemFreeHost"), 1);
        assert_eq!(
            rig.cuda.synchronize_context(),
            Err(Code::CONTEXT_IS_DESTROYED)
        );
    });
}

#[test]
fn a_buffer_grows_in_place_without_a_copy() {
    run(card(GIB), |rig| {
        let stream = rig.context().default_stream();
        let pool = rig.device.create_pool("kv");
        let growable = || Buffer::<u32>::growable(&stream, 2, 512 * WORDS);
        let mut keys = rig.device.with_pool(&pool, growable).unwrap().unwrap();
        stream.memcpy_htod(&[4, 2], &mut keys).unwrap();
        let (address, copies_before) = (keys.address(), copies(rig));
        assert_eq!(rig.sim.used_bytes(0), 2 * MIB);

        for mebibytes in [1, 3, 4, 40] {
            // Other blocks, which would like the addresses after it.
            rig.device
                .with_pool(&pool, || rig.allocate(6 * MIB))
                .unwrap();
            keys.grow(mebibytes * WORDS).unwrap();
        }
        assert_eq!((keys.address(), keys.len()), (address, 40 * WORDS));
        assert_eq!(copies(rig), copies_before);
        assert_eq!(pool.stats().allocated.current, (40 + 4 * 6) * MIB);
        assert_eq!(rig.sim.used_bytes(0), pool.stats().reserved.current);
        let contents = stream.clone_dtoh(&keys).unwrap();
        assert!(contents[..2] == [4, 2] && contents[2..] == vec![0; 40 * WORDS - 2]);
    });
}

#[test]
fn a_grown_buffers_pages_and_addresses_serve_the_next() {
    run(card(256 * MIB), |rig| {
        let stream = rig.context().default_stream();
        // Together they ask for more addresses than the card has.
        for _ in 0..300 {
            let mut keys = Buffer::<u32>::growable(&stream, 0, 256 * WORDS).unwrap();
            keys.grow(4 * WORDS).unwrap();
            drop(keys);
            stream.synchronize().unwrap();
            rig.sim.finish();
        }
        assert!(rig.sim.peak_bytes(0) <= 8 * MIB, "{}", rig.device.stats());
        rig.device.empty_cache().unwrap();
        assert_eq!((rig.sim.used_bytes(0), rig.sim.mappings()), (0, 0));
    });
}

#[test]
fn growth_takes_what_other_pools_have_cached_and_then_fails_cleanly() {
    run(card(128 * MIB), |rig| {
        let stream = rig.context().default_stream();
        let mut keys = Buffer::<u32>::growable(&stream, 1, 1024 * WORDS).unwrap();
        let other = rig.device.create_pool("other");
        let cache = || rig.free(rig.allocate(100 * MIB));
        rig.device.with_pool(&other, cache).unwrap();
        keys.grow(100 * WORDS).unwrap();

        rig.allocate(20 * MIB);
        assert!(is_out_of_memory(keys.grow(120 * WORDS)));
        assert!(is_out_of_memory(keys.grow(1000 * WORDS)));
        assert!(matches!(
            keys.grow(1025 * WORDS),
            Err(Error::TooLong { .. })
        ));
        assert_eq!((keys.len(), rig.device.stats().failures), (100 * WORDS, 2));
        keys.grow(104 * WORDS).unwrap();
    });
}

#[test]
fn growth_survives_the_failure_of_any_driver_call() {
    run(card(GIB), |rig| {
        let stream = rig.context().default_stream();
        for call in [
            "cuMemCreate",
            "cuMemMap",
            "cuMemSetAccess",
            "cuMemsetD8Async",
        ] {
            let mut keys = Buffer::<u32>::growable(&stream, 1, 64 * WORDS).unwrap();
            stream.memcpy_htod(&[9], &mut keys).unwrap();
            rig.sim.fail_nth_call(call, 1, Code::UNKNOWN);
            assert!(keys.grow(8 * WORDS).is_err(), "{call}");
            assert_eq!(stream.clone_dtoh(&keys).unwrap(), [9]);

            keys.grow(8 * WORDS).unwrap();
            assert_eq!(stream.clone_dtoh(&keys.slice(..2)).unwrap(), [9, 0]);
            drop(keys);
            rig.device.empty_cache().unwrap();
            assert_eq!(rig.sim.used_bytes(0), 0, "{call}");
        }
    });
}

#[test]
fn a_buffer_is_ordered_across_streams_as_it_grows_and_is_dropped() {
    run(card(GIB).work(Work::UntilWaited), |rig| {
        let context = rig.context();
        let [own, other] = [(); 2].map(|()| context.new_stream().unwrap());
        let mut keys = Buffer::<u32>::growable(&own, 1, 8 * WORDS).unwrap();
        for len in [2, 4 * WORDS] {
            other.memset_zeros(&mut keys).unwrap();
            keys.grow(len).unwrap();
        }
        other.memset_zeros(&mut keys).unwrap();
        let address = keys.address();
        drop(keys);
        // The race detector fails the run unless this is behind all of that.
        let successor = rig.allocate_on(Stream(own.cu_stream().addr()), 4 * MIB);
        assert_eq!(successor, address);
    });
}

#[test]
fn where_no_pages_are_mapped_a_growable_buffer_takes_its_memory_at_once() {
    let grows_in_place = |rig: &Rig| {
        let stream = rig.context().default_stream();
        let mut keys = Buffer::<u32>::growable(&stream, 1, 8 * WORDS).unwrap();
        let (address, used) = (keys.address(), rig.sim.used_bytes(0));
        keys.grow(8 * WORDS).unwrap();
        assert_eq!((keys.address(), rig.sim.used_bytes(0)), (address, used));
    };
    run(card(GIB).quirk(Quirk::NoVirtualMemory), grows_in_place);
    run_with(card(GIB), Config::default().enabled(false), grows_in_place);
}
