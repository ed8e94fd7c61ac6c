//! Stops a program whose settings cannot be kept. It would otherwise run without its limit.

#![allow(unsafe_code)]

use std::io::Write;

use tallow::__private::shim;
use tallow::Error;

/// As for any other mistake on `tallow`'s command line.
const EXIT_STATUS: i32 = 2;

pub fn refuse(error: &Error) -> ! {
    let _ = writeln!(std::io::stderr(), "tallow: cannot start: {error}");
    // SAFETY: it only ends the process. Exit handlers are skipped, since they may call CUDA again.
    unsafe { libc::_exit(EXIT_STATUS) }
}

#[used]
#[unsafe(link_section = ".init_array")]
static BEFORE_MAIN: extern "C" fn() = check_before_main;

/// Checks a program that links the driver and was given this library in `LD_PRELOAD` by hand.
///
/// `tallow run` has checked for itself. The tools that its program starts are left alone: they may
/// be in a folder where the trace's path means nothing, and never use a GPU.
extern "C" fn check_before_main() {
    let _ = std::panic::catch_unwind(|| {
        let preloaded = std::env::var_os("LD_PRELOAD").unwrap_or_default();
        let is_preloaded = preloaded
            .to_string_lossy()
            .contains(env!("CARGO_CRATE_NAME"));
        if is_preloaded
            && shim::is_driver_loaded_directly()
            && let Err(error) = tallow::__private::check_settings()
        {
            refuse(&error);
        }
    });
}
