//! Plain allocation and the driver's own pool.

use super::*;

const THRESHOLD: u32 = 4;
const RESERVED: u32 = 5;
const USED: u32 = 7;
const USED_PEAK: u32 = 8;

#[test]
fn sizes_and_pointers_are_checked() {
    on_card(|sim, cuda| {
        assert_eq!(cuda.alloc(0), Err(Code::INVALID_VALUE));
        assert_eq!(cuda.alloc_async(0, OWN), Ok(0));
        assert_eq!((cuda.free(0), cuda.free_async(0, OWN)), (Ok(()), Ok(())));
        assert!(!sim.report().out_of_memory);
        for bytes in [GIB + 1, u64::MAX - 511, u64::MAX] {
            assert_eq!(cuda.alloc(bytes), Err(Code::OUT_OF_MEMORY));
            assert_eq!(cuda.alloc_async(bytes, OWN), Err(Code::OUT_OF_MEMORY));
        }
        assert!(sim.report().out_of_memory);

        let managed = cuda.alloc_managed(1).unwrap();
        assert_eq!(cuda.free_async(managed, OWN), Err(Code::NOT_SUPPORTED));
        cuda.free(managed).unwrap();

        let address = cuda.alloc(GIB).unwrap();
        assert_eq!(cuda.free(address + 512), Err(Code::INVALID_VALUE));
        assert_eq!(
            cuda.free_async(address + 512, OWN),
            Err(Code::INVALID_VALUE)
        );
        cuda.free(address).unwrap();
        assert_eq!(cuda.free(address), Err(Code::INVALID_VALUE));
        assert_eq!((sim.used_bytes(0), sim.peak_bytes(0)), (0, GIB));
    });
}

#[test]
fn small_plain_blocks_are_aligned_and_share_pages() {
    on_card(|sim, cuda| {
        let blocks: Vec<_> = (0..100).map(|_| cuda.alloc(1).unwrap()).collect();
        assert!(blocks.iter().all(|address| address % 512 == 0));
        assert_eq!(sim.used_bytes(0), PAGE);
        blocks
            .iter()
            .for_each(|&address| cuda.free(address).unwrap());
        assert_eq!(sim.used_bytes(0), 0);
    });
}

#[test]
fn use_and_free_must_be_ordered() {
    on_card(|sim, cuda| {
        let other = cuda.create_stream().unwrap();
        let address = cuda.alloc_async(512, OWN).unwrap();
        sim.kernel(other, &[address]).unwrap();
        broke(sim, &[Rule::UseBeforeAllocation]);
        cuda.free_async(address, OWN).unwrap();
        broke(sim, &[Rule::FreeUnderWork]);
        sim.kernel(OWN, &[address]).unwrap();
        broke(sim, &[Rule::UnmappedAddress]);

        cuda.free_async(cuda.alloc_async(512, OWN).unwrap(), other)
            .unwrap();
        broke(sim, &[Rule::FreeUnderWork]);

        let address = cuda.alloc_async(512, OWN).unwrap();
        fence(cuda, OWN, other);
        sim.kernel(other, &[address]).unwrap();
        fence(cuda, other, OWN);
        cuda.free_async(address, OWN).unwrap();
    });
}

#[test]
fn a_plain_free_waits_for_plain_memory_only() {
    on_card(|sim, cuda| {
        let stream = cuda.create_stream().unwrap();
        let (plain, pooled) = (
            cuda.alloc(512).unwrap(),
            cuda.alloc_async(512, stream).unwrap(),
        );
        let held = sim.hold(stream, &[plain, pooled]).unwrap();
        cuda.free(pooled).unwrap();
        broke(sim, &[Rule::FreeUnderWork]);
        blocks(sim, || cuda.free(plain), || held.release()).unwrap();
    });
}

#[test]
fn a_plain_free_does_not_wait_for_peers() {
    on_card(|sim, cuda| {
        let (owner, address) = (cuda.current().unwrap(), cuda.alloc(512).unwrap());
        cuda.bind(1).unwrap();
        cuda.enable_peer(owner).unwrap();
        let _held = sim.hold(OWN, &[address]).unwrap();
        cuda.free(address).unwrap();
        broke(sim, &[Rule::FreeUnderWork]);
    });
}

#[test]
fn the_pool_releases_at_synchronisation_down_to_its_threshold() {
    on_card(|sim, cuda| {
        let pool = cuda.default_pool(0).unwrap();
        let cycle = || {
            cuda.free_async(cuda.alloc_async(256 * MIB, OWN).unwrap(), OWN)
                .unwrap()
        };
        cycle();
        cuda.trim_pool(pool, 0).unwrap();
        assert_eq!(
            cuda.memory_info(),
            Ok((GIB - 256 * MIB, GIB)),
            "the free is not known to be over"
        );
        cuda.synchronize(OWN).unwrap();
        assert_eq!(sim.used_bytes(0), 0);

        cuda.set_pool_attribute(pool, THRESHOLD, u64::MAX).unwrap();
        cycle();
        cuda.synchronize(OWN).unwrap();
        for (keep, left) in [(GIB, 256), (100 * MIB, 128), (0, 0)] {
            cuda.trim_pool(pool, keep).unwrap();
            assert_eq!(cuda.pool_attribute(pool, RESERVED), Ok(left * MIB));
        }
    });
}

#[test]
fn pool_attributes_are_checked() {
    on_card(|_, cuda| {
        let pool = cuda.default_pool(0).unwrap();
        assert_eq!(
            [1, 2, 3, THRESHOLD].map(|a| cuda.pool_attribute(pool, a).unwrap()),
            [1, 1, 1, 0]
        );
        for (attribute, value) in [(RESERVED, 0), (USED, 0), (USED_PEAK, 1), (9, 0)] {
            assert_eq!(
                cuda.set_pool_attribute(pool, attribute, value),
                Err(Code::INVALID_VALUE)
            );
        }
        cuda.alloc_async(MIB, OWN).unwrap();
        cuda.free_async(cuda.alloc_async(MIB, OWN).unwrap(), OWN)
            .unwrap();
        assert_eq!(cuda.pool_attribute(pool, USED_PEAK), Ok(2 * MIB));
        cuda.set_pool_attribute(pool, USED_PEAK, 0).unwrap();
        assert_eq!(cuda.pool_attribute(pool, USED_PEAK), Ok(MIB));
    });
}

#[test]
fn the_stream_picks_the_card_and_its_current_pool() {
    on_card(|sim, cuda| {
        let (stream, pool) = (cuda.create_stream().unwrap(), cuda.create_pool(0).unwrap());
        assert_eq!(cuda.set_current_pool(1, pool), Err(Code::INVALID_VALUE));
        cuda.set_current_pool(0, pool).unwrap();
        cuda.bind(1).unwrap();
        let address = cuda.alloc_async(MIB, stream).unwrap();
        assert_eq!(
            (cuda.pool_attribute(pool, USED), sim.used_bytes(1)),
            (Ok(MIB), 0)
        );

        cuda.destroy_pool(pool).unwrap();
        assert_eq!(cuda.current_pool(0), cuda.default_pool(0));
        cuda.free_async(address, stream).unwrap();
        cuda.synchronize(stream).unwrap();
        assert_eq!(sim.used_bytes(0), 0);
    });
}

#[test]
fn peer_access_is_separate_for_each_kind_of_memory() {
    on_card(|sim, cuda| {
        let (owner, pool) = (cuda.current().unwrap(), cuda.default_pool(0).unwrap());
        let addresses = [
            cuda.alloc(1).unwrap(),
            cuda.alloc_async(1, OWN).unwrap(),
            mapped_page(cuda).0,
        ];
        assert_eq!(
            addresses.map(|address| cuda.ipc_handle(address).is_ok()),
            [true, false, false]
        );
        cuda.synchronize(OWN).unwrap();
        cuda.bind(1).unwrap();
        let closed = |count| {
            sim.kernel(OWN, &addresses).unwrap();
            broke(sim, &vec![Rule::NoAccess; count]);
        };
        closed(3);
        cuda.enable_peer(owner).unwrap();
        assert_eq!(
            cuda.enable_peer(owner),
            Err(Code::PEER_ACCESS_ALREADY_ENABLED)
        );
        closed(2);
        cuda.set_pool_access(pool, 1).unwrap();
        closed(1);
        cuda.set_access(addresses[2], PAGE, 1).unwrap();
        closed(0);
    });
}

#[test]
fn another_process_takes_memory() {
    on_card(|sim, cuda| {
        sim.set_foreign_bytes(0, GIB - PAGE);
        assert_eq!(cuda.memory_info(), Ok((PAGE, GIB)));
        assert_eq!(cuda.create(2 * PAGE, 0), Err(Code::OUT_OF_MEMORY));
        cuda.alloc_async(PAGE, OWN).unwrap();
        assert_eq!(sim.used_bytes(0), PAGE);
    });
}

#[test]
fn pitched_blocks_and_arrays_take_the_cards_memory() {
    on_card(|sim, cuda| {
        assert_eq!(cuda.alloc_pitched(1000, 4096).unwrap().1, 1024);
        let array = cuda.create_array(4096, 2048).unwrap();
        assert_eq!(sim.used_bytes(0), 12 * MIB);
        assert_eq!(
            cuda.create_array(1 << 15, 1 << 15),
            Err(Code::OUT_OF_MEMORY)
        );
        cuda.destroy_array(array).unwrap();
        assert_eq!(sim.used_bytes(0), 4 * MIB);
        assert_eq!(cuda.destroy_array(array), Err(Code::INVALID_HANDLE));
        broke(sim, &[Rule::StaleHandle]);
    });
}

#[test]
fn a_pointer_names_its_range_and_its_pool() {
    on_card(|_, cuda| {
        let pool = cuda.create_pool(0).unwrap();
        cuda.set_pool_at(tallow_sim::cuda::Location::card(0), pool)
            .unwrap();
        let block = cuda.alloc_async(MIB, OWN).unwrap();
        let ask = |address| cuda.pointer_attributes([11, 12, 17], address);
        assert_eq!(ask(block + 5), Ok([block, MIB, pool.0 as u64]));
        assert_eq!(ask(8), Ok([0; 3]));
        assert_eq!(cuda.pointer_attribute(11, 8), Err(Code::INVALID_VALUE));
    });
}
