//! The simulated card of a worker, with tallow in front of it.

use std::time::Duration;

use anyhow::Result;
use tallow_sim::cuda::Cuda;
use tallow_sim::{Settings, Sim, Work};

use super::Job;
use crate::driver;

#[derive(Clone, Copy)]
pub struct Card {
    pub sim: Sim,
    /// The driver as a program that links tallow sees it.
    pub cuda: Cuda,
}

impl Card {
    /// Loads the driver and installs tallow, which can be done once in a process.
    pub fn open(job: &Job) -> Result<Self> {
        driver::ignore_settings(&driver::REPORT_SETTINGS);
        driver::ignore_settings(&["observe_only", "background"]);
        let settings = Settings::new()
            .cards([job.capacity])
            .contents(false)
            .watch_blocks(job.holds_work)
            .work(if job.holds_work {
                Work::UntilWaited
            } else {
                Work::Immediate
            });
        let sim = Sim::load(&settings)?;
        // Or the figures of a long replay would depend on the clock.
        let config = tallow::Config::default().background(false);
        job.recording
            .iter()
            .fold(config, tallow::Config::trace)
            .install()?;
        let cuda = driver::hooked(sim.cuda());
        cuda.bind(0)?;
        Ok(Self { sim, cuda })
    }
}

/// The processor time that this thread has used, which other programs do not disturb.
#[allow(unsafe_code)]
pub fn thread_time() -> Duration {
    let mut time = libc::timespec {
        tv_sec: 0,
        tv_nsec: 0,
    };
    // SAFETY: `time` is valid for writing.
    unsafe { libc::clock_gettime(libc::CLOCK_THREAD_CPUTIME_ID, &mut time) };
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}
