//! Models that are larger than the card.

#[path = "../../examples/larger_than_card/llama.rs"]
mod llama;
#[path = "../../examples/larger_than_card/streaming.rs"]
mod streaming;

use std::sync::Arc;

use candle_core::quantized::ggml_file::qtensor_from_ggml;
use candle_core::quantized::{GgmlDType, QMatMul};
use candle_core::{DType, Module, Result, Tensor, Var};
use candle_nn::{AdamW, Optimizer, VarBuilder, VarMap};
use candle_transformers::models::llama::{self as unedited, Config};
use tallow::{Loader, Size};
use tallow_candle::{Candle, Device, Layers, Tape, Trainer};
use tallow_sim::{Rule, Settings, Sim};

use crate::support::{GIB, MIB, Marked, Outcome, has_real_card, on_card, simulated};
use crate::workloads::weights::random;
use llama::Adapter;
use streaming::Llama;

/// The bytes of a block of Llama 2 7B in F16.
const BLOCK: u64 = 2 * (4 * 4096 * 4096 + 3 * 4096 * 11008 + 2 * 4096);

/// A context and cuBLAS take their share of it, and it keeps no contents.
fn on_small_card(size: u64, test: impl FnOnce(Sim, &Device, Loader<Candle>) -> Outcome) {
    let settings = Settings::new().cards([size]).charges(true);
    simulated(settings.contents(false).harmless(true), |sim| {
        let device = Device::new_cuda(0)?;
        // The simulated driver takes no host memory for the layers, so this machine need not have it.
        test(
            sim,
            &device,
            device.loader().host_budget(Size::bytes(16 * GIB)),
        )
    });
}

fn small_config() -> Config {
    Config {
        hidden_size: 256,
        intermediate_size: 1024,
        vocab_size: 100,
        num_hidden_layers: 8,
        num_attention_heads: 8,
        num_key_value_heads: 2,
        ..Config::config_7b_v2(false)
    }
}

fn budget(device: &Device, bytes: u64) -> Loader<'_, Candle> {
    device.loader().budget(Size::bytes(bytes))
}

fn adapters(config: &Config, device: &Device) -> Result<Vec<Adapter>> {
    (0..config.num_hidden_layers)
        .map(|_| Adapter::new(config, device))
        .collect()
}

fn is_refused<T>(outcome: Result<T>) -> bool {
    outcome.is_err_and(|error| error.to_string().contains("CUDA_ERROR_NOT_PERMITTED"))
}

#[test]
fn llama_7b_decodes_on_4_gib_with_no_memory_call_and_no_wait_but_its_own() {
    on_small_card(4 * GIB, |sim, device, loader| {
        let config = Config::config_7b_v2(false);
        let model = Llama::load(loader, &random(DType::F16, device), &config)?;
        let mut caches = vec![None; 32];
        let mut decode = |past| {
            model
                .forward(&[1], past, &mut caches)?
                .argmax(0)?
                .to_scalar::<u32>()
        };
        decode(0)?;

        let counts = || [sim.memory_calls(), sim.host_waits(), sim.bytes_uploaded()];
        let before = counts();
        (1..32).try_for_each(|past| decode(past).map(drop))?;
        let [memory_calls, waits, bytes] = [0, 1, 2].map(|nth| counts()[nth] - before[nth]);
        println!(
            "{memory_calls} memory calls, {waits} waits, {bytes} bytes\n{}",
            device.stats()
        );
        assert_eq!((memory_calls, waits), (0, 31));

        // The card, less the context and cuBLAS, the embedding and the head, and the room.
        let budget = 4 * GIB - 592 * MIB - 500 * MIB - GIB;
        assert!(bytes / 31 <= (32 * BLOCK - (budget - 2 * BLOCK)) / 100 * 101);
        Ok(())
    });
}

#[test]
fn llama_7b_takes_lora_steps_on_512_tokens_on_8_gib() {
    on_small_card(8 * GIB, |_, device, loader| {
        let config = Config::config_7b_v2(false);
        let adapters = adapters(&config, device)?;
        let variables = Vec::from_iter(adapters.iter().flat_map(Adapter::variables));
        let mut optimizer = AdamW::new_lr(variables.clone(), 1e-3)?;
        let loader = loader.room(Size::bytes(2560 * MIB));
        let model = Llama::load(loader, &random(DType::F16, device), &config)?;
        let mut streamed = Vec::new();
        for _ in 0..3 {
            let mut tape = Tape::new();
            let loss = model.loss(&mut tape, &[1; 513], &adapters)?;
            let gradients = tape.backward(&loss)?;
            assert!(variables.iter().all(|one| gradients.get(one).is_some()));
            optimizer.step(&gradients)?;
            streamed.push(device.stats().bytes_streamed);
        }
        let stats = device.stats();
        println!("{stats}");
        assert_eq!(
            streamed[2] - streamed[1],
            2 * (stats.layers_streaming - 2) * BLOCK
        );
        assert_eq!(stats.failures, 0);
        Ok(())
    });
}

#[test]
fn candles_own_llama_7b_decodes_on_4_gib_and_no_temporary_overflows() {
    on_small_card(4 * GIB, |_, device, loader| {
        let config = Config::config_7b_v2(false);
        let model = loader.load(|| unedited::Llama::load(random(DType::F16, device), &config))?;
        device.reset_peaks();
        let on_host = device.stats().overflow.current;
        assert!(on_host > 10 * GIB);

        let mut cache = unedited::Cache::new(true, DType::F16, &config, device)?;
        for (past, count) in [(0, 256), (256, 1), (257, 1)] {
            model.forward(
                &Tensor::zeros((1, count), DType::U32, device)?,
                past,
                &mut cache,
            )?;
        }
        assert_eq!(device.stats().overflow.peak, on_host);
        Ok(())
    });
}

#[test]
fn tensors_show_their_own_bytes_in_their_turns() {
    on_card(GIB, |device| {
        let layers = budget(&device, 30 * MIB)
            .load_layers(9, |index| Marked::new(index as u32, 5 * MIB, &device))?;
        assert_eq!(layers.resident(), 3);
        for index in (0..9).chain((0..9).rev()).chain([4, 8, 1]) {
            layers.enter(index)?.assert_unchanged();
        }
        Ok(())
    });
}

#[test]
fn quantised_weights_stream() {
    const SIDE: usize = 4096;
    let format = GgmlDType::Q8_0;
    let bytes =
        |index| vec![index as u8 + 1; SIDE * SIDE / format.block_size() * format.type_size()];
    let test = |device: Device| {
        let load = |index| {
            qtensor_from_ggml(format, &bytes(index), vec![SIDE, SIDE], &device).map(Arc::new)
        };
        let layers = budget(&device, 60 * MIB).load_layers(6, load)?;
        assert_eq!(layers.resident(), 1);
        let x = Tensor::ones((1, SIDE), DType::F32, &device)?;
        for index in (0..6).chain(0..6) {
            let weight = layers.enter(index)?;
            QMatMul::from_arc(Arc::clone(&weight))?.forward(&x)?;
            assert!(*weight.data()? == bytes(index));
        }
        let taken = QMatMul::from_arc(Arc::clone(&*layers.enter(5)?))?;
        assert!(is_refused(taken.forward(&x).and_then(|y| y.sum_all())));
        Sim::attach().inspect(|sim| _ = sim.take_violations());
        Outcome::Ok(())
    };
    match has_real_card() {
        true => on_card(GIB, test),
        // The simulated driver cannot read the arguments of these kernels, which nvcc links in.
        false => tallow_sim::isolated(Settings::new(), |_| {
            test(Device::new_cuda(0).unwrap()).unwrap()
        }),
    }
}

/// Eight matrices, of which none is resident.
fn matrices(device: &Device) -> Result<Layers<Tensor>> {
    budget(device, 8 * MIB).load_layers(8, |_| Tensor::ones((1024, 1024), DType::F32, device))
}

#[test]
fn a_backward_pass_without_the_tape_fails_in_place_of_using_other_layers_weights() {
    on_card(GIB, |device| {
        let (layers, input) = (
            matrices(&device)?,
            Var::ones((1, 1024), DType::F32, &device)?,
        );
        let step = |x: Tensor, index| x.matmul(&*layers.enter(index)?);
        let loss = (0..8)
            .try_fold(input.as_tensor().clone(), step)?
            .sum_all()?;
        assert!(is_refused(loss.backward()));

        let taken = layers.enter(0)?.clone();
        assert!(is_refused(taken.sqr()) && is_refused(taken.to_vec2::<f32>()));
        if let Some(broken) = Sim::attach().map(Sim::take_violations) {
            assert!(broken.iter().all(|one| one.rule == Rule::OutsideBlock));
        }
        Ok(())
    });
}

#[test]
fn a_trainer_with_room_to_spare_still_recomputes_the_layers_that_stream() {
    simulated(Settings::new().cards([GIB]).harmless(true), |_| {
        let device = Device::new_cuda(0)?;
        let (layers, input) = (
            matrices(&device)?,
            Var::ones((1, 1024), DType::F32, &device)?,
        );
        let mut trainer = Trainer::new(&device, None)?;
        for _ in 0..3 {
            trainer.step(
                4,
                1,
                |tape, part| {
                    let mut x = input.as_tensor().clone();
                    for index in 0..8 {
                        x = tape
                            .checkpoint_layer(&layers, index, &x, |weight, x| x.matmul(weight))?;
                    }
                    Ok((x.mean_all()?, part.len()))
                },
                |gradients| {
                    assert!(gradients.get(&input).is_some());
                    Ok(())
                },
            )?;
        }
        Ok(())
    });
}

#[test]
fn on_the_cpu_the_examples_llama_gives_the_logits_of_candles_own() -> Outcome {
    let (device, config, variables) = (Device::cpu()?, small_config(), VarMap::new());
    let weights = VarBuilder::from_varmap(&variables, DType::F32, &device);
    let ours = Llama::load(budget(&device, 1), &weights, &config)?;
    let theirs = device
        .loader()
        .load(|| unedited::Llama::load(weights, &config))?;
    assert_eq!(ours.blocks.resident(), 8);

    let (mut caches, mut cache) = (
        vec![None; 8],
        unedited::Cache::new(true, DType::F32, &config, &device)?,
    );
    for (past, tokens) in [(0, &[3, 1, 4][..]), (3, &[1]), (4, &[5])] {
        let expected = theirs.forward(
            &Tensor::new(tokens, &device)?.unsqueeze(0)?,
            past,
            &mut cache,
        )?;
        let found = ours.forward(tokens, past, &mut caches)?;
        let error = (found - expected.squeeze(0)?)?.abs()?.max(0)?;
        assert!(error.to_scalar::<f32>()? < 1e-3);
    }
    Ok(())
}

#[test]
fn on_the_cpu_a_tape_gives_candles_gradients_through_layers() -> Outcome {
    let device = Device::cpu()?;
    let layers = device
        .loader()
        .load_layers(4, |_| Tensor::randn(0f32, 0.3, (8, 8), &device))?;
    let input = Var::randn(0f32, 1.0, (2, 8), &device)?;
    let (mut tape, mut taped, mut plain) = (Tape::new(), (*input).clone(), (*input).clone());
    for index in 0..4 {
        taped =
            tape.checkpoint_layer(&layers, index, &taped, |weight, x| x.matmul(weight)?.tanh())?;
        plain = plain.matmul(&*layers.enter(index)?)?.tanh()?;
    }
    let [found, expected] = [
        tape.backward(&taped.sum_all()?)?,
        plain.sum_all()?.backward()?,
    ]
    .map(|gradients| gradients.get(&input).unwrap().to_vec2::<f32>().unwrap());
    assert_eq!(found, expected);
    Ok(())
}

#[test]
#[ignore = "needs a real card: the simulated driver runs no kernel"]
fn logits_and_gradients_are_the_same_whether_or_not_layers_stream() {
    assert!(has_real_card(), "this test needs a real card");
    on_card(GIB, |device| {
        let config = small_config();
        let adapters = adapters(&config, &device)?;
        let results = |bytes| {
            device.set_seed(1)?;
            let model = Llama::load(
                budget(&device, bytes),
                &random(DType::F32, &device),
                &config,
            )?;
            assert_eq!(model.blocks.resident() == 8, bytes == GIB);
            let mut values = model
                .forward(&[3, 1, 4], 0, &mut vec![None; 8])?
                .to_vec1::<f32>()?;
            let mut tape = Tape::new();
            let loss = model.loss(&mut tape, &[3, 1, 4, 1, 5], &adapters)?;
            let gradients = tape.backward(&loss)?;
            for variable in adapters.iter().flat_map(Adapter::variables) {
                values.extend(
                    gradients
                        .get(&variable)
                        .unwrap()
                        .flatten_all()?
                        .to_vec1::<f32>()?,
                );
            }
            Result::Ok(values)
        };
        let resident = results(GIB)?;
        assert!(resident.iter().all(|value| value.is_finite()) && resident[0] != resident[1]);
        assert!(results(20 * MIB)? == resident);
        Ok(())
    });
}

#[test]
#[ignore = "needs a real card: the simulated driver does not see what a kernel writes"]
fn a_kernel_that_writes_to_a_streaming_layer_faults() {
    assert!(has_real_card(), "this test needs a real card");
    on_card(GIB, |device| {
        let layers = matrices(&device)?;
        let weight = layers.enter(3)?;
        assert!(
            weight
                .const_set(2f32.into())
                .and_then(|()| device.synchronize())
                .is_err()
        );
        Ok(())
    });
}
