//! Measures one workload in this process.

use std::fs;
use std::hash::{DefaultHasher, Hash, Hasher};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use crate::workloads::Workload;

/// What the work cost, once its model was loaded.
#[derive(Serialize, Deserialize)]
pub struct Sample {
    /// Of all threads, in the program and in the kernel.
    pub seconds: f64,
    pub faults: u64,
    pub peak_resident: u64,
    /// Of every bit of every result.
    pub digest: u64,
    /// Blocks that came from tallow.
    pub pooled: u64,
}

pub fn take(workload: Workload) -> Result<Sample> {
    let work = workload.load()?;
    // Otherwise the peak would be that of loading, when the weights' file is mapped as well.
    fs::write("/proc/self/clear_refs", "5").context("cannot reset the peak of resident memory")?;
    let mut digest = DefaultHasher::new();
    let (seconds_before, faults_before) = usage();
    work(&mut |result| {
        for value in result.flatten_all()?.to_vec1::<f32>()? {
            ensure!(value.is_finite(), "the model gave {value}");
            value.to_bits().hash(&mut digest);
        }
        Ok(())
    })?;
    let (seconds, faults) = usage();
    Ok(Sample {
        seconds: seconds - seconds_before,
        faults: faults - faults_before,
        peak_resident: peak_resident()?,
        digest: digest.finish(),
        pooled: <tallow::Device>::cpu()?.stats().allocations,
    })
}

/// CPU seconds and page faults so far.
#[allow(unsafe_code)]
fn usage() -> (f64, u64) {
    // SAFETY: zeros are a valid `rusage`, and the call only fills it.
    let usage = unsafe {
        let mut usage: libc::rusage = std::mem::zeroed();
        assert_eq!(libc::getrusage(libc::RUSAGE_SELF, &mut usage), 0);
        usage
    };
    let seconds = |time: libc::timeval| time.tv_sec as f64 + time.tv_usec as f64 / 1e6;
    let faults = (usage.ru_minflt + usage.ru_majflt) as u64;
    (seconds(usage.ru_utime) + seconds(usage.ru_stime), faults)
}

fn peak_resident() -> Result<u64> {
    let status = fs::read_to_string("/proc/self/status")?;
    let line = status.lines().find_map(|line| line.strip_prefix("VmHWM:"));
    let kibibytes = line.and_then(|line| line.split_whitespace().next()?.parse::<u64>().ok());
    Ok(kibibytes.context("/proc/self/status does not give VmHWM")? << 10)
}
