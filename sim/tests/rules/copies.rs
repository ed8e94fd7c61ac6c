//! The contents of memory.

use super::*;

#[test]
fn bytes_stay_with_their_page() {
    on_card(|_, cuda| {
        let pages = [(); 2].map(|()| cuda.create(PAGE, 0).unwrap());
        let address = cuda.reserve(2 * PAGE).unwrap();
        cuda.map(address, PAGE, pages[0]).unwrap();
        cuda.map(address + PAGE, PAGE, pages[1]).unwrap();
        cuda.set_access(address, 2 * PAGE, 0).unwrap();
        assert_ne!(
            cuda.read(address, 4, OWN).unwrap(),
            [0; 4],
            "new memory is not zeroed"
        );

        cuda.write(address + PAGE - 2, &[1, 2, 3, 4], OWN).unwrap();
        cuda.synchronize(OWN).unwrap();
        cuda.unmap(address, 2 * PAGE).unwrap();
        assert_eq!(cuda.read(alias(cuda, pages[1]), 2, OWN).unwrap(), [3, 4]);
    });
}

#[test]
fn a_copy_happens_when_its_stream_reaches_it() {
    on_card(|sim, cuda| {
        let (address, other) = (cuda.alloc(1).unwrap(), cuda.create_stream().unwrap());
        let mut source = [1];
        cuda.write(address, &source, other).unwrap();
        source[0] = 2;
        let held = sim.hold(OWN, &[]).unwrap();
        cuda.write(address, &source, OWN).unwrap();
        assert_eq!(cuda.read(address, 1, other).unwrap(), [1]);
        held.release();
        assert_eq!(cuda.read(address, 1, OWN).unwrap(), [2]);
    });
}

#[test]
fn a_read_back_into_pinned_memory_does_not_wait() {
    on_card(|sim, cuda| {
        let (pinned, (address, _)) = (cuda.alloc_pinned(16).unwrap(), mapped_page(cuda));
        let held = sim.hold(OWN, &[]).unwrap();
        cuda.fill(address, 7, 16, OWN).unwrap();
        cuda.copy(pinned, address, 16, OWN).unwrap();
        held.release();
        assert_eq!(cuda.read(pinned, 16, OWN).unwrap(), [7; 16]);
        assert_eq!(cuda.free(pinned), Err(Code::INVALID_VALUE));
        cuda.free_pinned(pinned).unwrap();
    });
}

#[test]
fn mapped_memory_of_another_card_needs_the_peer_call() {
    on_card(|sim, cuda| {
        let from = (mapped_page(cuda).0, cuda.current().unwrap());
        let context = cuda.bind(1).unwrap();
        let to = (cuda.alloc(512).unwrap(), context);
        cuda.copy_peer(to, from, 512, OWN).unwrap();
        broke(sim, &[]);
        cuda.copy(to.0, from.0, 512, OWN).unwrap();
        broke(sim, &[Rule::NoAccess]);
    });
}

#[test]
fn a_card_far_larger_than_the_host_can_be_filled() {
    for (contents, expected) in [(true, 7), (false, 0)] {
        bound(
            settings().cards([80 * GIB]).contents(contents),
            |_, cuda| {
                let address = cuda.alloc(80 * GIB).unwrap();
                cuda.fill(address, 7, 80 * GIB, OWN).unwrap();
                assert_eq!(cuda.read(address + 79 * GIB, 1, OWN).unwrap(), [expected]);
            },
        );
    }
}
