//! candle's default stream is a different one in each thread.

use std::sync::mpsc;
use std::thread;

use candle_core::{DType, Tensor};
use candle_nn::VarBuilder;
use candle_transformers::models::bert::{BertModel, Config};
use tallow::Bytes;

use crate::support::{GIB, MIB, Marked, on_card, zeros};

#[test]
fn threads_that_share_a_device_keep_their_own_data() {
    on_card(GIB, |device| {
        let work = |worker: u32| {
            let mut kept = Vec::new();
            for round in 0..40 {
                let bytes = u64::from((worker + round) % 5) * MIB + 1000;
                kept.push(Marked::new(worker * 100 + round, bytes, &device).unwrap());
                // Its memset is still queued when its memory becomes free.
                drop(zeros(bytes + MIB, &device).unwrap());
                if kept.len() > 3 {
                    kept.remove(0).assert_unchanged();
                }
            }
        };
        thread::scope(|scope| (0..4).for_each(|worker| _ = scope.spawn(move || work(worker))));
        assert_eq!(device.stats().allocated.current, 0);
        Ok(())
    });
}

#[test]
fn the_memory_of_a_thread_that_has_ended_serves_the_next() {
    on_card(GIB, |device| {
        for _ in 0..8 {
            let device = device.clone();
            let worker = thread::spawn(move || zeros(600 * MIB, &device).map(drop));
            worker.join().unwrap()?;
        }
        Ok(())
    });
}

/// cudarc frees without making a context current, which the driver refuses.
#[test]
fn a_thread_that_never_used_the_card_can_drop_tensors() {
    on_card(GIB, |device| {
        let (sender, receiver) = mpsc::channel();
        let dropper = thread::spawn(move || receiver.into_iter().for_each(drop));
        for mark in 0..20 {
            sender.send(zeros(4 * MIB, &device)?)?;
            Marked::new(mark, 4 * MIB, &device)?.assert_unchanged();
        }
        drop(sender);
        dropper.join().unwrap();
        device.synchronize()?;
        assert_eq!(device.stats().allocated.current, 0);
        Ok(())
    });
}

/// With `--nocapture` it prints the footprint, which depends on how the threads overlap.
#[test]
fn four_threads_serve_one_model_at_once() {
    on_card(16 * GIB, |device| {
        let model = BertModel::load(VarBuilder::zeros(DType::F32, &device), &Config::default())?;
        device.synchronize()?;
        let serve = |worker: usize| -> candle_core::Result<()> {
            for request in (worker..48).step_by(4) {
                let shape = (1 + request * 7 % 16, 16 + request * 101 % 241);
                let tokens = Tensor::zeros(shape, DType::U32, &device)?;
                let states = model.forward(&tokens, &tokens, None)?;
                states.mean(1)?.to_vec2::<f32>()?;
            }
            Ok(())
        };
        thread::scope(|scope| {
            let workers = [0, 1, 2, 3].map(|worker| scope.spawn(move || serve(worker)));
            workers.into_iter().try_for_each(|w| w.join().unwrap())
        })?;
        let stats = device.stats();
        let (reserved, live) = (stats.reserved.peak, stats.requested.peak);
        println!(
            "reserved {} for {} live ({:.3}), {} waits between streams",
            Bytes(reserved),
            Bytes(live),
            reserved as f64 / live as f64,
            stats.reuse.stream_waits
        );
        assert_eq!(stats.failures, 0);
        Ok(())
    });
}
