//! What only a real card can confirm about the graph pool and the debug mode. The same bodies run
//! on the simulated driver.

use tallow::Config;
use tallow_sim::cuda::{CaptureMode, Cuda};

use crate::actors::capture;
use crate::support::*;

/// Each graph is larger than the last, so pages move while earlier graphs use their old addresses.
fn growing_graphs_share_a_pool(cuda: Cuda) {
    let allocate = |bytes| cuda.alloc_async(bytes, OWN).unwrap();
    let result = allocate(8);
    let graphs = Vec::from_iter((1..=30).map(|value| {
        let bytes = u64::from(value) * 3 * MIB;
        let (graph, ()) = capture(cuda, OWN, CaptureMode::Global, || {
            let (mut from, _kept) = (allocate(bytes), allocate(2 * MIB));
            cuda.fill(from, value, bytes, OWN).unwrap();
            for _ in 0..3 {
                let to = allocate(bytes);
                cuda.copy(to, from, bytes, OWN).unwrap();
                cuda.free_async(std::mem::replace(&mut from, to), OWN)
                    .unwrap();
            }
            cuda.copy(result, from + bytes - 8, 8, OWN).unwrap();
            cuda.free_async(from, OWN).unwrap();
        });
        (graph, value)
    }));
    let device = tallow::device(0).unwrap();
    device.empty_cache().unwrap();
    for &(graph, value) in graphs.iter().chain(graphs.iter().rev()) {
        cuda.launch_graph(graph, OWN).unwrap();
        assert_eq!(cuda.read(result, 8, OWN).unwrap(), [value; 8]);
    }
    let stats = device.stats();
    assert!(stats.reuse.pages_moved > 0, "{stats}");
    assert!(
        stats.reserved.peak <= stats.allocated.peak * 5 / 4,
        "{stats}"
    );
}

fn a_guarded_block_is_usable_to_its_end_and_no_further(cuda: Cuda) {
    let block = cuda.alloc_async(4096, OWN).unwrap();
    cuda.fill(block, 7, 4096, OWN).unwrap();
    assert_eq!(cuda.read(block + 4088, 8, OWN).unwrap(), [7; 8]);
    assert!(cuda.access(block, 0).is_ok() && cuda.access(block + 4096, 0).is_err());
}

fn on_card(config: Config, test: fn(Cuda)) {
    tallow_sim::isolated_on_card(|| {
        config.install().unwrap();
        let cuda = through_tallow(Cuda::open().unwrap());
        cuda.bind(0).unwrap();
        test(cuda);
    });
}

fn cases() -> [(Config, fn(Cuda)); 3] {
    let config = Config::default;
    [
        (config().graph_pool(true), growing_graphs_share_a_pool),
        (
            config().graph_pool(true).registrable(true),
            growing_graphs_share_a_pool,
        ),
        (
            config().guard_pages(true),
            a_guarded_block_is_usable_to_its_end_and_no_further,
        ),
    ]
}

#[test]
fn on_the_simulated_driver() {
    for (config, test) in cases() {
        run_with(card(4 * GIB), config, |rig| test(rig.cuda));
    }
}

#[test]
#[ignore = "needs a GPU"]
fn on_a_real_card() {
    for (config, test) in cases() {
        on_card(config, test);
    }
}
