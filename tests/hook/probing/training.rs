//! The batch that a probe finds goes on working.

use fastrand::Rng;
use tallow::Size;
use tallow_sim::Quirk;

use super::{footprint, try_own};
use crate::actors::Log;
use crate::support::*;

const LAYERS: usize = 4;
const WEIGHTS: [u64; 5] = [2048, 3 * MIB, MIB, 4 * MIB, 4 * MIB];

/// The allocations of an AdamW step in candle: activations pile up among temporaries, gradients are
/// summed into new blocks, and a hash map frees those in another order each time.
struct Training<'a> {
    rig: &'a Rig,
    /// The bytes of each for one item.
    activations: Vec<u64>,
    order: Rng,
}

impl<'a> Training<'a> {
    fn new(rig: &'a Rig, seed: u64) -> Self {
        let mut order = Rng::with_seed(seed);
        let tokens = order.u64(64..160);
        let (states, scores) = (tokens * 2048, tokens * tokens * 32);
        let sizes = [
            states,
            states,
            states,
            3 * states,
            4 * states,
            scores,
            tokens * 4,
        ];
        let layer = Vec::from_iter((0..24).map(|_| sizes[order.usize(..sizes.len())]));
        let activations = [layer.repeat(LAYERS), vec![16 * states; 3]].concat();
        // The weights, and the optimizer's two moments.
        (WEIGHTS.repeat(3 * LAYERS).into_iter()).for_each(|bytes| _ = rig.allocate(bytes));
        Self {
            rig,
            activations,
            order,
        }
    }

    fn step(&mut self, batch: usize) -> Result<(), Code> {
        let new = |bytes| try_own(self.rig, bytes);
        let sizes = self.activations.iter().map(|bytes| bytes * batch as u64);
        let mut graph = Vec::new();
        for (index, bytes) in sizes.clone().enumerate() {
            let _temporary = (index % 3 == 0).then(|| new(bytes)).transpose()?;
            graph.push(new(bytes)?);
        }
        let (mut gradients, mut flowing) = (Vec::new(), new(4)?);
        let mut weights = WEIGHTS.repeat(LAYERS);
        for (index, bytes) in sizes.enumerate().rev() {
            let _parts = [new(bytes)?, new(bytes)?];
            flowing = new(bytes)?;
            if index % 4 == 0 {
                gradients.extend([new(weights.pop().unwrap_or(2048))?, new(bytes)?]);
            }
        }
        for bytes in WEIGHTS.repeat(LAYERS) {
            (0..6).map(|_| new(bytes)).collect::<Result<Vec<_>, _>>()?;
        }
        self.order.shuffle(&mut gradients);
        drop((flowing, gradients));
        self.rig.cuda.synchronize(OWN)
    }

    /// Probes, trains at the answer, and checks that little more fits even once.
    fn assert_goes_on(&mut self) {
        let device = &self.rig.device;
        let batch = device.largest_batch(4096, |batch| self.step(batch));
        let batch = batch.unwrap().unwrap();
        for step in 0..40 {
            assert_eq!(self.step(batch), Ok(()), "step {step} with {batch}");
        }
        device.empty_cache().unwrap();
        let more = batch + batch / 16 + 3;
        assert_eq!(self.step(more), Err(Code::OUT_OF_MEMORY), "{batch}");
    }
}

#[test]
fn training_goes_on_at_the_answer_on_cards_of_many_sizes() {
    for (seed, size) in (0..).zip([2, 3, 4, 6, 8, 12, 16, 24, 40]) {
        run(card(size * GIB).contents(false), |rig| {
            Training::new(rig, seed).assert_goes_on();
        });
    }
}

#[test]
fn training_goes_on_where_pages_cannot_move() {
    let card = card(8 * GIB).contents(false).quirk(Quirk::NoVirtualMemory);
    run(card, |rig| {
        let mut training = Training::new(rig, 1);
        let batch = rig.device.largest_batch(4096, |batch| training.step(batch));
        let batch = batch.unwrap().unwrap();
        (0..40).for_each(|_| training.step(batch).unwrap());
        assert!(rig.device.stats().allocated.peak > 6 * GIB);
    });
}

#[test]
fn training_goes_on_within_the_limit_of_a_device_or_a_pool() {
    let limit = Some(Size::bytes(8 * GIB));
    run(card(24 * GIB).contents(false), |rig| {
        rig.device.set_limit(limit).unwrap();
        Training::new(rig, 4).assert_goes_on();
    });
    run(card(24 * GIB).contents(false), |rig| {
        let pool = rig.device.create_pool("tenant");
        pool.set_limit(limit).unwrap();
        let train = || Training::new(rig, 4).assert_goes_on();
        rig.device.with_pool(&pool, train).unwrap();
        assert_eq!(pool.limit(), Some(8 * GIB));
    });
}

#[test]
fn the_margin_is_given_back() {
    run(card(4 * GIB).contents(false), |rig| {
        let mut training = Training::new(rig, 2);
        let figures = || (footprint(rig.device.stats()), rig.sim.used_bytes(0));
        let before = figures();
        let batch = rig.device.largest_batch(4096, |batch| training.step(batch));
        assert!(batch.unwrap().unwrap() > 0);
        assert_eq!(figures(), before);
    });
}

#[test]
fn what_a_run_leaves_for_the_next_is_counted() {
    run(card(GIB).contents(false), |rig| {
        let mut last = None;
        let mut step = |batch| {
            let _work = try_own(rig, batch as u64 * 8 * MIB)?;
            last = Some(try_own(rig, batch as u64 * 2 * MIB)?);
            Ok::<_, Code>(())
        };
        // 88 fits beside what 64 leaves, but not beside what it leaves itself.
        let batch = rig.device.largest_batch(88, &mut step).unwrap().unwrap();
        assert!((80..=1024 / 12).contains(&batch), "{batch}");
        (0..10).for_each(|_| step(batch).unwrap());
    });
}

#[test]
fn work_that_leaks_is_warned_of() {
    let log = Log::start();
    run(card(GIB), |rig| {
        let leak = |_| rig.cuda.alloc_async(1024, OWN);
        assert_eq!(
            rig.device.largest_batch(4, |_| try_own(rig, 1024)),
            Ok(Ok(4))
        );
        assert_eq!(log.count("no batch lasts"), 0);
        assert_eq!(rig.device.largest_batch(4, leak), Ok(Ok(4)));
        assert_eq!(log.count("no batch lasts"), 1);
    });
}
