//! A device's primary context.

#![allow(unsafe_code)]

use super::driver::{Driver, output, undo};
use super::gate::{Gate, Pass, Purpose};
use crate::backend::Outcome;

/// A hold on a device's primary context. tallow keeps none, so that the program can end it.
pub(super) struct Primary {
    driver: &'static Driver,
    device: i32,
    pub(super) context: usize,
    /// Keeps this hold from being left as the last.
    pass: Option<Pass<'static>>,
}

impl Primary {
    pub(super) fn retain(driver: &'static Driver, device: i32) -> Outcome<Self> {
        let pass = Some(Gate::of_primary(device)?.pass(Purpose::Calls)?);
        // SAFETY: the call writes only to its output.
        let context = output(|out| unsafe { driver.cuDevicePrimaryCtxRetain(out, device) })?;
        Ok(Self {
            driver,
            device,
            context,
            pass,
        })
    }

    /// Lets the program release its own holds meanwhile.
    pub(super) fn without_pass(mut self) -> Self {
        self.pass = None;
        self
    }

    /// Like [`Self::retain`], without starting the context.
    pub(super) fn if_active(driver: &'static Driver, device: i32) -> Outcome<Option<Self>> {
        let is_active = driver.primary_context_is_active(device)?;
        is_active.then(|| Self::retain(driver, device)).transpose()
    }
}

impl Drop for Primary {
    fn drop(&mut self) {
        // SAFETY: this undoes our own retain.
        undo(|| unsafe { self.driver.cuDevicePrimaryCtxRelease_v2(self.device) });
    }
}
