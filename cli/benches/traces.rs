//! Times the commands on long traces, and fails if one is past its target.
//!
//! ```sh
//! cargo bench -p tallow-cli --bench traces
//! ```

use std::fs::File;
use std::io::{BufWriter, Write};
use std::path::Path;
use std::process::{Command, ExitCode, Stdio};
use std::time::Instant;

use anyhow::{Result, ensure};
use tallow::Bytes;

const MAX_SECONDS: f64 = 10.0;
const MAX_BYTES: u64 = 1 << 30;

/// Like a model's run: 1,000 weights that stay, then steps of 1,000 short-lived blocks of 512 bytes
/// to 16 MiB, of which up to 64 are live at once.
fn write_trace(path: &Path, ops: u64) -> Result<()> {
    const WEIGHTS: u64 = 1000;
    let mut file = BufWriter::new(File::create(path)?);
    writeln!(file, "op,id,bytes,stream")?;
    for id in 0..WEIGHTS {
        writeln!(file, "a,{id},{},0", 8 << 20)?;
    }
    let mut random = fastrand::Rng::with_seed(0);
    let mut live = Vec::new();
    for id in WEIGHTS..(ops + WEIGHTS) / 2 {
        if id % 1000 == 0 {
            random.seed(id / 1000 % 8);
            live.drain(..)
                .try_for_each(|id| writeln!(file, "f,{id},,0"))?;
            writeln!(file, "s,,,0")?;
        }
        writeln!(file, "a,{id},{},0", random.u64(1..=8) << random.u32(9..=21))?;
        live.push(id);
        if live.len() == 64 {
            writeln!(file, "f,{},,0", live.swap_remove(random.usize(..64)))?;
        }
    }
    live.drain(..)
        .try_for_each(|id| writeln!(file, "f,{id},,0"))?;
    Ok(file.flush()?)
}

/// The processor seconds of all finished descendants, and the most memory that one of them had.
#[allow(unsafe_code)]
fn children() -> (f64, u64) {
    // SAFETY: zeros are a valid `rusage`, and the call only writes to it.
    let usage = unsafe {
        let mut usage: libc::rusage = std::mem::zeroed();
        libc::getrusage(libc::RUSAGE_CHILDREN, &mut usage);
        usage
    };
    let seconds = |time: libc::timeval| time.tv_sec as f64 + time.tv_usec as f64 / 1e6;
    (
        seconds(usage.ru_utime) + seconds(usage.ru_stime),
        usage.ru_maxrss as u64 * 1024,
    )
}

fn main() -> Result<ExitCode> {
    let folder = tempfile::tempdir()?;
    let mut is_on_target = true;
    println!(
        "{:<8}{:>12}{:>12}{:>10}{:>14}",
        "command", "operations", "processor", "clock", "memory"
    );
    // In order of memory, which the system only reports as the most so far.
    for (ops, arguments) in [
        (1_000_000, &["report", "-o", "page.html"][..]),
        (10_000_000, &["replay"]),
    ] {
        write_trace(&folder.path().join("trace.csv"), ops)?;
        let mut command = Command::new(env!("CARGO_BIN_EXE_tallow"));
        command
            .args(arguments)
            .arg("trace.csv")
            .current_dir(&folder)
            .stdout(Stdio::null());
        let (start, (before, _)) = (Instant::now(), children());
        ensure!(command.status()?.success(), "{command:?} failed");
        let (clock, (after, memory)) = (start.elapsed().as_secs_f64(), children());
        let processor = after - before;
        println!(
            "{:<8}{ops:>12}{processor:>10.1} s{clock:>8.1} s{:>14}",
            arguments[0],
            Bytes(memory)
        );
        is_on_target &= processor < MAX_SECONDS && memory < MAX_BYTES;
    }
    Ok(if is_on_target {
        ExitCode::SUCCESS
    } else {
        ExitCode::FAILURE
    })
}
