//! Labels, measurements and traces on the CPU. Their tables grow while the pool is locked.

use std::collections::HashMap;
use std::path::Path;
use std::{fs, thread};

use tallow::Error;

use crate::blocks::{Shelf, churn};
use crate::lifetimes::fork;
use crate::support::*;

#[test]
fn a_snapshot_names_the_owners_and_a_closure_can_be_measured() {
    alone(|| {
        let (cpu, before) = (cpu(), cpu().snapshot());
        let (_cache, usage) = cpu.measure(|| {
            drop(Block::filled(9 * MIB, 1));
            cpu.with_label("cache", || Block::filled(3 * MIB, 1).resized(4 * MIB, 1))
        });
        assert_eq!((usage.peak, usage.retained), (9 << 20, 4 << 20));
        let [owner] = &cpu.snapshot().since(&before).grown[..] else {
            panic!("{}", cpu.snapshot());
        };
        assert_eq!(
            (owner.label.as_deref(), owner.bytes),
            (Some("cache"), 4 << 20)
        );
    });
}

/// Runs `body` under `settings`, and returns the rows of its trace and its standard error.
fn traced(settings: &str, body: impl FnOnce()) -> Option<(Vec<Vec<String>>, String)> {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("trace.csv");
    let output = output_of(conf(&format!("trace:{},{settings}", file.display())), body)?;
    let errors = String::from_utf8(output.stderr).unwrap();
    assert!(output.status.success(), "{errors}");
    assert_eq!(fs::read_dir(&folder).unwrap().count(), 1);
    Some((rows(&file), errors))
}

fn rows(file: &Path) -> Vec<Vec<String>> {
    let text = fs::read_to_string(file).unwrap();
    let fields = |row: &str| row.split(',').map(str::to_owned).collect();
    text.lines().skip(2).map(fields).collect()
}

/// Checks that every block was allocated once and lay on pages, and returns the live ones' rows.
fn live_at_end(rows: &[Vec<String>]) -> Vec<&[String]> {
    let (mut live, mut reserved, mut allocated) = (HashMap::new(), 0, 0);
    let bytes = |row: &[String]| row[2].parse::<i64>().unwrap();
    for row in rows {
        assert_eq!(row[4], "255");
        match &*row[0] {
            "map" => reserved += bytes(row),
            "unmap" => reserved -= bytes(row),
            "f" => allocated -= bytes(live.remove(&row[1]).unwrap()),
            "a" => {
                assert!(live.insert(&row[1], &row[..]).is_none());
                allocated += bytes(row);
                assert!(allocated <= reserved, "{row:?}");
            }
            other => panic!("{other}"),
        }
    }
    live.into_values().collect()
}

#[test]
fn a_trace_is_whole_although_threads_race_and_a_child_exits() {
    let recorded = traced("live_at_exit:true,backtraces:true", || {
        let shelf = Shelf::default();
        thread::scope(|scope| {
            scope.spawn(|| churn(&shelf, 1, 200));
            churn(&shelf, 2, 200);
        });
        drop(shelf);
        std::mem::forget(tallow::with_label("leak", || Block::filled(5 * MIB, 1)));
        let child = || {
            cpu().measure(|| churn(&Shelf::default(), 3, 20));
            std::process::exit(0)
        };
        assert!(fork(child, || {}));
    });
    if let Some((rows, errors)) = recorded {
        let leaks = live_at_end(&rows)
            .into_iter()
            .filter(|row| row[10] == "leak");
        assert_eq!(leaks.map(|row| &row[2]).collect::<Vec<_>>(), ["5242880"]);
        assert_eq!(
            errors.matches("live on the CPU at exit").count(),
            1,
            "{errors}"
        );
    }
}

/// This program opens the CPU before `main`, while it has a block.
#[test]
fn a_trace_begins_with_what_was_there_already() {
    if let Some((rows, _)) = traced("", || {}) {
        assert_eq!(
            [&rows[0][0], &rows[1][0], &rows[1][2]],
            ["map", "a", "102400"]
        );
    }
}

#[test]
fn a_ring_that_outgrows_the_inner_allocators_share_stays_out_of_the_pool() {
    let recorded = traced("trace_ring:10000", || {
        let before = cpu().stats().allocations;
        for _ in 0..8000 {
            drop(Vec::<u8>::with_capacity(MIB));
        }
        tallow::write_trace().unwrap();
        assert_eq!(cpu().stats().allocations, before + 8000);
    });
    if let Some((rows, _)) = recorded {
        assert!(rows.len() > 10_000 && live_at_end(&rows).len() < 3);
    }
}

#[test]
fn a_trace_that_cannot_be_written_is_an_error_of_the_device() {
    let folder = tempfile::tempdir().unwrap();
    let settings = format!("trace:{}/absent/trace.csv", folder.path().display());
    alone_with(conf(&settings), || {
        assert!(matches!(<tallow::Device>::cpu(), Err(Error::Trace { .. })));
        assert!(Block::filled(MIB, 1).is_all(1));
    });
}
