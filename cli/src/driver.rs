//! The driver as this program uses it itself: with tallow in front, as in a user's program.

// The hook's entry points are C functions, and the settings come through the environment.
#![allow(unsafe_code)]

use std::env;
use std::ffi::CStr;

use tallow::{Config, ConfigError};
use tallow_sim::cuda::Cuda;

const SETTINGS: &str = "TALLOW_CONF";

/// Settings that ask for reports on the user's own program. Obeyed here, `trace` would overwrite
/// that program's recording.
pub const REPORT_SETTINGS: [&str; 4] = ["trace", "trace_ring", "backtraces", "live_at_exit"];

fn text() -> String {
    env::var_os(SETTINGS)
        .unwrap_or_default()
        .to_string_lossy()
        .into_owned()
}

/// The user's settings, once they are known to be valid.
pub fn settings() -> Result<String, ConfigError> {
    text().parse::<Config>().map(|_| text())
}

/// Takes `keys` out of this process's settings. It must be called before any thread starts.
pub fn ignore_settings(keys: &[&str]) {
    let is_kept =
        |setting: &&str| !keys.contains(&setting.split(':').next().unwrap_or_default().trim());
    let kept = text()
        .split(',')
        .filter(is_kept)
        .collect::<Vec<_>>()
        .join(",");
    // SAFETY: there is no other thread to read the environment.
    unsafe { env::set_var(SETTINGS, kept) };
}

/// Sends the calls that tallow takes over to tallow.
pub fn hooked(cuda: Cuda) -> Cuda {
    let entry_point = |name: &CStr| {
        let entry = tallow::__private::entry_points()
            .iter()
            .find(|(known, _)| *known == name);
        entry.map(|&(_, address)| address)
    };
    // SAFETY: each entry point has the signature of the driver's function of that name.
    unsafe { cuda.through(entry_point) }
}
