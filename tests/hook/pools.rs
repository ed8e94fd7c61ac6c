//! Named pools: how long they live, what they count, and who allocates from them.

use std::pin::pin;
use std::task::{Context, Poll, Waker};
use std::thread;

use tallow::{Config, Error, Pool, Size};

use crate::support::{Code, GIB, MIB, OWN, Rig, Settings, card, run, run_with};

fn allocated(pool: &Pool) -> u64 {
    pool.stats().allocated.current
}

fn allocate_in(rig: &Rig, pool: &Pool, bytes: u64) -> u64 {
    rig.device.with_pool(pool, || rig.allocate(bytes)).unwrap()
}

fn on_another_thread<T: Send>(rig: &Rig, work: impl FnOnce() -> T + Send) -> T {
    let bound = || {
        rig.cuda.bind(0).unwrap();
        work()
    };
    thread::scope(|threads| threads.spawn(bound).join().unwrap())
}

#[test]
fn a_pool_lives_as_long_as_a_handle_or_a_block() {
    run(card(GIB), |rig| {
        let pool = rig.device.create_pool("model");
        let [kept, freed] = [(); 2].map(|()| allocate_in(rig, &pool, 32 * MIB));
        rig.stamp(kept, 32 * MIB);
        rig.free(freed);
        let other_handle = pool.clone();
        drop(pool);
        rig.cuda.synchronize(OWN).unwrap();
        assert_eq!(rig.sim.used_bytes(0), 64 * MIB);

        drop(other_handle);
        rig.cuda.synchronize(OWN).unwrap();
        assert_eq!(rig.sim.used_bytes(0), 32 * MIB);
        rig.assert_stamped(kept, 32 * MIB);

        rig.free(kept);
        rig.cuda.synchronize(OWN).unwrap();
        assert_eq!(rig.sim.used_bytes(0), 0);
    });
}

#[test]
fn the_default_pool_outlives_its_handles() {
    run(card(GIB), |rig| {
        rig.free(rig.allocate(8 * MIB));
        drop(rig.device.default_pool());
        rig.cuda.synchronize(OWN).unwrap();
        assert_eq!(rig.device.default_pool().stats().cached.current, 8 * MIB);
        assert_eq!(rig.device.default_pool(), rig.device.default_pool());
    });
}

#[test]
fn the_device_keeps_its_current_pool_open_for_every_thread() {
    run(card(GIB), |rig| {
        let device = &rig.device;
        device.set_current_pool(&device.create_pool("a")).unwrap();
        on_another_thread(rig, || rig.free(rig.allocate(8 * MIB)));
        rig.cuda.synchronize(OWN).unwrap();
        let stats = device.current_pool().unwrap().stats();
        assert_eq!((stats.allocations, stats.cached.current), (1, 8 * MIB));

        device.clear_current_pool();
        assert_eq!((device.current_pool(), rig.sim.used_bytes(0)), (None, 0));
    });
}

#[test]
fn scopes_nest_belong_to_one_thread_and_end_with_a_panic() {
    run(card(GIB), |rig| {
        let [outer, inner] = ["outer", "inner"].map(|name| rig.device.create_pool(name));
        let work = || {
            rig.allocate(MIB);
            allocate_in(rig, &inner, 2 * MIB);
            on_another_thread(rig, || rig.allocate(4 * MIB));
            rig.allocate(8 * MIB);
            panic!("a request went wrong");
        };
        let scoped = std::panic::AssertUnwindSafe(|| rig.device.with_pool(&outer, work));
        assert!(std::panic::catch_unwind(scoped).is_err());
        rig.allocate(16 * MIB);
        let pools = [&outer, &inner, &rig.device.default_pool()];
        assert_eq!(pools.map(allocated), [9 * MIB, 2 * MIB, 20 * MIB]);
    });
}

#[test]
fn a_block_goes_back_to_its_pool_from_any_thread_and_scope() {
    run(card(GIB), |rig| {
        let [own, other] = ["own", "other"].map(|name| rig.device.create_pool(name));
        let block = allocate_in(rig, &own, 8 * MIB);
        on_another_thread(rig, || rig.device.with_pool(&other, || rig.free(block))).unwrap();
        assert_eq!((own.stats().frees, other.stats().frees), (1, 0));
        assert_eq!(own.stats().cached.current, 8 * MIB);
    });
}

#[test]
fn a_pool_of_another_device_is_refused_with_both_named() {
    run(Settings::new().cards([GIB, GIB]), |rig| {
        let (pool, second) = (rig.device.create_pool("kv"), tallow::device(1).unwrap());
        let refusal = second.set_current_pool(&pool).unwrap_err();
        let text = "pool \"kv\" belongs to GPU 0, not to GPU 1";
        assert_eq!(refusal.to_string(), text);
        assert_eq!(
            second.with_pool(&pool, || unreachable!()),
            Err::<(), _>(refusal)
        );
        assert_eq!(
            (rig.device.current_pool(), second.current_pool()),
            (None, None)
        );
    });
}

#[test]
fn a_limit_binds_its_own_pool_only() {
    run(card(GIB), |rig| {
        let pool = rig.device.create_pool("scratch");
        pool.set_limit(Some(Size::bytes(32 * MIB))).unwrap();
        assert_eq!(pool.limit(), Some(32 * MIB));
        let blocks = rig.device.with_pool(&pool, || rig.fill(8 * MIB)).unwrap();
        assert_eq!((blocks.len(), pool.stats().failures), (4, 1));
        rig.allocate(64 * MIB);

        pool.set_limit(None).unwrap();
        allocate_in(rig, &pool, 8 * MIB);
    });
}

#[test]
fn idle_pages_beyond_the_threshold_go_back_at_a_wait() {
    run(card(GIB), |rig| {
        let [pool, other] = ["pool", "other"].map(|name| rig.device.create_pool(name));
        pool.set_release_threshold(Some(Size::bytes(16 * MIB)));
        assert_eq!(pool.release_threshold(), Some(16 * MIB));
        for pool in [&pool, &other] {
            rig.free(allocate_in(rig, pool, 64 * MIB));
        }
        rig.cuda.synchronize(OWN).unwrap();
        let reserved = [&pool, &other].map(|pool| pool.stats().reserved.current);
        assert_eq!(reserved, [16 * MIB, 64 * MIB]);
    });
}

#[test]
fn trimming_one_pool_leaves_the_others() {
    run(card(GIB), |rig| {
        let [pool, other] = ["pool", "other"].map(|name| rig.device.create_pool(name));
        for pool in [&pool, &other] {
            rig.free(allocate_in(rig, pool, 64 * MIB));
        }
        assert_eq!(pool.trim_to(24 * MIB), Ok(40 * MIB));
        assert_eq!(pool.empty_cache(), Ok(24 * MIB));
        assert_eq!(rig.sim.used_bytes(0), 64 * MIB);
    });
}

#[test]
fn idle_pages_pass_between_the_pools_of_a_full_card() {
    run(card(256 * MIB), |rig| {
        let [first, second] = ["first", "second"].map(|name| rig.device.create_pool(name));
        rig.free(allocate_in(rig, &first, 200 * MIB));
        let created = rig.sim.calls("cuMemCreate");
        let block = allocate_in(rig, &second, 200 * MIB);
        rig.stamp(block, 200 * MIB);
        assert_eq!(rig.sim.calls("cuMemCreate"), created);
        let reserved = [&first, &second].map(|pool| pool.stats().reserved.current);
        assert_eq!(reserved, [0, 200 * MIB]);

        let refused = rig
            .device
            .with_pool(&first, || rig.cuda.alloc_async(200 * MIB, OWN));
        assert_eq!(refused, Ok(Err(Code::OUT_OF_MEMORY)));
    });
}

#[test]
fn small_steps_in_two_pools_cost_no_fences() {
    run(card(GIB), |rig| {
        let pool = rig.device.create_pool("scratch");
        let step = || {
            rig.free(allocate_in(rig, &pool, 100_000));
            rig.free(rig.allocate(100_000));
            rig.cuda.synchronize(OWN).unwrap();
        };
        (0..2).for_each(|_| step());
        let fences = rig.sim.calls("cuEventRecord");
        (0..5).for_each(|_| step());
        assert_eq!(rig.sim.calls("cuEventRecord"), fences);
    });
}

#[test]
fn a_bound_closure_keeps_the_pool_that_was_current() {
    run(card(GIB), |rig| {
        let [first, second] = ["first", "second"].map(|name| rig.device.create_pool(name));
        let unpooled = rig.device.bind(|| rig.allocate(MIB));
        rig.device.set_current_pool(&first).unwrap();
        let pooled = rig.device.bind(|| rig.allocate(2 * MIB));
        rig.device.set_current_pool(&second).unwrap();

        on_another_thread(rig, || pooled().and(unpooled())).unwrap();
        let pools = [&rig.device.default_pool(), &first, &second];
        assert_eq!(pools.map(allocated), [MIB, 2 * MIB, 0]);
    });
}

#[test]
fn a_bound_future_keeps_its_pool_across_awaits_and_to_itself() {
    run(card(GIB), |rig| {
        let pool = rig.device.create_pool("request");
        let task = async {
            rig.allocate(MIB);
            let mut is_first = true;
            std::future::poll_fn(|_| match std::mem::take(&mut is_first) {
                true => Poll::Pending,
                false => Poll::Ready(()),
            })
            .await;
            rig.allocate(2 * MIB);
        };
        let task = rig.device.with_pool(&pool, || rig.device.bind_future(task));
        let mut task = pin!(task.unwrap());
        let mut poll = || task.as_mut().poll(&mut Context::from_waker(Waker::noop()));

        assert_eq!(poll(), Poll::Pending);
        rig.allocate(4 * MIB);
        assert_eq!(on_another_thread(rig, poll), Poll::Ready(Ok(())));
        let pools = [&pool, &rig.device.default_pool()];
        assert_eq!(pools.map(allocated), [3 * MIB, 4 * MIB]);
    });
}

#[test]
fn pools_change_nothing_while_tallow_is_disabled() {
    run_with(card(GIB), Config::default().enabled(false), |rig| {
        let pool = rig.device.create_pool("weights");
        let refusal = pool.set_limit(Some(Size::bytes(MIB)));
        assert_eq!(refusal, Err(tallow::Error::NotManaged(pool.location())));
        rig.device.set_current_pool(&pool).unwrap();
        allocate_in(rig, &pool, 8 * MIB);
        assert_eq!((allocated(&pool), rig.sim.calls("cuMemAllocAsync")), (0, 1));
    });
}

#[test]
fn pools_that_close_under_a_busy_thread_leave_nothing_behind() {
    run(card(GIB), |rig| {
        thread::scope(|threads| {
            let worker = threads.spawn(|| {
                rig.cuda.bind(0).unwrap();
                (0..300).for_each(|_| rig.free(rig.allocate(4 * MIB)));
            });
            while !worker.is_finished() {
                let pool = rig.device.create_pool("brief");
                rig.device.set_current_pool(&pool).unwrap();
                thread::yield_now();
            }
        });
        rig.device.clear_current_pool();
        rig.device.empty_cache().unwrap();
        let stats = rig.device.stats();
        assert_eq!((stats.allocations, stats.frees), (300, 300));
        assert_eq!(rig.sim.used_bytes(0), 0);
    });
}

/// A framework that, like Burn, queues its allocations for a thread of its own.
mod device_wide {
    use std::sync::Mutex;

    use tallow::{Adapter, Device, Location};

    use super::*;

    static QUEUE: Mutex<Vec<(Rig, u64)>> = Mutex::new(Vec::new());

    enum Queued {}

    impl Adapter for Queued {
        type Device = Location;
        type Error = Error;

        const SCOPES_ARE_DEVICE_WIDE: bool = true;

        fn open_cuda(ordinal: usize) -> Result<Location, Error> {
            Ok(Location::Cuda(ordinal))
        }

        fn open_host() -> Result<Location, Error> {
            Ok(Location::Host)
        }

        fn location(device: &Location) -> Location {
            *device
        }

        fn flush(_: &Location) {
            let queued = std::mem::take(&mut *QUEUE.lock().unwrap());
            for (rig, bytes) in queued {
                on_another_thread(&rig, || rig.allocate(bytes));
            }
        }

        fn allocate_and_free(_: &Location) -> Option<Result<(), Error>> {
            None
        }

        fn error(error: Error) -> Error {
            error
        }
    }

    #[test]
    fn queued_work_gets_the_pool_that_it_was_asked_in() {
        run(card(GIB), |rig| {
            let device = Device::<Queued>::new_cuda(0).unwrap();
            let ask = |bytes| QUEUE.lock().unwrap().push((rig.clone(), bytes));
            let [outer, inner] = ["outer", "inner"].map(|name| device.create_pool(name));
            ask(MIB);
            let work = || {
                ask(2 * MIB);
                device.with_pool(&inner, || ask(4 * MIB)).unwrap();
                ask(8 * MIB);
            };
            device.with_pool(&outer, work).unwrap();
            ask(16 * MIB);
            let pools = [&device.default_pool(), &outer, &inner];
            assert_eq!(pools.map(allocated), [17 * MIB, 10 * MIB, 4 * MIB]);
        });
    }

    #[test]
    fn a_scope_ends_although_its_last_flush_panics() {
        run(card(GIB), |rig| {
            let device = Device::<Queued>::new_cuda(0).unwrap();
            let pool = device.create_pool("pool");
            let ask_too_much = || QUEUE.lock().unwrap().push((rig.clone(), 2 * GIB));
            let scoped = std::panic::AssertUnwindSafe(|| device.with_pool(&pool, ask_too_much));
            assert!(std::panic::catch_unwind(scoped).is_err());
            rig.allocate(MIB);
            assert_eq!([&pool, &device.default_pool()].map(allocated), [0, MIB]);
        });
    }

    #[test]
    fn another_threads_scope_is_refused_until_this_one_ends() {
        run(card(GIB), |rig| {
            let device = Device::<Queued>::new_cuda(0).unwrap();
            let pool = device.create_pool("pool");
            let try_elsewhere = || {
                on_another_thread(rig, || {
                    assert_eq!(device.current_pool(), None);
                    device.with_pool(&pool, || ())
                })
            };
            let overlap = device.with_pool(&pool, try_elsewhere).unwrap();
            assert!(matches!(overlap, Err(Error::ScopeInUse { .. })));
            assert_eq!(try_elsewhere(), Ok(()));
        });
    }
}

#[test]
#[allow(unsafe_code)]
fn entering_the_default_pool_again_and_again_takes_no_more_host_memory() {
    run(card(GIB), |rig| {
        // SAFETY: the call has no arguments.
        let in_use = || unsafe { libc::mallinfo2() }.uordblks;
        let enter = |times| {
            for _ in 0..times {
                let empty = || rig.cuda.alloc_async(0, OWN).unwrap();
                rig.device
                    .with_pool(&rig.device.default_pool(), empty)
                    .unwrap();
            }
        };
        enter(10);
        let before = in_use();
        enter(1000);
        assert!(in_use() < before + 10_000);
    });
}
