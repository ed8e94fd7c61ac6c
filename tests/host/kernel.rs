//! What the kernel is asked for, and what happens when it refuses.

use std::os::unix::process::CommandExt;
use std::process::Command;

use crate::support::*;

#[test]
fn a_freed_block_is_reused_without_faults() {
    alone(|| {
        drop(Block::filled(64 * MIB, 1));
        let before = faults();
        for size in [64, 10, 33, 64] {
            drop(Block::filled(size * MIB, 2));
        }
        assert!(faults() - before < 16);
    });
}

#[test]
fn idle_pages_are_moved_rather_than_faulted_anew() {
    alone(|| {
        let kept = checkerboard();
        let (resident, before) = (mapped("Rss"), cpu().stats());
        let mut large = Vec::<u8>::with_capacity(64 * MIB);
        // Were the pages dropped and replaced, the memory would come back only when touched.
        assert!(mapped("Rss") + MIB > resident);
        large.resize(64 * MIB, 2);
        let after = cpu().stats();
        let growth = (after.reserved.current - before.reserved.current) as usize;
        assert!(after.reuse.pages_moved > 0 && growth <= 20 * MIB, "{after}");
        assert!(mapped("Rss") <= resident + growth + MIB);
        assert!(kept.iter().all(|block| block.is_all(1)));
    });
}

#[test]
fn pages_ask_to_be_huge() {
    alone(|| {
        let block = Block::filled(8 * MIB, 1);
        assert!(block.address().is_multiple_of(2 * MIB));
        let maps = std::fs::read_to_string("/proc/self/smaps").unwrap();
        let holds_block = |line: &&str| {
            let range = line
                .split(' ')
                .next()
                .and_then(|range| range.split_once('-'));
            let number = |text| usize::from_str_radix(text, 16).unwrap();
            range.is_some_and(|(from, to)| (number(from)..number(to)).contains(&block.address()))
        };
        let mut lines = maps.lines().skip_while(|line| !holds_block(line));
        let flags = lines.find(|line| line.starts_with("VmFlags")).unwrap();
        let kernel_has_them = std::fs::exists("/sys/kernel/mm/transparent_hugepage").unwrap();
        assert_eq!(flags.contains(" hg"), kernel_has_them, "{flags}");
    });
}

#[test]
fn emptying_the_cache_gives_the_memory_back() {
    alone(|| {
        let resident = mapped("Rss");
        let kept = checkerboard();
        drop((Block::filled(64 * MIB, 2), kept));
        assert!(mapped("Rss") >= resident + 128 * MIB);
        assert!(cpu().empty_cache().unwrap() >= 128 * MIB as u64);
        assert!(mapped("Rss") < resident + 4 * MIB);
    });
}

/// Older kernels refuse to move a page that the program's own advice has split.
#[test]
fn pages_that_the_program_has_advised_on_still_serve() {
    alone(|| {
        let blocks: Vec<_> = (0..16).map(|_| Block::filled(8 * MIB, 1)).collect();
        for block in &blocks {
            let part = block[64 * KIB..].as_ptr().cast_mut().cast();
            // SAFETY: the advice changes no contents.
            let status = unsafe { libc::madvise(part, 64 * KIB, libc::MADV_DONTDUMP) };
            assert_eq!(status, 0);
        }
        let kept: Vec<_> = blocks.into_iter().step_by(2).collect();
        assert!(Block::zeroed(64 * MIB, 8).is_all(0));
        assert!(kept.iter().all(|block| block.is_all(1)));
    });
}

fn set_limit(resource: libc::c_int, bytes: u64) {
    let limit = libc::rlimit {
        rlim_cur: bytes,
        rlim_max: libc::RLIM_INFINITY,
    };
    // SAFETY: the call only reads `limit`.
    assert_eq!(unsafe { libc::setrlimit(resource as _, &limit) }, 0);
}

#[test]
fn a_kernel_that_refuses_to_move_or_map_loses_no_block() {
    alone(|| {
        let kept = checkerboard();
        let mut large = Vec::<u8>::new();
        set_limit(libc::RLIMIT_DATA as _, 160 * MIB as u64);
        assert!(large.try_reserve_exact(200 * MIB).is_err());
        set_limit(libc::RLIMIT_DATA as _, libc::RLIM_INFINITY);

        let later: Vec<_> = [8, 8, 100].map(|size| Block::zeroed(size * MIB, 8)).into();
        assert!(later.iter().all(|block| block.is_all(0)));
        assert!(kept.iter().all(|block| block.is_all(1)));
        drop((later, kept));
        cpu().empty_cache().unwrap();
        assert!(mapped("Rss") < 32 * MIB);
    });
}

#[test]
fn a_process_with_few_addresses_keeps_them() {
    let limited = |command: &mut Command| {
        let limit = || {
            set_limit(libc::RLIMIT_AS as _, 1 << 40);
            Ok(())
        };
        // SAFETY: one system call, which may be made after a fork.
        unsafe { command.pre_exec(limit) };
    };
    alone_with(limited, || {
        assert!(!cpu().is_managed());
        assert!(Block::filled(8 * MIB, 1).resized(9 * MIB, 1).is_all(1));
    });
}
