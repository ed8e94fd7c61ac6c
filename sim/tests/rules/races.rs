//! The race detector.

use super::*;

/// One block's whole life, with a kernel on `stream`.
pub fn use_block(sim: Sim, address: u64, bytes: u64, stream: Stream) {
    sim.block_begin(address, bytes);
    sim.kernel(stream, &[address]).unwrap();
    sim.block_end(address);
}

#[test]
fn unordered_reuse_is_caught_whenever_work_finishes() {
    for work in [Work::Immediate, Work::Late, Work::UntilWaited] {
        bound(settings().work(work), |sim, cuda| {
            let (address, _) = mapped_page(cuda);
            use_block(sim, address, 1024, OWN);
            sim.finish();
            use_block(sim, address + 512, 1024, cuda.create_stream().unwrap());
            broke(sim, &[Rule::UnorderedReuse]);
        });
    }
}

#[test]
fn every_kind_of_order_permits_reuse() {
    type Order = fn(Sim, Cuda, u64, Stream, Stream);
    let orders: [Order; 6] = [
        |_, cuda, _, first, second| fence(cuda, first, second),
        |_, cuda, _, first, _| cuda.synchronize(first).unwrap(),
        |_, cuda, _, _, _| cuda.synchronize_context().unwrap(),
        |_, cuda, spare, first, _| drop(cuda.read(spare, 1, first).unwrap()),
        |sim, cuda, _, first, _| {
            sim.finish();
            cuda.query_stream(first).unwrap();
        },
        |_, cuda, _, first, second| {
            fence(cuda, first, OWN);
            fence(cuda, OWN, second);
        },
    ];
    on_card(|sim, cuda| {
        for order in orders {
            let [first, second] = [(); 2].map(|()| cuda.create_stream().unwrap());
            let (address, _) = mapped_page(cuda);
            use_block(sim, address, 512, first);
            order(sim, cuda, cuda.alloc(1).unwrap(), first, second);
            use_block(sim, address, 512, second);
        }
    });
}

#[test]
fn neighbours_and_a_programs_own_sharing_are_not_reuse() {
    on_card(|sim, cuda| {
        let (address, _) = mapped_page(cuda);
        let other = cuda.create_stream().unwrap();
        use_block(sim, address, 512, OWN);
        sim.block_begin(address + 512, 512);
        sim.kernel(other, &[address + 512]).unwrap();
        sim.kernel(OWN, &[address + 600]).unwrap();
    });
}

#[test]
fn a_fence_covers_only_the_work_before_it() {
    on_card(|sim, cuda| {
        let (address, _) = mapped_page(cuda);
        let other = cuda.create_stream().unwrap();
        sim.kernel(OWN, &[]).unwrap();
        fence(cuda, OWN, other);
        use_block(sim, address, 512, OWN);
        use_block(sim, address, 512, other);
        broke(sim, &[Rule::UnorderedReuse]);
    });
}

#[test]
fn an_unused_block_does_not_hide_the_one_before() {
    on_card(|sim, cuda| {
        let (address, _) = mapped_page(cuda);
        use_block(sim, address, 512, OWN);
        sim.block_begin(address, PAGE);
        sim.block_end(address);
        use_block(sim, address, 512, cuda.create_stream().unwrap());
        broke(sim, &[Rule::UnorderedReuse]);
    });
}

#[test]
fn blocks_are_followed_to_their_physical_bytes() {
    on_card(|sim, cuda| {
        let (address, page) = mapped_page(cuda);
        let second = alias(cuda, page);
        use_block(sim, address, 512, OWN);
        use_block(sim, second, 512, cuda.create_stream().unwrap());
        broke(sim, &[Rule::UnorderedReuse]);

        sim.block_begin(address + 1024, 1024);
        sim.block_begin(second + 1536, 1024);
        broke(sim, &[Rule::OverlappingBlocks]);
    });
}

#[test]
fn blocks_in_plain_allocations_are_watched_too() {
    on_card(|sim, cuda| {
        let address = cuda.alloc(PAGE).unwrap();
        use_block(sim, address, 512, OWN);
        on_thread(cuda, || use_block(sim, address, 512, OWN));
        broke(sim, &[Rule::UnorderedReuse]);
    });
}

#[test]
fn work_must_stay_inside_a_live_block() {
    on_card(|sim, cuda| {
        let (address, _) = mapped_page(cuda);
        sim.block_begin(address, 512);
        cuda.fill(address, 0, 513, OWN).unwrap();
        broke(sim, &[Rule::OutsideBlock]);
        sim.block_end(address);
        sim.kernel(OWN, &[address]).unwrap();
        broke(sim, &[Rule::OutsideBlock]);
        sim.block_end(address);
        broke(sim, &[Rule::OutsideBlock]);
        sim.block_begin(address, PAGE + 1);
        broke(sim, &[Rule::UnmappedAddress]);
    });
}

#[test]
fn a_kernels_pointer_reaches_every_page_of_its_block() {
    on_card(|sim, cuda| {
        let address = cuda.reserve(2 * PAGE).unwrap();
        for at in [address, address + PAGE] {
            cuda.map(at, PAGE, cuda.create(PAGE, 0).unwrap()).unwrap();
        }
        cuda.set_access(address, 2 * PAGE, 0).unwrap();
        use_block(sim, address, PAGE + 512, OWN);
        cuda.unmap(address + PAGE, PAGE).unwrap();
        broke(sim, &[Rule::UnmapUnderWork]);
    });
}
