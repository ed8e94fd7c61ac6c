//! Replays, memory nodes and user objects.

use std::sync::mpsc;

use tallow_sim::cuda::{Executable, Graph};

use super::races::use_block;
use super::*;

fn capture<T>(cuda: Cuda, body: impl FnOnce() -> T) -> (Graph, T) {
    cuda.begin_capture(OWN, CaptureMode::Global).unwrap();
    let value = body();
    (cuda.end_capture(OWN).unwrap(), value)
}

/// A graph of one kernel on a block that has ended since.
fn graph_of_ended_block(sim: Sim, cuda: Cuda) -> (Executable, u64) {
    let (address, _) = mapped_page(cuda);
    let (graph, ()) = capture(cuda, || use_block(sim, address, 512, OWN));
    (cuda.instantiate(graph).unwrap(), address)
}

#[test]
fn captured_work_runs_at_each_launch_and_not_before() {
    on_card(|_, cuda| {
        let address = cuda.alloc(2).unwrap();
        cuda.write(address, &[1, 0], OWN).unwrap();
        let (graph, ()) = capture(cuda, || cuda.copy(address + 1, address, 1, OWN).unwrap());
        assert_eq!(cuda.read(address, 2, OWN).unwrap(), [1, 0]);
        let executable = cuda.instantiate(graph).unwrap();
        for value in [2, 3] {
            cuda.write(address, &[value], OWN).unwrap();
            cuda.launch_graph(executable, OWN).unwrap();
            assert_eq!(cuda.read(address, 2, OWN).unwrap(), [value; 2]);
        }
    });
}

#[test]
fn a_replay_may_follow_the_free_of_its_block_but_not_its_reuse() {
    on_card(|sim, cuda| {
        let (executable, address) = graph_of_ended_block(sim, cuda);
        use_block(sim, address + 512, 512, OWN);
        cuda.launch_graph(executable, OWN).unwrap();
        broke(sim, &[]);
        use_block(sim, address, 512, OWN);
        cuda.launch_graph(executable, OWN).unwrap();
        broke(sim, &[Rule::ReplayIntoReusedMemory]);
    });
}

#[test]
fn reuse_and_unmap_must_be_ordered_behind_replays() {
    on_card(|sim, cuda| {
        let (executable, address) = graph_of_ended_block(sim, cuda);
        cuda.launch_graph(executable, cuda.create_stream().unwrap())
            .unwrap();
        use_block(sim, address, 512, OWN);
        broke(sim, &[Rule::UnorderedReuse]);

        let (executable, address) = graph_of_ended_block(sim, cuda);
        cuda.launch_graph(executable, OWN).unwrap();
        cuda.unmap(address, PAGE).unwrap();
        cuda.launch_graph(executable, OWN).unwrap();
        broke(sim, &[Rule::UnmapUnderWork, Rule::UnmappedAddress]);
    });
}

#[test]
fn a_graphs_temporaries_live_in_a_cache_of_their_own() {
    on_card(|sim, cuda| {
        let outside = cuda.alloc(PAGE).unwrap();
        let (graph, address) = capture(cuda, || {
            let address = cuda.alloc_async(4 * PAGE, OWN).unwrap();
            sim.kernel(OWN, &[address]).unwrap();
            cuda.free_async(address, OWN).unwrap();
            for refused in [address, outside] {
                assert_eq!(cuda.free_async(refused, OWN), Err(Code::INVALID_VALUE));
            }
            address
        });
        cuda.free(outside).unwrap();
        let executable = cuda.instantiate(graph).unwrap();
        (0..3).for_each(|_| {
            cuda.launch_graph(executable, cuda.create_stream().unwrap())
                .unwrap()
        });
        cuda.synchronize_context().unwrap();
        assert_eq!(sim.used_bytes(0), 4 * PAGE);
        cuda.trim_graph_memory(0).unwrap();
        assert_eq!(sim.used_bytes(0), 0);
        sim.kernel(OWN, &[address]).unwrap();
        broke(sim, &[Rule::UnmappedAddress]);
    });
}

#[test]
fn an_unfreed_allocation_bars_a_relaunch_and_outlives_its_graph() {
    on_card(|sim, cuda| {
        let (graph, address) = capture(cuda, || cuda.alloc_async(PAGE, OWN).unwrap());
        let executable = cuda.instantiate(graph).unwrap();
        cuda.launch_graph(executable, OWN).unwrap();
        assert_eq!(cuda.launch_graph(executable, OWN), Err(Code::INVALID_VALUE));
        cuda.destroy_executable(executable).unwrap();

        let executable = cuda.instantiate_auto_free(graph).unwrap();
        cuda.launch_graph(executable, OWN).unwrap();
        cuda.destroy_executable(executable).unwrap();
        cuda.destroy_graph(graph).unwrap();
        sim.kernel(OWN, &[address]).unwrap();
        cuda.free_async(address, OWN).unwrap();
        assert!(!sim.is_mapped(address));
    });
}

#[test]
fn a_user_object_ends_after_graph_executable_and_launches() {
    on_card(|sim, cuda| {
        let (send, receive) = mpsc::channel();
        let (graph, ()) = capture(cuda, || {
            let graph = cuda.capture_info(OWN).unwrap().2;
            cuda.on_graph_end(graph, move || send.send(()).unwrap())
                .unwrap();
        });
        let has_ended = || {
            sim.finish();
            receive.try_recv().is_ok()
        };
        let executable = cuda.instantiate(graph).unwrap();
        cuda.destroy_graph(graph).unwrap();
        assert!(!has_ended());
        let held = sim.hold(OWN, &[]).unwrap();
        cuda.launch_graph(executable, OWN).unwrap();
        cuda.destroy_executable(executable).unwrap();
        assert!(!has_ended());
        held.release();
        assert!(has_ended());
    });
}

#[test]
fn an_upload_takes_the_memory_of_a_launch() {
    on_card(|sim, cuda| {
        cuda.runtime_begin_capture(OWN, CaptureMode::Global)
            .unwrap();
        cuda.alloc_async(8 * MIB, OWN).unwrap();
        let graph = cuda.runtime_end_capture(OWN).unwrap();
        let executable = cuda.instantiate_auto_free(graph).unwrap();
        assert_eq!(sim.used_bytes(0), 0);
        for _ in 0..2 {
            cuda.upload_graph(executable, OWN).unwrap();
            assert_eq!(sim.used_bytes(0), 8 * MIB);
            cuda.launch_graph(executable, OWN).unwrap();
        }
    });
}
