//! Switching tallow on, and proving that it is in the path.

use crate::hook::runtime::{self, Reach, Runtime};
use crate::{Config, Error, report};

/// Makes tallow serve the program's GPU allocations from now on, with the settings of
/// `TALLOW_CONF`. Call it before any use of CUDA. Calling it again does nothing.
///
/// A program that links the driver, as candle does, also needs [`link!`](crate::link!).
///
/// # Errors
///
/// If a setting is wrong, there is no driver, the driver was opened too early, or the system is
/// not supported. Nothing has changed then.
pub fn install() -> Result<(), Error> {
    installed().map(drop)
}

/// [`install`] for the preload library, which is in front of the driver already.
#[doc(hidden)]
pub fn install_preloaded() -> Result<(), Error> {
    runtime::install(from_environment, report::start, Reach::AsItIs).map(drop)
}

/// Finds out whether the settings of `TALLOW_CONF` could be kept, without the driver.
#[doc(hidden)]
pub fn check_settings() -> Result<(), Error> {
    from_environment().map(drop)
}

pub(crate) fn installed() -> Result<&'static Runtime, Error> {
    runtime::install(from_environment, report::start, Reach::WithShim)
}

fn from_environment() -> Result<Config, Error> {
    checked(Config::default().with_environment()?)
}

/// Finds the mistakes before anything is installed.
fn checked(config: Config) -> Result<Config, Error> {
    if config.enabled {
        report::check(&config)?;
    }
    Ok(config)
}

impl Config {
    /// Like [`install`], with these settings where `TALLOW_CONF` is silent.
    ///
    /// # Errors
    ///
    /// As for [`install`], and if tallow is installed already with other settings.
    pub fn install(self) -> Result<(), Error> {
        let config = self.with_environment()?;
        let runtime = runtime::install(|| checked(config.clone()), report::start, Reach::WithShim)?;
        (runtime.config == config)
            .then_some(())
            .ok_or(Error::AlreadyInstalled)
    }
}

/// Installs tallow and proves that a framework's allocations and frees both come to it.
///
/// `allocate_and_free` must do just that through the program's own framework, while no other
/// thread allocates. Its result is passed on. If tallow is disabled there is nothing to prove.
///
/// ```no_run
/// # fn make_and_drop_a_tensor() -> Result<(), tallow::Error> { Ok(()) }
/// tallow::check(|| make_and_drop_a_tensor())??;
/// # Ok::<(), tallow::Error>(())
/// ```
///
/// # Errors
///
/// [`Error::NotHooked`] if `allocate_and_free` succeeded but either call missed tallow.
pub fn check<T, E>(
    allocate_and_free: impl FnOnce() -> Result<T, E>,
) -> Result<Result<T, E>, Error> {
    installed()?;
    let Some(runtime) = runtime::watching() else {
        return Ok(allocate_and_free());
    };
    let before = runtime.calls_seen();
    let result = allocate_and_free();
    let after = runtime.calls_seen();
    let missed = match (after.0 > before.0, after.1 > before.1) {
        _ if result.is_err() => return Ok(result),
        (true, true) => return Ok(result),
        (true, false) => "frees",
        (false, true) => "allocations",
        (false, false) => "allocations and frees",
    };
    Err(Error::NotHooked { missed })
}
