//! Switching tallow on, and proving that it is in the path.

use crate::hook::entries::entry_points;
use crate::runtime::{self, Gpus, Runtime};
use crate::{Config, Error, inspect, report, shim};

/// Which calls an installation reaches.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Reach {
    /// Those that already come to the entry points.
    AsItIs,
    /// Also those through a driver that is opened later, at run time.
    WithShim,
}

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
pub fn install_preloaded() -> Result<(), Error> {
    install_with(from_environment, Reach::AsItIs).map(drop)
}

/// Finds out whether the settings of `TALLOW_CONF` could be kept, without the driver.
pub fn check_settings() -> Result<(), Error> {
    from_environment().map(drop)
}

pub(crate) fn installed() -> Result<&'static Gpus, Error> {
    install_with(from_environment, Reach::WithShim)
}

/// Only the first success does anything.
fn install_with(
    config: impl FnOnce() -> Result<Config, Error>,
    reach: Reach,
) -> Result<&'static Gpus, Error> {
    if let Some(gpus) = runtime::installed() {
        return Ok(gpus);
    }
    let (config, runtime) = (config()?, Runtime::open()?);
    if !config.enabled {
        log::info!("tallow is disabled: the driver allocates");
    } else if reach == Reach::WithShim {
        let outcome = shim::arm(entry_points())?;
        log::info!("tallow is installed ({outcome:?})");
    }
    let label_text = |label| report::Label(label).path();
    runtime.install(config, label_text, report::start, inspect::answer)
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
        let gpus = install_with(|| checked(config.clone()), Reach::WithShim)?;
        (*gpus.config() == config)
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
    let (Some(gpus), Ok(runtime)) = (runtime::enabled(), Runtime::get()) else {
        return Ok(allocate_and_free());
    };
    let calls_seen = || {
        let stats = gpus.cards().map(|card| card.stats(None));
        stats.fold(
            runtime.driver_blocks().counts(),
            |(allocations, frees), stats| (allocations + stats.allocations, frees + stats.frees),
        )
    };
    let before = calls_seen();
    let result = allocate_and_free();
    let after = calls_seen();
    let missed = match (after.0 > before.0, after.1 > before.1) {
        _ if result.is_err() => return Ok(result),
        (true, true) => return Ok(result),
        (true, false) => "frees",
        (false, true) => "allocations",
        (false, false) => "allocations and frees",
    };
    Err(Error::NotHooked { missed })
}
