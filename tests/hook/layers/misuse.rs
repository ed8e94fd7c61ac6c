//! Each wrong use of a streaming layer is an error, and none a wrong result.

use std::sync::Arc;

use tallow::cudarc::driver::sys::CUresult::CUDA_ERROR_NOT_PERMITTED;
use tallow::cudarc::driver::{CudaSlice, CudaStream, DevicePtr, DriverError};
use tallow_sim::Rule;
use tallow_sim::cuda::CaptureMode;

use super::*;

const BYTES: usize = 2 * MIB as usize;
const REFUSED: Result<(), DriverError> = Err(DriverError(CUDA_ERROR_NOT_PERMITTED));

/// Shared, as a framework's tensors are, so that it can be taken out of its layer.
type Weight = Arc<CudaSlice<u8>>;

fn weight(stream: &Arc<CudaStream>, index: usize) -> Result<Weight, Error> {
    Ok(Arc::new(stream.clone_htod(&vec![index as u8; BYTES])?))
}

/// Six layers, which all stream.
fn with_slices(body: impl FnOnce(&Rig, &Arc<CudaStream>, Layers<Weight>)) {
    run(card(GIB), |rig| {
        let stream = rig.context().per_thread_stream();
        let loader = rig
            .device
            .loader()
            .budget(Size::bytes(4 * MIB))
            .stream(&stream);
        let layers = loader.load_layers(6, |index| weight(&stream, index));
        body(rig, &stream, layers.unwrap());
    });
}

/// Uses `weight` out of tallow's sight, as cuBLAS does, and reads a result back.
fn use_it(stream: &Arc<CudaStream>, weight: &Weight) -> Result<(), DriverError> {
    let result = stream.alloc_zeros::<u8>(1)?;
    drop(weight.device_ptr(stream));
    let (recorded, read) = (stream.synchronize(), stream.clone_dtoh(&result).map(drop));
    // The record's error may go to another thread, so the read-back must fail as well.
    assert_eq!(recorded, read);
    read
}

#[test]
fn slices_of_cudarc_show_their_own_bytes_in_their_turns() {
    with_slices(|_, stream, layers| {
        for index in (0..6).chain(0..6) {
            let turn = layers.enter(index).unwrap();
            assert_eq!(use_it(stream, &turn), Ok(()));
            assert!(stream.clone_dtoh(&**turn).unwrap() == vec![index as u8; BYTES]);
        }
    });
}

#[test]
fn a_slice_that_is_used_outside_its_turn_gives_an_error() {
    with_slices(|_, stream, layers| {
        let taken = Arc::clone(&layers.enter(0).unwrap());
        assert_eq!(use_it(stream, &taken), REFUSED);
        let turn = layers.enter(2).unwrap();
        assert_eq!(use_it(stream, &taken), REFUSED);
        assert_eq!(use_it(stream, &turn), Ok(()));
        assert_eq!(stream.clone_dtoh(&*taken).map(drop), REFUSED);
    });
}

#[test]
fn a_copy_is_refused_before_it_is_queued_and_a_dry_run_names_the_layer_for_other_work() {
    run(card(GIB), |rig| {
        let (layers, other) = (load(rig, 4, 18 * MIB).unwrap(), rig.own(MIB));
        let taken = layers.enter(1).unwrap()[0].address;
        assert_eq!(
            rig.cuda.copy(other.address, taken, 1, OWN),
            Err(Code::NOT_PERMITTED)
        );

        rig.sim.kernel(OWN, &[taken]).unwrap();
        let violation = &rig.sim.take_violations()[0];
        assert_eq!(violation.rule, Rule::OutsideBlock);
        assert!(
            violation.message.contains("layer 1, which streams"),
            "{violation:?}"
        );
    });
}

#[test]
fn a_slice_that_outlives_the_layers_is_refused_even_if_its_turn_was_leaked() {
    for is_leaked in [false, true] {
        with_slices(|rig, stream, layers| {
            let mut turn = Some(layers.enter(0).unwrap());
            let taken = Arc::clone(turn.as_ref().unwrap());
            std::mem::forget(turn.take_if(|_| is_leaked));
            drop(turn);
            drop(layers);
            assert_eq!(use_it(stream, &taken), REFUSED);
            drop(taken);
            rig.assert_nothing_is_left();
        });
    }
}

#[test]
fn a_use_by_another_thread_or_stream_during_the_turn_is_refused() {
    run(card(GIB), |rig| {
        let (context, budget) = (rig.context(), Size::bytes(4 * MIB));
        let created = || context.new_stream().unwrap();
        for stream in [
            context.per_thread_stream(),
            context.default_stream(),
            created(),
        ] {
            let loader = rig.device.loader().budget(budget).stream(&stream);
            let layers = loader
                .load_layers(6, |index| weight(&stream, index))
                .unwrap();
            let turn = layers.enter(1).unwrap();
            let weight: &Weight = &turn;
            let outcome =
                std::thread::scope(|scope| scope.spawn(|| use_it(&stream, weight)).join());
            assert_eq!(outcome.unwrap(), REFUSED);
            assert_eq!(use_it(&created(), weight), REFUSED);
            assert_eq!(use_it(&stream, weight), Ok(()));
        }
    });
}

#[test]
#[allow(unsafe_code)]
fn slices_whose_use_could_not_be_seen_do_not_stream() {
    run(card(GIB), |rig| {
        let stream = rig.context().per_thread_stream();
        let loader = rig.device.loader().budget(Size::bytes(4 * MIB));
        let error = loader.load_layers(6, |index| weight(&stream, index));
        assert!(
            error
                .unwrap_err()
                .to_string()
                .contains("Name it with `Loader::stream`")
        );

        // SAFETY: there is only one stream.
        unsafe { stream.context().disable_event_tracking() };
        let loader = rig
            .device
            .loader()
            .budget(Size::bytes(4 * MIB))
            .stream(&stream);
        let error = loader.load_layers(6, |index| weight(&stream, index));
        assert!(
            error
                .unwrap_err()
                .to_string()
                .contains("event tracking is off")
        );
        rig.assert_nothing_is_left();
    });
}

#[test]
fn a_streaming_layer_cannot_be_written_to() {
    run(card(GIB), |rig| {
        let layers = load(rig, 4, 18 * MIB).unwrap();
        let turn = layers.enter(1).unwrap();
        assert!(
            turn.iter()
                .all(|one| rig.cuda.access(one.address, 0) == Ok(1))
        );
        let (address, other) = (turn[0].address, rig.own(MIB));
        assert_eq!(
            rig.cuda.copy(address, other.address, 1, OWN),
            Err(Code::NOT_PERMITTED)
        );
        rig.cuda.fill(address, 0, 1, OWN).unwrap();
        assert_eq!(rig.sim.take_violations()[0].rule, Rule::NoAccess);
    });
}

#[test]
fn two_turns_at_once_and_a_wrong_index_are_refused_whether_or_not_layers_stream() {
    for budget in [18 * MIB, GIB] {
        run(card(GIB), |rig| {
            let layers = load(rig, 4, budget).unwrap();
            let refusal = |index| layers.enter(index).map(drop).unwrap_err().to_string();
            assert_eq!(refusal(4), "there is no layer 4: the model has 4");
            let _turn = layers.enter(1).unwrap();
            assert!(refusal(3).starts_with("layer 1 still has its turn"));
        });
    }
}

#[test]
fn a_graph_cannot_capture_a_streaming_layer() {
    run(card(GIB), |rig| {
        let (layers, mut sampler) = (load(rig, 4, 18 * MIB).unwrap(), Sampler::new(rig));
        let (graph, outcome) = rig.capture(OWN, CaptureMode::Global, || layers.enter(0).map(drop));
        assert!(
            outcome
                .unwrap_err()
                .to_string()
                .contains("capturing a graph")
        );
        rig.discard(graph);
        sampler.walk(&layers, 0..4);
        assert!(sampler.finish());
    });
}

#[test]
fn another_cards_stream_cannot_copy_a_layer_since_its_turn_would_not_wait_for_that() {
    run(Settings::new().cards([GIB; 2]), |rig| {
        let layers = load(rig, 4, 18 * MIB).unwrap();
        let turn = layers.enter(1).unwrap();
        let from = (turn[0].address, rig.cuda.current().unwrap());
        let other = rig.cuda.bind(1).unwrap();
        let to = (rig.allocate(MIB), other);
        assert_eq!(
            rig.cuda.copy_peer(to, from, 1, OWN),
            Err(Code::NOT_PERMITTED)
        );
        assert_eq!(
            rig.cuda.copy(to.0, from.0, 1, OWN),
            Err(Code::NOT_PERMITTED)
        );
        rig.cuda.set_current(from.1).unwrap();
    });
}
