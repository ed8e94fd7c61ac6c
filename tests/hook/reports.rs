//! Out-of-memory reports, owners, snapshots and measurements.

use tallow::{Cause, Config, Mode, OutOfMemory, Owner, Size, with_label};
use tallow_sim::{Quirk, Work};

use crate::support::{Code, GIB, MIB, OWN, Rig, card, run, run_with};

/// What cudarc's error looks like inside any framework's.
const DRIVER_ERROR: &str = "DriverError(CUDA_ERROR_OUT_OF_MEMORY, \"out of memory\")";

#[track_caller]
fn refused(rig: &Rig, bytes: u64) -> OutOfMemory {
    assert_eq!(rig.cuda.alloc_async(bytes, OWN), Err(Code::OUT_OF_MEMORY));
    let report = rig.device.explain(DRIVER_ERROR).unwrap();
    let parts = report.breakdown;
    assert_eq!(report.requested, bytes);
    assert_eq!(parts.reserved, parts.live + parts.rounding + parts.cached());
    assert_eq!(
        report.total,
        parts.reserved + report.direct + report.elsewhere + report.free
    );
    report
}

fn labels(owners: &[Owner]) -> Vec<(&str, u64)> {
    owners
        .iter()
        .map(|owner| (owner.label.as_deref().unwrap_or(""), owner.bytes))
        .collect()
}

#[test]
fn a_full_card_names_its_largest_owner_first() {
    run(card(GIB), |rig| {
        assert_eq!(rig.device.explain(DRIVER_ERROR), None);
        with_label("weights", || rig.allocate(300 * MIB));
        with_label("kv-cache", || [0; 6].map(|_| rig.allocate(100 * MIB)));
        let report = with_label("logits", || refused(rig, 200 * MIB));

        assert_eq!(
            labels(&report.owners),
            [("kv-cache", 600 * MIB), ("weights", 300 * MIB)]
        );
        assert_eq!(
            (report.cause, report.available),
            (Cause::LiveBlocks, 124 * MIB)
        );
        assert_eq!(report.label.as_deref(), Some("logits"));
        let text = report.to_string();
        assert!(text.find("kv-cache (6 blocks)").unwrap() < text.find("weights").unwrap());
        assert!(text.contains("Next step: Free 76.00 MiB or more"), "{text}");
        assert_eq!(rig.device.explain("shape mismatch in matmul"), None);
    });
}

#[test]
fn stranded_bytes_are_blamed_when_no_page_is_idle() {
    run(card(64 * MIB), |rig| {
        rig.thin_out(&rig.fill(MIB));
        let report = refused(rig, 8 * MIB);
        assert_eq!(
            (report.cause, report.breakdown.stranded),
            (Cause::Fragmentation, 32 * MIB)
        );
    });
}

#[test]
fn a_few_stranded_bytes_are_not_blamed() {
    run(card(64 * MIB), |rig| {
        rig.thin_out(&rig.fill(MIB)[..8]);
        let report = refused(rig, 3 * MIB);
        assert_eq!(
            (report.cause, report.breakdown.stranded),
            (Cause::LiveBlocks, 4 * MIB)
        );
    });
}

#[test]
fn another_process_is_blamed_for_what_it_holds() {
    run(card(GIB), |rig| {
        rig.sim.set_foreign_bytes(0, 700 * MIB);
        rig.cuda.alloc(100 * MIB).unwrap();
        let report = refused(rig, 400 * MIB);
        assert_eq!(
            (report.cause, report.elsewhere, report.direct),
            (Cause::OtherProcesses, 700 * MIB, 100 * MIB)
        );
    });
}

#[test]
fn limits_are_blamed_when_the_card_has_room() {
    run_with(card(GIB), Config::default().limit(256 * MIB), |rig| {
        let report = refused(rig, 300 * MIB);
        assert_eq!(
            (report.cause, report.limit),
            (Cause::Limit, Some(256 * MIB))
        );

        let pool = rig.device.create_pool("scratch");
        pool.set_limit(Some(Size::bytes(16 * MIB))).unwrap();
        let report = rig
            .device
            .with_pool(&pool, || refused(rig, 20 * MIB))
            .unwrap();
        assert_eq!((report.cause, &*report.pool), (Cause::PoolLimit, "scratch"));
    });
}

#[test]
fn every_kind_of_refusal_leaves_a_report() {
    run(card(GIB), |rig| {
        assert_eq!(refused(rig, 2 * GIB).cause, Cause::TooLarge);
        assert_eq!(refused(rig, u64::MAX).cause, Cause::TooLarge);
        rig.allocate(900 * MIB);
        assert_eq!(rig.cuda.alloc(500 * MIB), Err(Code::OUT_OF_MEMORY));
        assert_eq!(
            rig.device.last_out_of_memory().unwrap().requested,
            500 * MIB
        );
        assert_eq!(rig.device.stats().failures, 3);
    });
}

#[test]
fn each_thread_gets_the_report_of_its_own_failure() {
    run(card(GIB), |rig| {
        refused(rig, 2 * GIB);
        std::thread::scope(|scope| {
            scope.spawn(|| {
                rig.cuda.bind(0).unwrap();
                refused(rig, 3 * GIB);
            });
        });
        assert_eq!(rig.device.explain(DRIVER_ERROR).unwrap().requested, 2 * GIB);
    });
}

#[test]
fn a_snapshot_accounts_for_every_reserved_byte() {
    run(card(GIB).work(Work::UntilWaited), |rig| {
        let other = rig.cuda.create_stream().unwrap();
        let [idle, waiting] =
            [8 * MIB, 4 * MIB].map(|bytes| rig.cuda.alloc_async(bytes, OWN).unwrap());
        rig.allocate(1000);
        rig.cuda.synchronize(OWN).unwrap();
        let _held = rig.sim.hold(other, &[waiting]).unwrap();
        rig.cuda.free_async(waiting, other).unwrap();
        rig.free(idle);

        let parts = rig.device.snapshot().breakdown;
        assert_eq!(
            (parts.live, parts.rounding, parts.waiting),
            (1000, 24, 4 * MIB)
        );
        assert_eq!((parts.stranded, parts.idle), (2 * MIB - 1024, 8 * MIB));
        assert_eq!(parts.reserved, rig.sim.used_bytes(0));
    });
}

#[test]
fn a_diff_finds_what_leaked() {
    run(card(GIB), |rig| {
        with_label("weights", || rig.allocate(100 * MIB));
        let prompt = with_label("prompt", || rig.allocate(MIB));
        let before = rig.device.snapshot();
        rig.free(prompt);
        with_label("request", || {
            rig.free(with_label("scratch", || rig.allocate(50 * MIB)));
            with_label("history", || rig.allocate(4096));
        });
        let diff = rig.device.snapshot().since(&before);
        assert_eq!(labels(&diff.grown), [("request/history", 4096)]);
        assert_eq!(labels(&diff.shrunk), [("prompt", MIB)]);
    });
}

#[test]
fn measurements_nest_and_leave_the_peaks_alone() {
    run(card(GIB), |rig| {
        rig.free(rig.allocate(500 * MIB));
        rig.allocate(10 * MIB);
        let (inner, outer) = rig.device.measure(|| {
            rig.allocate(2 * MIB);
            rig.device.measure(|| rig.free(rig.allocate(30 * MIB))).1
        });
        assert_eq!(
            (inner.peak, inner.retained, inner.allocations),
            (30 * MIB, 0, 1)
        );
        assert_eq!(
            (outer.peak, outer.retained, outer.allocations),
            (32 * MIB, 2 << 20, 2)
        );
        assert_eq!(rig.device.stats().allocated.peak, 500 * MIB);
    });
}

#[test]
fn labels_stay_on_one_line_in_a_report() {
    run(card(GIB), |rig| {
        with_label("a\nb\x1b[2J", || rig.allocate(MIB));
        let text = format!("{}{}", rig.device.snapshot(), refused(rig, GIB));
        assert!(
            text.contains(r"a\nb\u{1b}[2J") && !text.contains('\x1b'),
            "{text}"
        );
    });
}

#[test]
fn pytorchs_keys_have_pytorchs_meanings() {
    run(card(GIB), |rig| {
        rig.free(rig.allocate(4 * MIB));
        rig.allocate(1000);
        let stats = rig.device.memory_stats();
        for (key, value) in [
            ("requested_bytes.all.current", 1000),
            ("allocated_bytes.all.current", 1024),
            ("allocated_bytes.all.peak", 4 * MIB),
            ("allocated_bytes.all.freed", 4 * MIB),
            ("allocation.all.current", 1),
            ("reserved_bytes.all.current", rig.sim.used_bytes(0)),
            ("segment.all.current", rig.sim.handles()),
        ] {
            assert_eq!(stats[key], value, "{key}");
        }
    });
}

#[test]
fn the_mode_follows_the_card_and_the_settings() {
    let has_mode = |mode| move |rig: &Rig| assert_eq!(rig.device.mode(), mode);
    run(card(GIB), has_mode(Mode::Defragmenting));
    run(
        card(GIB).quirk(Quirk::NoVirtualMemory),
        has_mode(Mode::Caching),
    );
    run_with(
        card(GIB),
        Config::default().enabled(false),
        has_mode(Mode::Off),
    );
}

#[test]
fn observing_leaves_allocation_to_the_driver_and_still_reports() {
    let config = Config::default().observe_only(true).limit(MIB);
    run_with(card(GIB), config, |rig| {
        assert_eq!(rig.device.mode(), Mode::Observing);
        with_label("weights", || rig.allocate(600 * MIB));
        let plain = with_label("plain", || rig.cuda.alloc(100 * MIB).unwrap());
        let ((), usage) = rig.device.measure(|| rig.free(rig.allocate(1000)));
        assert_eq!(usage.peak, 1024);

        let report = refused(rig, 500 * MIB);
        assert_eq!(
            labels(&report.owners),
            [("weights", 600 * MIB), ("plain", 100 * MIB)]
        );
        assert_eq!((report.cause, report.limit), (Cause::LiveBlocks, None));
        rig.cuda.free(plain).unwrap();

        let stats = rig.device.stats();
        assert_eq!(
            (
                stats.allocations,
                stats.frees,
                stats.failures,
                stats.reuse.hits
            ),
            (3, 2, 1, 0)
        );
        assert_eq!(
            (stats.requested.current, stats.requested.peak),
            (600 * MIB, 700 * MIB + 1000)
        );
        assert_eq!(
            (
                rig.sim.calls("cuMemAllocAsync"),
                rig.sim.calls("cuMemCreate")
            ),
            (3, 0)
        );
        assert!(rig.device.set_limit(None).is_err());
    });
}
