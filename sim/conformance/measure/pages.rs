//! What the calls of virtual memory management cost.

use std::time::Duration;

use tallow_sim::cuda::{Location, PageProperties, Stream};
use tallow_sim::{Code, GIB, MIB};

use super::{median, table, timed};
use crate::Result;
use crate::lab::{Lab, PAGE};

pub fn costs(lab: &Lab) -> Result<()> {
    let columns = [
        "Page",
        "create",
        "map",
        "set-access",
        "second set-access",
        "unmap",
        "release",
    ];
    table("Median microseconds a call, on an idle card:", &columns);
    let on_card = [2, 8, 32, 64, 256, 1024].map(|mib| (mib, Location::card(0), ""));
    let host = Location {
        kind: Location::HOST_NUMA,
        id: 0,
    };
    let on_host = [2, 64].map(|mib| (mib, host, " on the host"));
    let has_host_pages = lab.attribute(141, 0) == Ok(1);
    for (mib, location, place) in on_card
        .into_iter()
        .chain(on_host.into_iter().filter(|_| has_host_pages))
    {
        let bytes = mib * MIB;
        let count = (lab.memory_info()?.0 / 2 / bytes).clamp(1, 31);
        let base = lab.reserve(2 * count * bytes)?;
        let addresses = || (0..count).map(|index| base + index * bytes);
        let aliases = || addresses().map(|address| address + count * bytes);

        let mut pages = Vec::new();
        let properties = PageProperties::at(location);
        let create = median(0..count, |_| {
            lab.create_with(bytes, properties, 0)
                .map(|page| pages.push(page))
        })?;
        let map = median(addresses().zip(&pages), |(at, &page)| {
            lab.map(at, bytes, page)
        })?;
        let access = median(addresses(), |at| lab.set_access(at, bytes, 0))?;
        aliases()
            .zip(&pages)
            .try_for_each(|(at, &page)| lab.map(at, bytes, page))?;
        let again = median(aliases(), |at| lab.set_access(at, bytes, 0))?;
        let unmap = median(addresses().chain(aliases()), |at| lab.unmap(at, bytes))?;
        let release = median(pages, |page| lab.release(page))?;
        lab.unreserve(base, 2 * count * bytes)?;
        println!(
            "| {mib} MiB{place} | {create:.1} | {map:.1} | {access:.1} | {again:.1} \
             | {unmap:.1} | {release:.1} |"
        );
    }
    Ok(())
}

pub fn ranges(lab: &Lab) -> Result<()> {
    table(
        "Microseconds for each 2 MiB page, in one call over many:",
        &["Pages", "set-access", "unmap"],
    );
    for count in [1, 16, 512] {
        let (address, pages) = lab.mapped(count)?;
        let second = address + count * PAGE;
        (0..)
            .zip(&pages)
            .try_for_each(|(index, &page)| lab.map(second + index * PAGE, PAGE, page))?;
        let access = timed(|| lab.set_access(second, count * PAGE, 0))?.0 / count as f64;
        let unmap = timed(|| lab.unmap(address, 2 * count * PAGE))?.0 / (2 * count) as f64;
        pages.into_iter().try_for_each(|page| lab.release(page))?;
        println!("| {count} | {access:.1} | {unmap:.1} |");
    }
    Ok(())
}

pub fn stalls(lab: &Lab) -> Result<()> {
    table(
        "Beside a 300 ms kernel that touches other memory:",
        &["Call", "Microseconds", "Waited for the kernel"],
    );
    let stream = lab.create_stream()?;
    let bytes = 32 * MIB;
    let address = beside(lab, stream, "reserve", || lab.reserve(GIB))?;
    let page = beside(lab, stream, "create", || lab.create(bytes, 0))?;
    beside(lab, stream, "map", || lab.map(address, bytes, page))?;
    beside(lab, stream, "set-access", || {
        lab.set_access(address, bytes, 0)
    })?;
    lab.fill(address, 0, bytes, stream)?;
    lab.map(address + bytes, bytes, page)?;
    beside(lab, stream, "set-access at a second address", || {
        lab.set_access(address + bytes, bytes, 0)
    })?;
    beside(lab, stream, "unmap of one of two addresses", || {
        lab.unmap(address, bytes)
    })?;
    beside(lab, stream, "unmap of the last address", || {
        lab.unmap(address + bytes, bytes)
    })?;
    beside(lab, stream, "release", || lab.release(page))?;
    beside(lab, stream, "freeing the addresses", || {
        lab.unreserve(address, GIB)
    })?;
    let plain = beside(lab, stream, "plain allocation", || lab.alloc(bytes))?;
    beside(lab, stream, "plain free", || lab.free(plain))?;
    beside(lab, stream, "memory info", || lab.memory_info())?;
    Ok(())
}

/// Makes `call` while a kernel runs on `stream`, and prints its row.
fn beside<T>(
    lab: &Lab,
    stream: Stream,
    name: &str,
    call: impl FnOnce() -> std::result::Result<T, Code>,
) -> Result<T> {
    const KERNEL: Duration = Duration::from_millis(300);
    lab.occupy_for(KERNEL, stream)?;
    std::thread::sleep(KERNEL / 20);
    let (time, value) = timed(call)?;
    let waited = if time > KERNEL.as_micros() as f64 / 2.0 {
        "yes"
    } else {
        "no"
    };
    println!("| {name} | {time:.0} | {waited} |");
    lab.synchronize(stream)?;
    Ok(value)
}
