//! A card that shares the machine's memory, with no limit.

use tallow_sim::Quirk;

use crate::support::*;

fn board() -> Settings {
    card(8 * GIB).quirk(Quirk::Integrated).contents(false)
}

#[test]
fn a_finished_step_leaves_most_of_the_machine_free() {
    run(board(), |rig| {
        rig.step(OWN, 7 * GIB);
        assert!(rig.sim.used_bytes(0) <= 2 * GIB);
    });
}

#[test]
fn idle_pages_make_way_where_other_processes_have_most_of_the_machine() {
    run(board(), |rig| {
        rig.sim.set_foreign_bytes(0, 5 * GIB);
        rig.use_and_free(OWN, 2 * GIB);
        rig.cuda.alloc(2 * GIB).unwrap();
    });
}

#[test]
fn the_report_of_a_failure_counts_what_other_processes_have() {
    run(board(), |rig| {
        rig.sim.set_foreign_bytes(0, 5 * GIB);
        assert_eq!(rig.cuda.alloc_async(4 * GIB, OWN), Err(Code::OUT_OF_MEMORY));
        let report = rig.device.explain(&"CUDA_ERROR_OUT_OF_MEMORY").unwrap();
        assert_eq!(report.available, 3 * GIB);
    });
}
