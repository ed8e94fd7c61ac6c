//! Contexts, resets, fork and exit.
#![allow(unsafe_code)]

use tallow_sim::cuda::Context;

use super::*;

#[test]
fn calls_need_a_start_and_then_a_context() {
    isolated(settings(), |sim| {
        let cuda = sim.cuda();
        assert_eq!(cuda.current(), Err(Code::NOT_INITIALIZED));
        cuda.init().unwrap();
        assert_eq!(cuda.current(), Ok(Context::default()));
        let results = [cuda.alloc(1), cuda.alloc_async(1, OWN), cuda.reserve(PAGE)];
        assert_eq!(results, [Err(Code::INVALID_CONTEXT); 3]);
        assert_eq!(cuda.retain_primary(2), Err(Code::INVALID_DEVICE));
    });
    isolated(settings().cards([]), |sim| {
        assert_eq!(sim.cuda().init(), Err(Code::NO_DEVICE))
    });
}

#[test]
fn each_thread_has_a_stack_of_contexts() {
    on_card(|_, cuda| {
        let (first, second) = (cuda.current().unwrap(), cuda.retain_primary(1).unwrap());
        cuda.push_current(second).unwrap();
        assert_eq!(
            (cuda.pop_current(), cuda.pop_current()),
            (Ok(second), Ok(first))
        );
        assert_eq!(cuda.pop_current(), Err(Code::INVALID_CONTEXT));
    });
}

#[test]
fn the_last_release_or_a_reset_ends_all_but_pages_and_pools() {
    for end in [Cuda::release_primary, Cuda::reset_primary] {
        on_card(|sim, cuda| {
            let context = cuda.current().unwrap();
            let id = cuda.context_id(context).unwrap();
            let (stream, event) = (cuda.create_stream().unwrap(), cuda.create_event().unwrap());
            let (plain, pooled) = (cuda.alloc(PAGE).unwrap(), cuda.alloc_async(1, OWN).unwrap());
            let (mapped, _) = mapped_page(cuda);

            end(&cuda, 0).unwrap();
            assert_eq!(cuda.alloc(1), Err(Code::CONTEXT_IS_DESTROYED));
            assert_eq!(cuda.bind(0), Ok(context));
            assert_ne!(cuda.context_id(context), Ok(id));
            assert_eq!(
                [plain, pooled, mapped].map(|at| sim.is_mapped(at)),
                [false, true, true]
            );
            assert!(cuda.query_event(event).is_err() && cuda.query_stream(stream).is_err());
            broke(sim, &[Rule::StaleHandle; 2]);
            cuda.free_async(pooled, OWN).unwrap();
        });
    }
}

#[test]
fn every_call_fails_in_a_child_of_fork() {
    on_card(|_, cuda| {
        let mut status = -1;
        // SAFETY: the child only calls the driver, which takes no lock there, and then exits.
        unsafe {
            let child = libc::fork();
            if child == 0 {
                let results = [cuda.init(), cuda.current().map(drop), cuda.free(0)];
                libc::_exit((results != [Err(Code::NOT_INITIALIZED); 3]).into());
            }
            libc::waitpid(child, &mut status, 0);
        }
        assert_eq!((status, cuda.init()), (0, Ok(())));
    });
}

#[test]
fn every_call_fails_after_exit() {
    extern "C" fn late() {
        if Cuda::open().unwrap().current() != Err(Code::DEINITIALIZED) {
            std::process::abort();
        }
    }
    isolated(settings(), |sim| {
        // SAFETY: the handler only calls the driver. It runs after the driver's own.
        unsafe { libc::atexit(late) };
        sim.cuda().bind(0).unwrap();
    });
    on_card(|sim, cuda| {
        sim.shut_down();
        assert_eq!(
            [cuda.current().map(drop), cuda.free(0)],
            [Err(Code::DEINITIALIZED); 2]
        );
    });
}

#[test]
fn cards_without_peer_access_can_only_copy() {
    bound(settings().quirk(Quirk::NoPeerAccess), |_, cuda| {
        let ((mapped, _), plain) = (mapped_page(cuda), cuda.alloc(512).unwrap());
        assert_eq!(cuda.can_access_peer(0, 1), Ok(0));
        assert_eq!(
            cuda.runtime_enable_peer(1),
            Err(Code::PEER_ACCESS_UNSUPPORTED)
        );
        assert_eq!(cuda.set_access(mapped, PAGE, 1), Err(Code::INVALID_DEVICE));
        let pool = cuda.default_pool(0).unwrap();
        assert_eq!(cuda.set_pool_access(pool, 1), Err(Code::INVALID_DEVICE));
        cuda.bind(1).unwrap();
        cuda.copy(cuda.alloc(512).unwrap(), plain, 512, OWN)
            .unwrap();
    });
}

#[test]
fn old_versions_find_the_unsuffixed_functions() {
    on_card(|_, cuda| {
        for (old, new) in [
            (c"cuDevicePrimaryCtxReset", c"cuDevicePrimaryCtxReset_v2"),
            (
                c"cuDevicePrimaryCtxRelease",
                c"cuDevicePrimaryCtxRelease_v2",
            ),
            (c"cuGraphInstantiate", c"cuGraphInstantiate_v2"),
        ] {
            assert_eq!(cuda.find_function(old, 10000, 0).ok(), cuda.symbol(old));
            assert_eq!(cuda.find_function(old, 11000, 0).ok(), cuda.symbol(new));
        }
    });
}
