//! The tape gives plain candle's gradients, or an error. On the CPU, where kernels run.

use std::cell::Cell;

use candle_core::backprop::GradStore;
use candle_core::{DType, Device, Result, Tensor, Var};
use fastrand::Rng;
use tallow_candle::{Accumulator, Tape, dropout, is_replaying, without_gradient};

const WIDTH: usize = 6;

fn random(random: &mut Rng, rows: usize, columns: usize) -> Tensor {
    let values = (0..rows * columns).map(|_| random.f32() - 0.5);
    Tensor::from_vec(values.collect(), (rows, columns), &Device::Cpu).unwrap()
}

fn weights<const N: usize>(dice: &mut Rng) -> [Var; N] {
    [(); N].map(|()| Var::from_tensor(&random(dice, WIDTH, WIDTH)).unwrap())
}

fn values(tensor: &Tensor) -> Vec<f32> {
    tensor.flatten_all().unwrap().to_vec1().unwrap()
}

/// Within `tolerance` of the largest value, or of 1.
#[track_caller]
fn assert_close(variables: &[Var], found: &GradStore, expected: &GradStore, tolerance: f32) {
    for variable in variables {
        let [found, expected] = [found, expected].map(|all| all.get(variable).map(values));
        assert_eq!(found.is_some(), expected.is_some());
        let pairs = found.iter().flatten().zip(expected.iter().flatten());
        let scale = (expected.iter().flatten()).fold(1f32, |most, one| most.max(one.abs()));
        for (found, expected) in pairs {
            assert!(
                (found - expected).abs() <= tolerance * scale,
                "{found} for {expected}"
            );
        }
    }
}

fn layer(x: &Tensor, weight: &Tensor) -> Result<Tensor> {
    x + x.matmul(weight)?.gelu()?
}

#[test]
fn a_row_of_segments_gives_the_same_bits_even_from_a_frozen_input() -> Result<()> {
    let dice = &mut Rng::with_seed(1);
    let (layers, input) = (weights::<5>(dice), random(dice, 4, WIDTH));
    let (mut tape, mut plain, mut taped) = (Tape::new(), input.clone(), input);
    for weight in &layers {
        plain = layer(&plain, weight)?;
        taped = tape.checkpoint(&taped, |x| layer(x, weight))?;
    }
    assert_eq!(values(&taped), values(&plain));
    let found = tape.backward(&taped.sqr()?.mean_all()?)?;
    assert_close(&layers, &found, &plain.sqr()?.mean_all()?.backward()?, 0.0);
    assert_eq!(found.get_ids().count(), layers.len());
    Ok(())
}

/// Each node uses a shared weight and earlier nodes: as inputs, or captured.
fn random_graph<'a>(seed: u64, all: &'a [Var], mut tape: Option<&mut Tape<'a>>) -> Result<Tensor> {
    let dice = &mut Rng::with_seed(seed);
    let mut nodes = vec![random(dice, WIDTH, WIDTH), all[0].as_tensor().clone()];
    for _ in 0..dice.usize(1..12) {
        let [a, b, captured] = [(); 3].map(|()| nodes[dice.usize(..nodes.len())].clone());
        let (weight, kind) = (&all[dice.usize(..all.len())], dice.u8(..4));
        let node = move |inputs: &[Tensor]| -> Result<Vec<Tensor>> {
            let (a, b) = (&inputs[0], &inputs[1]);
            Ok(match kind {
                0 => vec![a.matmul(weight)?.tanh()?],
                1 => vec![(a * &captured)?.tanh()?, b.t()?],
                2 => vec![a.clone(), (a + b)?.matmul(weight)?.sin()?, b.detach()],
                _ => vec![a.gt(b)?.where_cond(&captured, b)?],
            })
        };
        let is_segment = dice.u8(..4) > 0;
        nodes.extend(match tape.as_mut().filter(|_| is_segment) {
            Some(tape) => tape.checkpoint_many(&[&a, &b], node)?,
            None => node(&[a, b])?,
        });
    }
    let ends = [(); 3].map(|()| &nodes[dice.usize(nodes.len() / 2..nodes.len())]);
    Tensor::stack(&ends, 0)?.sqr()?.mean_all()
}

#[test]
fn segments_may_branch_join_share_weights_and_capture_tracked_tensors() -> Result<()> {
    for seed in 0..500 {
        let (all, mut tape) = (weights::<3>(&mut Rng::with_seed(seed)), Tape::new());
        let expected = random_graph(seed, &all, None)?.backward()?;
        let loss = random_graph(seed, &all, Some(&mut tape))?;
        assert_close(&all, &tape.backward(&loss)?, &expected, 1e-6);
    }
    Ok(())
}

#[test]
fn a_segment_runs_again_only_if_a_gradient_reaches_it() -> Result<()> {
    let dice = &mut Rng::with_seed(2);
    let ([trained], frozen) = (weights(dice), random(dice, WIDTH, WIDTH));
    let (runs, mut tape) = ([(); 3].map(|()| Cell::new((0, 0))), Tape::new());
    let mut run = |index: usize, input: &Tensor, weight: Tensor| {
        let runs = &runs[index];
        tape.checkpoint(input, move |x| {
            runs.update(|(all, replays)| (all + 1, replays + u32::from(is_replaying())));
            layer(x, &weight)
        })
    };
    let constant = run(0, &frozen, frozen.clone())?;
    let used = run(1, &constant, trained.as_tensor().clone())?;
    run(2, &used, trained.as_tensor().clone())?;
    tape.backward(&used.sum_all()?)?;
    assert_eq!(runs.map(Cell::into_inner), [(1, 0), (2, 1), (1, 0)]);
    Ok(())
}

#[test]
fn dropout_has_the_same_mask_on_the_way_back() -> Result<()> {
    let (ones, mut tape) = (Var::ones(1000, DType::F32, &Device::Cpu)?, Tape::new());
    let result = tape.checkpoint(&ones, |x| dropout(&dropout(x, 0.5)?, 0.5))?;
    let gradients = tape.backward(&result.sum_all()?)?;
    assert_eq!(values(gradients.get(&ones).unwrap()), values(&result));
    let kept = values(&result).into_iter().filter(|&value| value == 4.0);
    assert!((150..350).contains(&kept.count()));
    Ok(())
}

#[test]
fn a_segment_that_changes_is_named() -> Result<()> {
    let (ones, mut tape) = (Var::ones(1000, DType::F32, &Device::Cpu)?, Tape::new());
    let first = tape.checkpoint(&ones, Tensor::sqr)?;
    let line = line!() + 1;
    let second = tape.checkpoint(&first, |x| candle_nn::ops::dropout(x, 0.5))?;
    let error = tape.backward(&second.sum_all()?).unwrap_err().to_string();
    assert!(error.contains("segment 2 "), "{error}");
    assert!(error.contains(&format!("training.rs:{line}")), "{error}");
    Ok(())
}

#[test]
fn no_other_backward_pass_goes_through_a_checkpoint() -> Result<()> {
    let (one, mut tape) = (Var::new(1f32, &Device::Cpu)?, Tape::new());
    let loss = tape.checkpoint(&one, Tensor::sqr)?;
    assert!(loss.backward().is_err() && Tape::new().backward(&loss).is_err());
    tape.backward(&loss)?;
    assert!(loss.backward().unwrap_err().to_string().contains("tape"));
    Ok(())
}

#[test]
fn a_loss_in_chunks_is_that_of_the_tokens_that_are_not_padding() -> Result<()> {
    let dice = &mut Rng::with_seed(3);
    // The head shares its weight with the layer, as tied embeddings do.
    let ([weight], input) = (weights(dice), random(dice, 10, WIDTH));
    let targets = Tensor::new(&[1i64, -100, 5, 0, 2, -100, -100, -100, 3, 3], &Device::Cpu)?;
    let real = Tensor::new(&[0u32, 2, 3, 4, 8, 9], &Device::Cpu)?;
    let logits = layer(&input, &weight)?.matmul(&weight)?;
    let (logits, wanted) = (
        logits.index_select(&real, 0)?,
        targets.index_select(&real, 0)?,
    );
    let plain = (candle_nn::loss::cross_entropy(&logits, &wanted)? * 3.0)?;

    for rows in [1, 3, 10, 100] {
        let mut tape = Tape::new();
        let states = tape.checkpoint(&input, |x| layer(x, &weight))?;
        let (states, targets) = (states.reshape((2, 5, WIDTH))?, targets.reshape((2, 5))?);
        let head = |x: &Tensor| x.matmul(&weight);
        let loss = (tape.cross_entropy(&states, head, &targets, Some(-100), rows)? * 3.0)?;
        assert!((values(&loss)[0] - values(&plain)[0]).abs() < 2e-6);
        let weights = std::slice::from_ref(&weight);
        assert_close(weights, &tape.backward(&loss)?, &plain.backward()?, 1e-6);
    }
    Ok(())
}

#[test]
fn a_batch_of_nothing_but_padding_has_no_loss() -> Result<()> {
    let ([weight], mut tape) = (weights(&mut Rng::with_seed(4)), Tape::new());
    let targets = Tensor::full(u32::MAX, WIDTH, &Device::Cpu)?;
    let loss = tape.cross_entropy(&weight, Tensor::sqr, &targets, Some(u32::MAX.into()), 4)?;
    assert_eq!(values(&loss), [0.0]);
    assert_eq!(
        values(tape.backward(&loss)?.get(&weight).unwrap()),
        [0.0; 36]
    );
    Ok(())
}

#[test]
fn uneven_batches_add_up_to_the_whole() -> Result<()> {
    let dice = &mut Rng::with_seed(5);
    let (all, input) = (weights::<1>(dice), random(dice, 9, WIDTH));
    let gradients = |input: &Tensor| layer(input, &all[0])?.sqr()?.mean_all()?.backward();
    let mut whole = Accumulator::new();
    for (start, rows) in [(0, 5), (5, 1), (6, 3)] {
        whole.add(gradients(&input.narrow(0, start, rows)?)?, rows)?;
    }
    assert_close(&all, &whole.finish(), &gradients(&input)?, 1e-6);
    Ok(())
}

#[test]
fn the_variables_before_a_fused_operation_are_named() -> Result<()> {
    let ([before, after], mut tape) = (weights(&mut Rng::with_seed(6)), Tape::new());
    let segment = |x: &Tensor| candle_nn::ops::softmax_last_dim(x)?.matmul(&after);
    let loss = tape.checkpoint(&before, segment)?.sum_all()?;
    let variables = [("before", &before), ("after", &after)];
    assert_eq!(
        without_gradient(&tape.backward(&loss)?, variables),
        ["before"]
    );
    Ok(())
}

#[test]
fn a_mask_hides_no_change_and_is_none_itself() -> Result<()> {
    let masked = [f32::MIN, f32::MIN, f32::NEG_INFINITY, f32::NAN];
    for (second, is_same) in [(1.0, true), (2.0, false), (f32::NAN, false)] {
        let (zeros, mut tape) = (Var::zeros(5, DType::F32, &Device::Cpu)?, Tape::new());
        let result = tape.checkpoint(&zeros, |x| {
            let last = if is_replaying() { second } else { 1.0 };
            x + Tensor::from_iter(masked.into_iter().chain([last]), x.device())?
        })?;
        assert_eq!(tape.backward(&result.sum_all()?).is_ok(), is_same);
    }
    Ok(())
}

#[test]
fn scaling_a_loss_in_chunks_keeps_gradients_that_16_bits_would_lose() -> Result<()> {
    // Each token's gradient by the second logit is about 6e-6, and a 1,024th of that is 0 in F16.
    let logits =
        Var::from_tensor(&Tensor::new(&[0f32, -12.0], &Device::Cpu)?.to_dtype(DType::F16)?)?;
    let (states, mut tape) = (
        Tensor::ones((1024, 1), DType::F16, &Device::Cpu)?,
        Tape::new(),
    );
    let targets = Tensor::zeros(1024, DType::U32, &Device::Cpu)?;
    let head = |rows: &Tensor| rows.broadcast_mul(&logits);
    let loss = tape.cross_entropy(&states, head, &targets, None, 64)?;
    let gradients = tape.backward(&(loss * 1e5)?)?;
    let found = values(&gradients.get(&logits).unwrap().to_dtype(DType::F32)?)[1];
    assert!((found - 0.614).abs() < 0.02, "{found}");
    Ok(())
}
