//! The machine's cards, for the commands that look at them.

use tallow::{Device, Error};

use crate::driver;
use crate::output::{Output, Status};

pub fn all() -> Result<Vec<Device>, Error> {
    driver::ignore_settings(&driver::REPORT_SETTINGS);
    (0..tallow::device_count()?).map(tallow::device).collect()
}

/// Ends a command: with bad input if the user chose wrongly, and else with a failed check.
pub fn fail(error: Error, output: &Output) -> anyhow::Result<Status> {
    if let Error::Config(_) | Error::NotManaged(_) | Error::NoDevice { count: 1.., .. } = error {
        return Err(error.into());
    }
    output.error(&error.into());
    Ok(Status::Failed)
}
