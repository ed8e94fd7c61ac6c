//! A library for Python to load.

mod work;

tallow::link!();

/// Whether the work was done, on tallow.
#[unsafe(no_mangle)]
extern "C" fn extension_work() -> bool {
    work::work()
        .inspect_err(|error| eprintln!("{error}"))
        .is_ok()
}
