//! Use at awkward moments: before `main`, at exit, across a fork, and from within a logger.

use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::{panic, thread};

use crate::blocks::{Shelf, churn};
use crate::support::*;

static POOLED_BEFORE_MAIN: AtomicUsize = AtomicUsize::new(0);

#[used]
#[unsafe(link_section = ".init_array")]
static BEFORE_MAIN: extern "C" fn() = {
    extern "C" fn run() {
        let _block = Block::filled(100 * KIB, 1);
        if let Ok(cpu) = <tallow::Device>::cpu() {
            POOLED_BEFORE_MAIN.store(cpu.stats().allocated.current as usize, SeqCst);
        }
    }
    run
};

#[test]
fn the_pool_serves_before_main() {
    alone(|| assert_eq!(POOLED_BEFORE_MAIN.load(SeqCst), 100 * KIB));
}

#[test]
fn the_pool_serves_while_a_thread_exits() {
    struct AtExit(Block);

    impl Drop for AtExit {
        fn drop(&mut self) {
            assert!(self.0.is_all(1) && Block::zeroed(9 * MIB, 8).is_all(0));
        }
    }

    /// The C library runs this after all of Rust's thread-local destructors.
    extern "C" fn last(_: *mut libc::c_void) {
        drop(AtExit(Block::filled(MIB, 1)));
    }

    thread_local!(static HELD: AtExit = AtExit(Block::filled(MIB, 1)));
    alone(|| {
        let before = cpu().stats();
        let exiting = thread::spawn(|| {
            HELD.with(|_| {});
            let mut key = 0;
            // SAFETY: the key is made before it is used, and its value is never read.
            unsafe {
                assert_eq!(libc::pthread_key_create(&mut key, Some(last)), 0);
                libc::pthread_setspecific(key, std::ptr::dangling());
            }
        });
        exiting.join().unwrap();
        let after = cpu().stats();
        assert_eq!(after.allocations, before.allocations + 4);
        assert_eq!(after.allocated.current, before.allocated.current);
    });
}

#[test]
fn the_pool_serves_while_a_panic_unwinds() {
    alone(|| {
        let before = allocated();
        let outcome = panic::catch_unwind(|| {
            let _block = Block::filled(MIB, 1);
            panic::resume_unwind(Box::new(()));
        });
        assert!(outcome.is_err());
        assert_eq!(allocated(), before);
    });
}

/// Runs `child` in a forked process, and `parent` meanwhile. Says whether `child` returned.
pub fn fork(child: impl FnOnce(), parent: impl FnOnce()) -> bool {
    // SAFETY: the child uses only the allocator, which is under test, and leaves by `_exit`.
    unsafe {
        let id = libc::fork();
        assert!(id >= 0);
        if id == 0 {
            die_if_stuck();
            libc::_exit(
                panic::catch_unwind(panic::AssertUnwindSafe(child))
                    .is_err()
                    .into(),
            );
        }
        parent();
        let mut status = 0;
        libc::waitpid(id, &mut status, 0) == id && status == 0
    }
}

#[test]
fn a_forked_child_shares_no_page_with_its_parent() {
    alone(|| {
        let kept = Mutex::new(checkerboard());
        let child = || {
            let mut kept = kept.lock().unwrap();
            assert!(kept.iter().all(|block| block.is_all(1)));
            kept.iter_mut().for_each(|block| block.fill(2));
            assert!(Block::filled(64 * MIB, 3).is_all(3));
            assert!(cpu().stats().reuse.pages_moved > 0);
            kept.clear();
            assert!(cpu().empty_cache().unwrap() >= 128 * MIB as u64);
        };
        let mut meanwhile = None;
        assert!(fork(child, || meanwhile = Some(Block::filled(64 * MIB, 4))));
        assert!(meanwhile.unwrap().is_all(4));
        assert!(kept.lock().unwrap().iter().all(|block| block.is_all(1)));
    });
}

#[test]
fn a_fork_amid_busy_threads_leaves_no_lock_held() {
    alone(|| {
        let is_done = AtomicBool::new(false);
        let chores: [fn(); 3] = [
            || drop(Vec::<u8>::with_capacity(40 * MIB)),
            || _ = cpu().stats(),
            || _ = cpu().empty_cache(),
        ];
        thread::scope(|scope| {
            for chore in chores {
                let is_done = &is_done;
                scope.spawn(move || {
                    while !is_done.load(SeqCst) {
                        chore();
                    }
                });
            }
            let child = |seed| {
                chores.iter().for_each(|chore| chore());
                churn(&Shelf::default(), seed, 2);
            };
            let all_ended = (1..=60).all(|seed| fork(|| child(seed), || {}));
            is_done.store(true, SeqCst);
            assert!(all_ended);
        });
    });
}

#[test]
fn a_logger_that_allocates_under_its_lock_is_not_called_again() {
    struct Hungry(Mutex<usize>);

    impl log::Log for Hungry {
        fn enabled(&self, _: &log::Metadata<'_>) -> bool {
            true
        }

        fn log(&self, _: &log::Record<'_>) {
            let mut lines = self.0.try_lock().expect("the logger was entered twice");
            // A hit, a miss, and one that the limit refuses.
            drop([100 * KIB, 8 * MIB, 64 * MIB].map(|size| Block::filled(size, 1)));
            *lines += 1;
        }

        fn flush(&self) {}
    }

    static LOGGER: Hungry = Hungry(Mutex::new(0));
    alone_with(conf("limit:16MiB"), || {
        log::set_logger(&LOGGER).unwrap();
        log::set_max_level(log::LevelFilter::Trace);
        log::info!("one line");
        assert_eq!((*LOGGER.0.lock().unwrap(), cpu().stats().failures), (1, 1));
    });
}

/// With this many blocks and pages, the pool's own tables are large enough to be pooled.
#[test]
fn large_bookkeeping_stays_out_of_the_pool() {
    alone(|| {
        let mut blocks = Vec::with_capacity(20_000);
        let before = cpu().stats().allocations;
        blocks.extend((0..20_000).map(|_| Vec::<u8>::with_capacity(64 * KIB)));
        assert!(INNER_BYTES.load(SeqCst) > 20_000 * 32);
        blocks.clear();
        assert!(cpu().empty_cache().unwrap() > 1000 * MIB as u64);
        assert_eq!(cpu().stats().allocations, before + 20_000);
    });
}

#[test]
fn fork_handlers_that_run_while_the_pool_is_locked_may_allocate_and_free() {
    static SPARE: Mutex<Option<Block>> = Mutex::new(None);

    /// Registered before the pool's, so it runs within them.
    extern "C" fn swap_spare() {
        let mut spare = SPARE.lock().unwrap();
        *spare = spare.take().map(|block| block.resized(3 * MIB, 1));
    }

    #[used]
    #[unsafe(link_section = ".init_array.00200")]
    static REGISTER: extern "C" fn() = {
        extern "C" fn register() {
            // SAFETY: the handler may run at any fork.
            unsafe { libc::pthread_atfork(Some(swap_spare), None, None) };
        }
        register
    };

    alone(|| {
        let before = allocated();
        *SPARE.lock().unwrap() = Some(Block::aligned(2 * MIB, 4096, 1));
        // The inner allocator has served the new block, and the old one has come back later.
        let check = || {
            assert_eq!(allocated(), before);
            let spare = SPARE.lock().unwrap().take().unwrap();
            assert!(spare.len() == 3 * MIB && spare.is_all(1));
            assert!(Block::zeroed(4 * MIB, 8).is_all(0));
        };
        assert!(fork(check, check));
    });
}
