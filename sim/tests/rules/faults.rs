//! Failures that a test injects.

use super::*;

#[test]
fn the_nth_call_fails_once_and_has_no_effect() {
    on_card(|sim, cuda| {
        sim.fail_nth(3, Code::UNKNOWN);
        cuda.current().unwrap();
        let results = [(); 3].map(|()| cuda.create(PAGE, 0).map(drop));
        assert_eq!(results, [Ok(()), Err(Code::UNKNOWN), Ok(())]);
        assert_eq!(
            (
                sim.handles(),
                sim.calls("cuMemCreate"),
                sim.injected_failures()
            ),
            (2, 3, 1)
        );

        sim.fail_nth(1, Code::UNKNOWN);
        assert_eq!(cuda.current(), Err(Code::UNKNOWN));
    });
}

#[test]
fn a_function_fails_by_any_of_its_names() {
    on_card(|sim, cuda| {
        sim.fail_nth_call("cuMemAllocAsync", 2, Code::OUT_OF_MEMORY);
        cuda.alloc_async(1, OWN).unwrap();
        cuda.alloc(1).unwrap();
        assert_eq!(cuda.alloc_async_ptsz(1, OWN), Err(Code::OUT_OF_MEMORY));

        sim.fail_every("cuMemAlloc", Code::UNKNOWN);
        assert_eq!([cuda.alloc(1), cuda.alloc(1)], [Err(Code::UNKNOWN); 2]);
        sim.clear_failures();
        cuda.alloc(1).unwrap();
    });
}

#[test]
fn a_kernel_fault_ends_waits_and_stays() {
    on_card(|sim, cuda| {
        let (stream, event) = (cuda.create_stream().unwrap(), cuda.create_event().unwrap());
        let address = cuda.alloc(1).unwrap();
        let _held = sim.hold(stream, &[]).unwrap();
        let read = blocks(
            sim,
            || cuda.read(address, 1, stream).map(drop),
            || sim.fault(),
        );
        let later = [
            read,
            cuda.query_event(event),
            cuda.synchronize_context(),
            sim.kernel(OWN, &[]),
        ];
        assert_eq!(later, [Err(Code::ILLEGAL_ADDRESS); 4]);
    });
}
