//! What the small, frequent calls cost.

use std::time::Duration;

use tallow_sim::cuda::{CaptureMode, Stream};
use tallow_sim::{Code, MIB};

use super::{median, table, timed};
use crate::Result;
use crate::lab::{Lab, PAGE};

const OWN: Stream = Stream::PER_THREAD;
/// Long enough to hide the cost of reading the clock.
const BATCH: u32 = 200;

pub fn costs(lab: &Lab) -> Result<()> {
    table(
        "Median of 15 batches of 200 calls:",
        &["Call", "Nanoseconds"],
    );
    let (event, stream, kernel) = (
        lab.create_event()?,
        lab.create_stream()?,
        lab.spin_kernel()?,
    );
    let launch = |stream| lab.spin(kernel, Duration::ZERO, stream);
    lab.set_pool_attribute(lab.default_pool(0)?, 4, u64::MAX)?;

    row(lab, "current context", || lab.current())?;
    row(lab, "push and pop a context", || {
        lab.push_current(lab.context)
            .and_then(|()| lab.pop_current())
    })?;
    row(lab, "swap the capture mode and back", || {
        lab.exchange_capture_mode(lab.exchange_capture_mode(CaptureMode::Relaxed)?)
    })?;
    row(lab, "capture status", || lab.capture_status(OWN))?;
    row(lab, "create and destroy an event", || {
        lab.destroy_event(lab.create_event()?)
    })?;
    row(lab, "record an event", || lab.record(event, OWN))?;
    row(lab, "query a finished event", || lab.query_event(event))?;
    row(lab, "wait for a finished event on a stream", || {
        lab.wait_event(stream, event)
    })?;
    row(lab, "launch", || launch(OWN))?;
    row(lab, "launch, then record an event", || {
        launch(OWN).and_then(|()| lab.record(event, OWN))
    })?;
    if lab.version()? >= 12050 {
        let record_context = || lab.record_context(lab.context, event);
        row(lab, "record a context's event", record_context)?;
        row(lab, "launch, then record a context's event", || {
            launch(OWN).and_then(|()| record_context())
        })?;
        (0..32).try_for_each(|_| launch(lab.create_stream()?))?;
        row(lab, "the same with 32 more streams", || {
            launch(OWN).and_then(|()| record_context())
        })?;
    }
    for (name, bytes) in [("512 bytes", 512), ("8 MiB", 8 * MIB)] {
        let name = format!("warm async allocation and free of {name}");
        row(lab, &name, || {
            lab.free_async(lab.alloc_async(bytes, OWN)?, OWN)
        })?;
    }
    row(lab, "memory info", || lab.memory_info())?;

    let bytes = 8 * lab.memory_info()?.1.next_multiple_of(PAGE);
    let (time, address) = timed(|| lab.reserve(bytes))?;
    lab.unreserve(address, bytes)?;
    println!("\nReserving 8 times the card took {time:.0} microseconds.");
    Ok(())
}

fn row<T>(lab: &Lab, name: &str, call: impl Fn() -> std::result::Result<T, Code>) -> Result<()> {
    let batch = |_| (0..BATCH).try_for_each(|_| call().map(drop));
    let nanoseconds = median(0..15, batch)? * 1e3 / f64::from(BATCH);
    lab.synchronize_context()?;
    println!("| {name} | {nanoseconds:.0} |");
    Ok(())
}
