//! Questions about a pointer are answered for its block, not for its page.

use crate::support::*;

const BUFFER_ID: u32 = 7;
const RANGE_START: u32 = 11;
const RANGE_SIZE: u32 = 12;
const POOL: u32 = 17;

#[test]
fn the_range_round_a_pointer_is_its_whole_block() {
    run(card(GIB), |rig| {
        for bytes in [1000, 3000, 300 * MIB + 8, 5 * MIB] {
            let block = rig.allocate(bytes);
            for address in [block, block + bytes / 2, block + bytes - 1] {
                let range = [RANGE_START, RANGE_SIZE];
                assert_eq!(rig.cuda.address_range(address), Ok((block, bytes)));
                assert_eq!(
                    rig.cuda.pointer_attributes(range, address),
                    Ok([block, bytes])
                );
                let one_by_one = range.map(|part| rig.cuda.pointer_attribute(part, address));
                assert_eq!(one_by_one, [Ok(block), Ok(bytes)]);
            }
        }
    });
}

#[test]
fn a_block_keeps_its_id_and_its_successor_gets_another() {
    run(card(GIB), |rig| {
        let id = |address| rig.cuda.pointer_attribute(BUFFER_ID, address).unwrap();
        let block = rig.allocate(300 * MIB);
        let first = id(block);
        assert_eq!(id(block + 299 * MIB), first);
        rig.free(block);
        assert_eq!(rig.allocate(300 * MIB), block);
        assert_ne!(id(block), first);
    });
}

#[test]
fn a_block_names_the_pool_that_it_would_have_come_from() {
    run(card(GIB), |rig| {
        let drivers = rig.sim.cuda().alloc_async(MIB, OWN).unwrap();
        let pool = |address| rig.cuda.pointer_attribute(POOL, address).unwrap();
        assert_ne!(pool(drivers), 0);
        assert_eq!(pool(rig.allocate(MIB)), pool(drivers));
    });
}
