//! Virtual memory management.

use std::time::Duration;

use tallow_sim::cuda::{Location, PageProperties};

use super::*;

const INVALID: Result<(), Code> = Err(Code::INVALID_VALUE);

#[test]
fn reservations_and_pages_are_checked() {
    on_card(|sim, cuda| {
        for (bytes, alignment, flags) in [(0, 0, 0), (100, 0, 0), (PAGE, 3, 0), (PAGE, 0, 1)] {
            assert_eq!(
                cuda.reserve_with(bytes, alignment, 0, flags).map(drop),
                INVALID
            );
        }
        assert_eq!(cuda.reserve(1 << 60), Err(Code::OUT_OF_MEMORY));
        assert_eq!(cuda.create(MIB, 0).map(drop), INVALID);
        assert_eq!(cuda.create(2 * GIB, 0), Err(Code::OUT_OF_MEMORY));

        let address = cuda.reserve_with(8 << 40, GIB, 0, 0).unwrap();
        assert_eq!((address % GIB, sim.reserved_addresses()), (0, 8 << 40));
        assert_eq!(cuda.unreserve(address, PAGE), INVALID);
        cuda.map(address + GIB, PAGE, cuda.create(PAGE, 0).unwrap())
            .unwrap();
        assert_eq!(cuda.unreserve(address, 8 << 40), INVALID);
        cuda.unmap(address + GIB, PAGE).unwrap();
        cuda.unreserve(address, 8 << 40).unwrap();
    });
}

#[test]
fn a_page_is_mapped_whole_on_free_reserved_addresses() {
    on_card(|_, cuda| {
        let (address, page) = (
            cuda.reserve(4 * PAGE).unwrap(),
            cuda.create(2 * PAGE, 0).unwrap(),
        );
        assert_eq!(
            cuda.map_from(address, PAGE, PAGE, page),
            Err(Code::NOT_SUPPORTED)
        );
        assert_eq!(cuda.map(address, PAGE, page), Err(Code::NOT_SUPPORTED));
        for wrong in [address + 4096, address + 3 * PAGE, address - PAGE] {
            assert_eq!(cuda.map(wrong, 2 * PAGE, page), INVALID);
        }
        cuda.map(address + PAGE, 2 * PAGE, page).unwrap();
        for taken in [address, address + PAGE, address + 2 * PAGE] {
            assert_eq!(cuda.map(taken, 2 * PAGE, page), INVALID);
        }
    });
}

#[test]
fn set_access_and_unmap_take_whole_mappings_with_no_hole() {
    on_card(|sim, cuda| {
        let (address, page) = (
            cuda.reserve(8 * PAGE).unwrap(),
            cuda.create(2 * PAGE, 0).unwrap(),
        );
        for start in [0, 2, 6] {
            cuda.map(address + start * PAGE, 2 * PAGE, page).unwrap();
        }
        for (start, pages) in [(0, 1), (1, 1), (1, 3), (0, 6), (0, 8), (4, 2), (0, 0)] {
            assert_eq!(
                cuda.set_access(address + start * PAGE, pages * PAGE, 0),
                INVALID
            );
            assert_eq!(cuda.unmap(address + start * PAGE, pages * PAGE), INVALID);
        }
        cuda.set_access(address, 4 * PAGE, 0).unwrap();
        cuda.unmap(address, 4 * PAGE).unwrap();
        assert_eq!(sim.mappings(), 1);
    });
}

#[test]
fn every_new_mapping_needs_access() {
    on_card(|sim, cuda| {
        let (address, page) = mapped_page(cuda);
        cuda.unmap(address, PAGE).unwrap();
        sim.kernel(OWN, &[address]).unwrap();
        broke(sim, &[Rule::UnmappedAddress]);
        cuda.map(address, PAGE, page).unwrap();
        cuda.fill(address, 0, 1, OWN).unwrap();
        broke(sim, &[Rule::NoAccess]);
    });
}

#[test]
fn unmap_never_waits_and_needs_the_host_to_know() {
    on_card(|sim, cuda| {
        let (address, page) = mapped_page(cuda);
        let held = sim.hold(OWN, &[address]).unwrap();
        cuda.unmap(alias(cuda, page), PAGE).unwrap();
        broke(sim, &[]);
        cuda.unmap(address, PAGE).unwrap();
        broke(sim, &[Rule::UnmapUnderWork]);
        held.release();

        for synchronised in [false, true] {
            let address = alias(cuda, page);
            sim.kernel(OWN, &[address]).unwrap();
            sim.finish();
            if synchronised {
                cuda.synchronize(OWN).unwrap();
            }
            cuda.unmap(address, PAGE).unwrap();
            assert_eq!(sim.take_violations().is_empty(), synchronised);
        }
    });
}

#[test]
fn a_quirk_makes_unmap_and_set_access_block_without_excusing_them() {
    bound(settings().quirk(Quirk::BlockingUnmap), |sim, cuda| {
        let (address, _) = mapped_page(cuda);
        let held = sim.hold(OWN, &[address]).unwrap();
        blocks(sim, || cuda.set_access(address, PAGE, 1), || held.release()).unwrap();
        let held = sim.hold(OWN, &[]).unwrap();
        blocks(sim, || cuda.unmap(address, PAGE), || held.release()).unwrap();
        broke(sim, &[Rule::UnmapUnderWork]);
    });
}

#[test]
fn memory_returns_with_the_last_mapping_and_reference() {
    on_card(|sim, cuda| {
        let (address, page) = mapped_page(cuda);
        cuda.release(page).unwrap();
        assert_eq!(cuda.map(cuda.reserve(PAGE).unwrap(), PAGE, page), INVALID);
        broke(sim, &[Rule::StaleHandle]);
        assert_eq!(cuda.retain_page_at(address + 1), Ok(page));
        cuda.unmap(address, PAGE).unwrap();
        assert_eq!((sim.used_bytes(0), sim.handles()), (PAGE, 1));
        cuda.release(page).unwrap();
        assert_eq!((sim.used_bytes(0), sim.handles()), (0, 0));
    });
}

#[test]
fn pages_on_the_host_cost_the_card_nothing() {
    on_card(|sim, cuda| {
        let at = |kind| PageProperties::at(Location { kind, id: 0 });
        for kind in [Location::HOST, Location::HOST_NUMA] {
            let address = alias(cuda, cuda.create_with(PAGE, at(kind), 0).unwrap());
            cuda.write(address, &[7], OWN).unwrap();
            assert_eq!(cuda.read(address, 1, OWN).unwrap(), [7]);
        }
        assert_eq!(sim.used_bytes(0), 0);
        assert_eq!(cuda.create_with(PAGE, at(4), 0).map(drop), INVALID);
    });
}

#[test]
fn calls_are_priced_by_the_page() {
    on_card(|sim, cuda| {
        let address = cuda.reserve(GIB).unwrap();
        for (start, bytes) in [(0, PAGE), (PAGE, 64 * MIB)] {
            cuda.map(address + start, bytes, cuda.create(bytes, 0).unwrap())
                .unwrap();
        }
        cuda.set_access(address, 66 * MIB, 0).unwrap();
        assert_eq!(
            sim.driver_time(),
            Duration::from_nanos(9_800 + 430 + 11_000 + 450 + 2 * 77_000)
        );
        assert_eq!(sim.memory_calls(), 6);
    });
}

#[test]
fn platforms_lack_what_their_quirks_say() {
    bound(settings().quirk(Quirk::NoVirtualMemory), |_, cuda| {
        assert_eq!(
            (cuda.attribute(102, 0), cuda.reserve(PAGE)),
            (Ok(0), Err(Code::NOT_SUPPORTED))
        );
    });
    bound(settings().quirk(Quirk::NoPools), |_, cuda| {
        assert_eq!(
            (cuda.attribute(115, 0), cuda.alloc_async(1, OWN)),
            (Ok(0), Err(Code::NOT_SUPPORTED))
        );
    });
    bound(
        settings()
            .quirk(Quirk::Integrated)
            .quirk(Quirk::AddressSpace(8 * GIB)),
        |_, cuda| {
            assert_eq!(cuda.attribute(18, 0), Ok(1));
            cuda.reserve(8 * GIB).unwrap();
            assert_eq!(cuda.reserve(PAGE), Err(Code::OUT_OF_MEMORY));
        },
    );
    bound(settings().quirk(Quirk::LateRdmaFailure), |_, cuda| {
        mapped_page(cuda);
        let flagged = PageProperties {
            rdma: 1,
            ..PageProperties::at(Location::card(0))
        };
        let address = cuda.reserve(PAGE).unwrap();
        cuda.map(address, PAGE, cuda.create_with(PAGE, flagged, 0).unwrap())
            .unwrap();
        assert_eq!(
            (cuda.attribute(110, 0), cuda.set_access(address, PAGE, 0)),
            (Ok(1), Err(Code::UNKNOWN))
        );
    });
    bound(settings().quirk(Quirk::DriverVersion(12000)), |_, cuda| {
        let (context, event) = (cuda.current().unwrap(), cuda.create_event().unwrap());
        assert_eq!(cuda.version(), Ok(12000));
        assert_eq!(
            cuda.record_context(context, event),
            Err(Code::NOT_SUPPORTED)
        );
        assert_eq!(cuda.find_function(c"cuCtxRecordEvent", 12000, 0), Ok(0));
    });
}

#[test]
fn an_alias_that_may_only_be_read_shows_the_page_and_takes_no_write() {
    on_card(|sim, cuda| {
        let (home, page) = mapped_page(cuda);
        let alias = alias(cuda, page);
        cuda.set_read_access(alias, PAGE, 0).unwrap();
        assert_eq!(
            (cuda.access(home, 0), cuda.access(alias, 0)),
            (Ok(3), Ok(1))
        );

        cuda.write(home, &[7, 8], OWN).unwrap();
        assert_eq!(cuda.read(alias, 2, OWN), Ok(vec![7, 8]));
        assert_eq!((sim.bytes_uploaded(), sim.host_waits()), (2, 1));
        broke(sim, &[]);
        cuda.fill(alias, 0, 1, OWN).unwrap();
        broke(sim, &[Rule::NoAccess]);
    });
}
