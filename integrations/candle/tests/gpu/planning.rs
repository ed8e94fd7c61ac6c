//! Fitting work to the card: probing, swapping models, running a plan, and overflow.

#![allow(unsafe_code)]

use candle_core::{D, DType, Tensor};
use candle_nn::{AdamW, Optimizer, VarBuilder, VarMap, embedding, linear, loss, ops};
use candle_transformers::models::bert::{BertModel, Config};
use tallow_candle::Device;
use tallow_candle::tallow::SleepError;
use tallow_candle::tallow::plan::{Budgets, Job, Tier};
use tallow_sim::{Settings, Sim};

use crate::support::{GIB, MIB, Marked, is_out_of_memory, on_card, simulated_with, zeros};

#[test]
fn the_batch_found_for_bert_runs_and_a_tenth_more_does_not() {
    on_card(2 * GIB, |device| {
        let model = BertModel::load(VarBuilder::zeros(DType::F32, &device), &Config::default())?;
        let forward = |batch| {
            let tokens = Tensor::zeros((batch, 256), DType::U32, &device)?;
            model.forward(&tokens, &tokens, None)
        };
        let witness = Marked::new(1, 3 * MIB, &device)?;
        let before = device.stats();

        let batch = device.largest_batch(4096, forward)??;
        println!("the largest batch is {batch}");
        let after = device.stats();
        assert_eq!(after.allocated, before.allocated);
        assert_eq!(after.reserved, before.reserved);
        witness.assert_unchanged();

        assert!(batch > 1);
        for _ in 0..10 {
            forward(batch)?;
        }
        assert!(is_out_of_memory(&forward(batch + batch / 10).unwrap_err()));
        Ok(())
    });
}

/// One AdamW step of a small transformer, for a batch of 128 tokens each.
fn adamw_step(device: &Device) -> anyhow::Result<impl FnMut(usize) -> candle_core::Result<f32>> {
    const WORDS: usize = 8000;
    const WIDTH: usize = 384;
    let variables = VarMap::new();
    let builder = VarBuilder::from_varmap(&variables, DType::F32, device);
    let words = embedding(WORDS, WIDTH, builder.pp("words"))?;
    let dense = |from, to, name: &str| linear(from, to, builder.pp(name));
    let mut layers = Vec::new();
    for index in 0..3 {
        layers.push([
            dense(WIDTH, WIDTH, &format!("query {index}"))?,
            dense(WIDTH, 4 * WIDTH, &format!("widen {index}"))?,
            dense(4 * WIDTH, WIDTH, &format!("narrow {index}"))?,
        ]);
    }
    let head = dense(WIDTH, WORDS, "head")?;
    let mut optimizer = AdamW::new_lr(variables.all_vars(), 1e-4)?;
    Ok(move |batch| {
        let tokens = Tensor::zeros((batch, 128), DType::U32, device)?;
        let mut states = tokens.apply(&words)?;
        for [query, widen, narrow] in &layers {
            let scores = states.apply(query)?.matmul(&states.t()?)?;
            states = (&states + ops::softmax(&scores, D::Minus1)?.matmul(&states)?)?;
            states = (&states + states.apply(widen)?.gelu()?.apply(narrow)?)?;
        }
        let logits = states.apply(&head)?.flatten_to(1)?;
        let loss = loss::cross_entropy(&logits, &tokens.flatten_all()?)?;
        optimizer.backward_step(&loss)?;
        loss.to_scalar()
    })
}

fn training_goes_on_at_the_probed_batch(card: u64) {
    on_card(card, |device| {
        let mut step = adamw_step(&device)?;
        let batch = device.largest_batch(4096, &mut step)??;
        let failed = (0..40).filter(|_| step(batch).is_err()).count();
        let fits_once = |batch: &usize| device.empty_cache().is_ok() && step(*batch).is_ok();
        let edge = batch + (batch + 1..).take_while(fits_once).count();
        println!(
            "{} GiB: {batch}, where {edge} fits once; {failed} steps failed",
            card / GIB
        );
        assert_eq!(failed, 0);
        assert!(edge <= batch + batch / 16 + 3);
        Ok(())
    });
}

#[test]
fn adamw_goes_on_at_the_probed_batch_on_2_gib() {
    training_goes_on_at_the_probed_batch(2 * GIB);
}

#[test]
fn adamw_goes_on_at_the_probed_batch_on_4_gib() {
    training_goes_on_at_the_probed_batch(4 * GIB);
}

#[test]
fn adamw_goes_on_at_the_probed_batch_on_8_gib() {
    training_goes_on_at_the_probed_batch(8 * GIB);
}

#[test]
fn adamw_goes_on_at_the_probed_batch_on_16_gib() {
    training_goes_on_at_the_probed_batch(16 * GIB);
}

#[test]
fn adamw_goes_on_at_the_probed_batch_on_24_gib() {
    training_goes_on_at_the_probed_batch(24 * GIB);
}

#[test]
fn the_largest_block_is_the_largest_tensor() {
    on_card(GIB, |device| {
        let _live = zeros(100 * MIB, &device)?;
        let largest = device.largest_block()?;
        assert!(largest > 900 * MIB);
        zeros(largest, &device)?;
        assert!(is_out_of_memory(
            &zeros(largest + 2 * MIB, &device).unwrap_err()
        ));
        Ok(())
    });
}

#[test]
fn two_models_that_do_not_fit_together_take_turns() {
    on_card(128 * MIB, |device| {
        let load = |first_mark: u32| {
            let layer = |n| [(n, 9 * MIB + 100), (n + 1, 3000)];
            let layers = (0..8).flat_map(|n| layer(first_mark + 2 * n));
            let weights = layers.map(|(mark, bytes)| Marked::new(mark, bytes, &device));
            weights.collect::<Result<Vec<_>, _>>()
        };
        let scratch = tempfile::tempdir()?;
        let (chat, speech) = (device.create_pool("chat"), device.create_pool("speech"));
        let chat_model = device.with_pool(&chat, || load(0))??;
        assert!(device.with_pool(&speech, || load(100))?.is_err());

        // SAFETY: here and below, a model is used only while its pool is awake.
        unsafe { device.sleep_to_host(&chat) }?;
        let speech_model = device.with_pool(&speech, || load(100))??;
        for _ in 0..2 {
            assert!(matches!(
                device.wake(&chat),
                Err(SleepError::CardFull { .. })
            ));
            // SAFETY: as above.
            unsafe { device.sleep_to_disk(&speech, &scratch) }?;
            device.wake(&chat)?;
            chat_model.iter().for_each(Marked::assert_unchanged);

            // SAFETY: as above.
            unsafe { device.sleep_to_host(&chat) }?;
            device.wake(&speech)?;
            speech_model.iter().for_each(Marked::assert_unchanged);
        }
        Ok(())
    });
}

#[test]
fn a_job_that_keeps_three_times_the_card_runs_by_its_plan() {
    const CARD: u64 = 96 * MIB;
    const STAGES: u32 = 20;
    const ITEMS: usize = 150;
    const KEPT_PER_ITEM: u64 = 100_700;
    const _: () = assert!(STAGES as u64 * ITEMS as u64 * KEPT_PER_ITEM >= 3 * CARD);

    on_card(CARD, |device| {
        let work = |batch: usize| {
            let hidden = Tensor::zeros((batch, 30_000), DType::F32, &device)?;
            (&hidden + hidden.exp()?)?.sum(1)
        };
        let forward = |mark, batch: usize| {
            let kept = Marked::new(mark, batch as u64 * KEPT_PER_ITEM, &device)?;
            work(batch).map(|_| kept)
        };
        let stage = device.measure_stage("layer", ITEMS, [32, 64], |batch| forward(0, batch))??;
        let scratch = tempfile::tempdir()?;
        let mut budgets = Budgets::new(80 * MIB, 128 * MIB, GIB);
        budgets.scratch = scratch.path().to_owned();
        let plan = Job::new(vec![stage; STAGES as usize]).plan(&budgets)?;
        for tier in [Tier::Device, Tier::Host, Tier::Disk] {
            assert!(plan.stages.iter().any(|stage| stage.tier == tier));
        }
        assert!(plan.stages[5].steps[0].batch < ITEMS);

        device.reset_peaks();
        Sim::attach().inspect(|sim| sim.reset_peaks());
        let mut run = device.start(&plan)?;
        for (stage, index) in plan.stages.iter().zip(0..) {
            let batches = stage.steps[0].batches().zip(index * 10..);
            let outputs = batches.map(|(items, mark)| forward(mark, items.len()));
            // SAFETY: the outputs are the only tensors that outlive the closure.
            unsafe { run.keep(|| outputs.collect::<Result<Vec<_>, _>>()) }??;
        }
        assert!(device.stats().asleep > 2 * CARD);
        let mut taken = 0;
        while let Some((stage, outputs)) = run.take()? {
            work(stage.steps[0].batch)?;
            outputs.iter().for_each(Marked::assert_unchanged);
            taken += 1;
        }
        assert_eq!(taken, STAGES);

        let reserved = device.stats().reserved.peak;
        let peak = Sim::attach().map_or(reserved, |sim| sim.peak_bytes(0));
        println!(
            "the driver's peak is {peak} bytes, of {} planned",
            plan.peak.device
        );
        assert!(peak <= plan.peak.device);
        Ok(())
    });
}

#[test]
fn with_overflow_a_job_outgrows_the_card() {
    let card = Settings::new().cards([64 * MIB]);
    simulated_with(card, "overflow:1GiB", |_| {
        let device = Device::new_cuda(0)?;
        let tensors = (0..12).map(|mark| Marked::new(mark, 8 * MIB, &device));
        let tensors = tensors.collect::<Result<Vec<_>, _>>()?;
        tensors.iter().for_each(Marked::assert_unchanged);
        assert_eq!(device.stats().overflow.current, 32 * MIB);
        Ok(())
    });
}
