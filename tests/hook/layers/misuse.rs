//! Each wrong use of a streaming layer is an error, and none a wrong result.

use std::sync::Arc;

use tallow::cudarc::driver::sys::CUresult::CUDA_ERROR_NOT_PERMITTED;
use tallow::cudarc::driver::{CudaSlice, CudaStream, DriverError};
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

/// Queues work on `weight`, and gives the error that cudarc has for that.
fn use_it(stream: &Arc<CudaStream>, weight: &Weight) -> Result<(), DriverError> {
    let mut copy = stream.alloc_zeros(BYTES)?;
    stream.memcpy_dtod(&**weight, &mut copy)?;
    stream.synchronize()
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
    with_slices(|rig, stream, layers| {
        let taken = Arc::clone(&layers.enter(0).unwrap());
        assert_eq!(use_it(stream, &taken), REFUSED);
        let turn = layers.enter(2).unwrap();
        assert_eq!(use_it(stream, &taken), REFUSED);
        assert_eq!(use_it(stream, &turn), Ok(()));
        assert_eq!(stream.clone_dtoh(&*taken).map(drop), REFUSED);

        // A dry run says whose tensor it was.
        let violation = &rig.sim.take_violations()[0];
        assert_eq!(violation.rule, Rule::OutsideBlock);
        assert!(
            violation.message.contains("layer 0, which streams"),
            "{violation:?}"
        );
    });
}

#[test]
fn so_does_one_that_outlives_the_layers_and_its_memory_goes_with_it() {
    with_slices(|rig, stream, layers| {
        let taken = Arc::clone(&layers.enter(0).unwrap());
        drop(layers);
        assert_eq!(use_it(stream, &taken), REFUSED);
        let broken = rig.sim.take_violations();
        assert!(broken.iter().all(|one| one.rule == Rule::OutsideBlock));
        drop(taken);
        rig.assert_nothing_is_left();
    });
}

#[test]
fn so_does_a_use_by_another_thread_or_stream_during_the_turn() {
    with_slices(|rig, stream, layers| {
        let turn = layers.enter(1).unwrap();
        let weight: &Weight = &turn;
        let outcome = std::thread::scope(|scope| scope.spawn(|| use_it(stream, weight)).join());
        assert_eq!(outcome.unwrap(), REFUSED);
        assert_eq!(
            use_it(&stream.context().new_stream().unwrap(), weight),
            REFUSED
        );
        drop(turn);
        drop(layers);
        let broken = rig.sim.take_violations();
        assert!(broken.iter().all(|one| one.rule == Rule::UnorderedReuse));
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
        rig.cuda.fill(turn[0].address, 0, 1, OWN).unwrap();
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
