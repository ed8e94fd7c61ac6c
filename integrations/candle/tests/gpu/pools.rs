//! Named pools, with candle's own allocations in them.

use std::pin::pin;
use std::task::{Context, Poll, Waker};
use std::thread;

use tallow_candle::Device;
use tallow_candle::tallow::{Pool, Size};
use tallow_sim::Settings;

use crate::server::Server;
use crate::support::{GIB, MIB, Marked, is_out_of_memory, on_card, simulated, zeros};

fn allocated(pool: &Pool) -> u64 {
    pool.stats().allocated.current
}

/// Polls on a new thread each time, as an executor may.
fn finish<F: Future<Output: Send> + Send>(future: F, mut between_polls: impl FnMut()) -> F::Output {
    let mut future = pin!(future);
    loop {
        let poll = || {
            future
                .as_mut()
                .poll(&mut Context::from_waker(Waker::noop()))
        };
        match thread::scope(|threads| threads.spawn(poll).join().unwrap()) {
            Poll::Ready(output) => return output,
            Poll::Pending => between_polls(),
        }
    }
}

async fn yield_once() {
    let mut polls = [Poll::Pending, Poll::Ready(())].into_iter();
    std::future::poll_fn(|_| polls.next().unwrap()).await;
}

#[test]
fn a_new_pool_is_empty_and_can_be_dropped_unused() {
    on_card(GIB, |device| {
        let pool = device.create_pool("weights");
        assert_eq!((pool.name(), pool.stats()), ("weights", Default::default()));
        assert_ne!(pool, device.create_pool("weights"));
        drop(pool);
        assert_eq!(device.stats().reserved.peak, 0);
        Ok(())
    });
}

#[test]
fn a_pool_lives_until_its_last_tensor_is_dropped() {
    on_card(GIB, |device| {
        let pool = device.create_pool("weights");
        let tensor = device.with_pool(&pool, || Marked::new(1, 8 * MIB, &device))??;
        drop(pool);
        tensor.assert_unchanged();
        drop(tensor);
        device.synchronize()?;
        assert_eq!(device.stats().reserved.current, 0);
        Ok(())
    });
}

#[test]
fn the_default_pool_serves_when_none_is_chosen_and_is_only_borrowed() {
    on_card(GIB, |device| {
        drop(device.default_pool());
        assert_eq!(device.current_pool(), None);
        let tensor = zeros(8 * MIB, &device)?;
        assert_eq!(allocated(&device.default_pool()), 8 * MIB);
        drop(tensor);
        device.synchronize()?;
        assert_eq!(device.default_pool().stats().cached.current, 8 * MIB);
        Ok(())
    });
}

#[test]
fn a_release_threshold_decides_what_a_wait_gives_back() {
    on_card(GIB, |device| {
        let pool = device.create_pool("scratch");
        for (threshold, kept) in [(u64::MAX, 16 * MIB), (4 * MIB, 4 * MIB), (MIB, 0)] {
            pool.set_release_threshold(Some(Size::bytes(threshold)));
            device.with_pool(&pool, || zeros(16 * MIB, &device))??;
            device.synchronize()?;
            assert_eq!(pool.stats().reserved.current, kept);
        }
        Ok(())
    });
}

#[test]
fn the_current_pool_is_set_switched_and_cleared() {
    on_card(GIB, |device| {
        let [first, second] = ["first", "second"].map(|name| device.create_pool(name));
        let mut tensors = Vec::new();
        for (pool, bytes) in [(&first, 512), (&second, 1024)] {
            device.set_current_pool(pool)?;
            assert_eq!(device.current_pool().as_ref(), Some(pool));
            tensors.push(zeros(bytes, &device)?);
        }
        device.clear_current_pool();
        assert_eq!(device.current_pool(), None);
        tensors.push(zeros(2048, &device)?);
        let pools = [&first, &second, &device.default_pool()];
        assert_eq!(pools.map(allocated), [512, 1024, 2048]);
        Ok(())
    });
}

#[test]
fn the_current_pool_serves_every_stream_of_its_gpu() {
    on_card(GIB, |device| {
        let pool = device.create_pool("shared");
        device.set_current_pool(&pool)?;
        let own_stream = Device::new_cuda_with_stream(0)?;
        let _tensor = zeros(512, &own_stream)?;
        assert_eq!(
            (own_stream.current_pool(), allocated(&pool)),
            (Some(pool), 512)
        );
        Ok(())
    });
}

#[test]
fn a_pool_of_another_gpu_is_refused_with_both_named() {
    simulated(Settings::new().cards([GIB, GIB]), |_| {
        let (first, second) = (Device::new_cuda(0)?, Device::new_cuda(1)?);
        let pool = first.create_pool("kv");
        let refusal = second.set_current_pool(&pool).unwrap_err().to_string();
        assert!(
            refusal.contains("belongs to GPU 0, not to GPU 1"),
            "{refusal}"
        );
        assert_eq!((first.current_pool(), second.current_pool()), (None, None));

        let _elsewhere = first.with_pool(&pool, || zeros(512, &second))??;
        assert_eq!(
            (allocated(&pool), allocated(&second.default_pool())),
            (0, 512)
        );
        Ok(())
    });
}

#[test]
fn intermediates_come_from_the_pool_and_go_back_from_any_thread() {
    on_card(GIB, |device| {
        let pool = device.create_pool("scratch");
        let input = zeros(MIB, &device)?;
        let output = device.with_pool(&pool, || (&input + &input)? * &input)??;
        assert_eq!(
            (allocated(&pool), pool.stats().allocated.peak),
            (MIB, 2 * MIB)
        );
        thread::spawn(|| drop(output)).join().unwrap();
        assert_eq!(
            (allocated(&pool), allocated(&device.default_pool())),
            (0, MIB)
        );
        Ok(())
    });
}

#[test]
fn a_closure_keeps_the_pool_that_was_current_when_it_was_bound() {
    on_card(GIB, |device| {
        let [first, second] = ["first", "second"].map(|name| device.create_pool(name));
        device.set_current_pool(&first)?;
        let own = device.clone();
        let job = device.bind(move || (own.current_pool(), zeros(1024, &own)));
        device.set_current_pool(&second)?;

        let (seen, _tensor) = thread::spawn(job).join().unwrap()?;
        assert_eq!([&first, &second].map(allocated), [1024, 0]);
        assert_eq!(seen, Some(first));
        Ok(())
    });
}

#[test]
fn a_future_keeps_its_pool_from_its_binding_and_across_awaits() {
    on_card(GIB, |device| {
        let [first, second] = ["first", "second"].map(|name| device.create_pool(name));
        device.set_current_pool(&first)?;
        let task = device.bind_future(async {
            let before = zeros(512, &device);
            yield_once().await;
            (device.current_pool(), before, zeros(1024, &device))
        });
        device.set_current_pool(&second)?;

        let mut others = Vec::new();
        let (seen, _before, _after) = finish(task, || others.push(zeros(4096, &device)))?;
        assert_eq!([&first, &second].map(allocated), [512 + 1024, 4096]);
        assert_eq!(seen, Some(first));
        Ok(())
    });
}

#[test]
fn a_pools_peak_stays_until_it_is_reset_to_the_present() {
    on_card(GIB, |device| {
        let pool = device.create_pool("scratch");
        let figures = || (allocated(&pool), pool.stats().allocated.peak);
        let make = |bytes| device.with_pool(&pool, || zeros(bytes, &device));
        let (kept, passing) = (make(512)??, make(MIB)??);
        assert_eq!(figures(), (MIB + 512, MIB + 512));
        drop(passing);
        assert_eq!(figures(), (512, MIB + 512));
        pool.reset_peaks();
        assert_eq!(figures(), (512, 512));
        drop(kept);
        assert_eq!(figures(), (0, 512));
        assert_eq!(device.stats().allocated.peak, MIB + 512);
        Ok(())
    });
}

#[test]
fn a_pools_limit_and_trim_leave_the_others_alone() {
    on_card(GIB, |device| {
        let pool = device.create_pool("scratch");
        pool.set_limit(Some(Size::bytes(16 * MIB)))?;
        let make = |bytes| device.with_pool(&pool, || zeros(bytes, &device));
        assert!(is_out_of_memory(&make(32 * MIB)?.unwrap_err()));
        drop((make(16 * MIB)??, zeros(32 * MIB, &device)?));
        assert_eq!(pool.trim_to(4 * MIB)?, 12 * MIB);
        assert_eq!(device.stats().reserved.current, 36 * MIB);
        Ok(())
    });
}

#[test]
fn idle_pages_pass_to_another_pool() {
    on_card(GIB, |device| {
        let [first, second] = ["first", "second"].map(|name| device.create_pool(name));
        for pool in [&first, &second] {
            device.with_pool(pool, || zeros(768 * MIB, &device))??;
        }
        assert!(first.stats().reserved.current <= 256 * MIB);
        Ok(())
    });
}

#[test]
fn the_example_server_gives_an_unloaded_models_memory_back_to_the_driver() {
    simulated(Settings::new().cards([24 * GIB]).contents(false), |sim| {
        let mut server = Server::new(Device::new_cuda(0)?);
        server.serve("load bert")?;
        server.serve("ask bert")?;
        let with_bert = sim.used_bytes(0);
        server.serve("load llama")?;
        server.serve("ask llama")?;
        assert!(sim.used_bytes(0) > with_bert + 12 * GIB);

        server.serve("unload llama")?;
        assert_eq!(sim.used_bytes(0), with_bert);
        assert!(server.serve("ask llama").is_err() && server.serve("ask bert").is_ok());
        assert!(server.memory()?.contains("bert holds"));
        Ok(())
    });
}
