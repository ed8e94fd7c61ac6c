//! What the simulated driver needs of tallow, and does itself, for a dry run to be true.

use std::time::Duration;

use tallow_sim::Work;

use crate::support::*;

fn refused(rig: &Rig) -> Vec<Option<(usize, u64)>> {
    let refusals = rig.sim.report().refusals;
    refusals.iter().map(|refusal| refusal.request).collect()
}

#[test]
fn a_refusal_that_tallow_makes_good_does_not_count() {
    run(card(GIB).contents(false), |rig| {
        rig.step(OWN, 900 * MIB);
        let plain = rig.cuda.alloc(900 * MIB).unwrap();
        rig.cuda.free(plain).unwrap();
        let (cuda, cached) = (rig.cuda, rig.allocate(900 * MIB));
        let evict = move |_: &_| cuda.free_async(cached, OWN).is_ok();
        rig.device.on_out_of_memory(evict).unwrap();
        rig.cuda.alloc(900 * MIB).unwrap();
        assert!(rig.sim.calls("cuMemAlloc") > 2);
        assert_eq!(refused(rig), []);
    });
}

#[test]
fn a_refusal_that_reaches_the_program_or_a_library_counts() {
    let ways: [fn(&Rig) -> bool; 3] = [
        |rig| rig.cuda.alloc_async(600 * MIB, OWN).is_err(),
        |rig| rig.cuda.alloc(600 * MIB).is_err(),
        |rig| rig.sim.cuda().alloc(600 * MIB).is_err(),
    ];
    for is_refused in ways {
        run(card(GIB).contents(false), |rig| {
            let block = rig.allocate(600 * MIB);
            assert!(is_refused(rig));
            // Nor does one that is made good later take it back.
            rig.free(block);
            rig.cuda.alloc(900 * MIB).unwrap();
            assert_eq!(refused(rig), [Some((0, 600 * MIB))]);
        });
    }
}

#[test]
fn a_broken_rule_names_the_label_and_the_pool() {
    run(card(GIB), |rig| {
        let block = tallow::with_label("keys", || rig.allocate(MIB));
        rig.free(block);
        rig.sim.kernel(OWN, &[block]).unwrap();
        let message = &rig.sim.take_violations()[0].message;
        assert!(
            message.contains(r#""keys" in the pool "default""#),
            "{message}"
        );
    });
}

#[test]
fn a_kernels_result_reads_as_ones_and_an_upload_as_it_was() {
    for has_contents in [true, false] {
        run(card(GIB).harmless(true).contents(has_contents), |rig| {
            let allocate = || rig.cuda.alloc_async(16, OWN).unwrap();
            let (uploaded, ones) = (allocate(), [1u64.to_le_bytes(); 2].concat());
            rig.cuda.write(uploaded, &[0xff; 16], OWN).unwrap();
            rig.sim.kernel(OWN, &[uploaded]).unwrap();
            let kept = rig.cuda.read(uploaded, 16, OWN).unwrap();
            assert_eq!(kept == [0xff; 16], has_contents);
            rig.free(uploaded);

            let result = allocate();
            assert_eq!(result, uploaded);
            rig.sim.kernel(OWN, &[result]).unwrap();
            assert_eq!(rig.cuda.read(result, 16, OWN).unwrap(), ones);
        });
    }
}

#[test]
fn a_paced_kernel_has_not_finished_before_its_time() {
    let paced = card(GIB).work(Work::Immediate);
    run(paced.pace(Duration::from_secs(3600)), |rig| {
        assert_eq!(rig.cuda.query_stream(OWN), Ok(()));
        rig.sim.kernel(OWN, &[]).unwrap();
        assert_eq!(rig.cuda.query_stream(OWN), Err(Code::NOT_READY));
    });
    run(card(GIB).pace(Duration::from_millis(20)), |rig| {
        let start = std::time::Instant::now();
        (0..5).for_each(|_| rig.sim.kernel(OWN, &[]).unwrap());
        rig.cuda.synchronize(OWN).unwrap();
        assert!(start.elapsed() >= Duration::from_millis(100));
    });
}
