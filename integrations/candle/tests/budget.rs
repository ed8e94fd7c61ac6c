//! Training under a budget, on the CPU.

#![cfg(target_os = "linux")]

use std::sync::{Mutex, MutexGuard};

use candle_core::backprop::GradStore;
use candle_core::{Result, Tensor, Var};
use tallow::Size;
use tallow::plan::Resources;
use tallow_candle::{Device, Step, Trainer};

#[global_allocator]
static ALLOCATOR: tallow::HostAllocator = tallow::HostAllocator::new();

const MIB: u64 = 1 << 20;
const ITEMS: usize = 6;
const WIDTH: usize = 4;

/// The tests measure one heap, so they take turns.
struct Model {
    device: Device,
    layers: [Var; 4],
    _turn: MutexGuard<'static, ()>,
}

impl Model {
    fn new() -> Result<Self> {
        static TURN: Mutex<()> = Mutex::new(());
        let _turn = TURN.lock().unwrap_or_else(|error| error.into_inner());
        let device = Device::cpu()?;
        let layers =
            [0.3f32, -0.2, 0.1, 0.4].map(|one| Var::new(&[one, 0.2, -one, 0.1], &device).unwrap());
        Ok(Self {
            device,
            layers,
            _turn,
        })
    }

    fn trainer(&self, budget: u64) -> Result<Trainer> {
        let budget = self.device.stats().allocated.current + budget;
        Trainer::new(&self.device, Some(Size::bytes(budget)))
    }

    /// Returns the step, and the gradient of the first layer.
    fn step(&self, trainer: &mut Trainer, length: usize) -> Result<(Step, Vec<f32>)> {
        let all = Tensor::arange(0f32, (ITEMS * length * WIDTH) as f32, &self.device)?;
        let (all, mut first) = (all.sin()?.reshape((ITEMS, length, WIDTH))?, Vec::new());
        let update = |gradients: &GradStore| {
            let found = gradients.get(&self.layers[0]).unwrap().to_vec1();
            found.map(|found| first = found)
        };
        let step = trainer.step(
            ITEMS,
            length,
            |tape, part| {
                let mut x = all.narrow(0, part.start, part.len())?;
                for weight in &self.layers {
                    x = tape.checkpoint(&x, |x| attend(x, weight))?;
                }
                Ok((x.sqr()?.mean_all()?, part.len()))
            },
            update,
        );
        Ok((step?, first))
    }
}

/// Its memory grows with the square of the length.
fn attend(x: &Tensor, weight: &Tensor) -> Result<Tensor> {
    let scores = x.broadcast_mul(weight)?.matmul(&x.t()?)?;
    x + (scores.matmul(x)? / x.dim(1)? as f64)?
}

#[test]
fn a_tight_budget_is_kept_at_any_length_and_gives_the_same_gradients() -> Result<()> {
    let model = Model::new()?;
    let mut roomy = model.trainer(1000 * MIB)?;
    // candle's matrix products keep a buffer from their first use on.
    model.step(&mut roomy, 260)?;
    let mut tight = model.trainer(3 * MIB)?;
    let most = model.device.stats().allocated.current + 3 * MIB;
    for length in [130, 130, 260, 180, 260] {
        let (free, expected) = model.step(&mut roomy, length)?;
        let (step, found) = model.step(&mut tight, length)?;
        assert!(step.peak <= most, "{step}");
        assert!(
            length < 260 || (free.peak > most && step.recomputed > 0),
            "{step}"
        );
        assert!((step.loss - free.loss).abs() < 1e-4);
        let mut pairs = found.iter().zip(&expected);
        assert!(pairs.all(|(found, expected)| (found - expected).abs() < 1e-4));
    }
    Ok(())
}

#[test]
fn nothing_is_recomputed_or_split_once_all_is_known_to_fit() -> Result<()> {
    let model = Model::new()?;
    let mut trainer = model.trainer(1000 * MIB)?;
    assert_eq!(model.step(&mut trainer, 130)?.0.parts, [1, 2, 3]);
    let (step, _) = model.step(&mut trainer, 130)?;
    assert_eq!((step.parts, step.recomputed), (vec![ITEMS], 0));
    Ok(())
}

#[test]
fn a_job_that_cannot_fit_names_its_segment_or_its_update() -> Result<()> {
    let model = Model::new()?;
    let error = |mut trainer| model.step(&mut trainer, 400).unwrap_err().to_string();
    let too_long = error(model.trainer(MIB)?);
    assert!(too_long.contains("budget.rs") && too_long.contains("of length 400 needs"));
    let too_many = error(model.trainer(100 * MIB)?.update_copies(100 * MIB));
    assert!(too_many.contains("update needs 1.56 GiB"), "{too_many}");
    Ok(())
}

#[test]
fn checkpoints_that_do_not_fit_wait_on_the_disk() -> Result<()> {
    let (model, folder) = (Model::new()?, tempfile::tempdir()?);
    let input = Tensor::arange(0f32, 32768.0, &model.device)?.reshape(((), WIDTH))?;
    let step = |mut trainer: Trainer| {
        let mut first = Vec::<f32>::new();
        let step = trainer.step(
            2,
            1,
            |tape, _| {
                let mut x = input.clone();
                for weight in model.layers.iter().cycle().take(64) {
                    x = tape.checkpoint(&x, |x| x.broadcast_add(weight)?.sin())?;
                }
                Ok((x.mean_all()?, 1))
            },
            |all| {
                all.get(&model.layers[3])
                    .unwrap()
                    .to_vec1()
                    .map(|found| first = found)
            },
        );
        step.map(|step| (step, first))
    };
    let tight = |disk: u64| {
        let tiers = Resources::new().device(0).disk(disk).scratch(folder.path());
        Result::Ok(
            model
                .trainer(4 * MIB)?
                .spill_to(tiers.budgets(&[]).unwrap()),
        )
    };
    let most = model.device.stats().allocated.current + 4 * MIB;
    let ((roomy, expected), (spilling, found)) =
        (step(model.trainer(1000 * MIB)?)?, step(tight(8 * MIB)?)?);
    assert!(
        roomy.spilled == 0 && spilling.spilled > 4 * MIB && spilling.peak <= most,
        "{spilling}"
    );
    assert!(
        found
            .iter()
            .zip(expected)
            .all(|(found, expected)| (found - expected).abs() < 1e-6)
    );
    assert_eq!(folder.path().read_dir()?.count(), 0);
    assert!(
        step(tight(MIB)?)
            .unwrap_err()
            .to_string()
            .contains("nor the disk")
    );
    Ok(())
}
