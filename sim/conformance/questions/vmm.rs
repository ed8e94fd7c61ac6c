//! Virtual memory management.

use tallow_sim::MIB;
use tallow_sim::cuda::{Location, PageProperties};

use super::{Answer, OWN, Question, code, fact, says};
use crate::lab::{Lab, PAGE};

/// Whether a page with these properties can be made, and the card can then keep bytes in it.
fn usable(lab: &Lab, properties: PageProperties) -> Answer {
    let address = lab.reserve(PAGE)?;
    let kept = lab.create_with(PAGE, properties, 0).and_then(|page| {
        lab.map(address, PAGE, page)?;
        lab.set_access(address, PAGE, 0)?;
        lab.write(address, &[7], OWN)?;
        lab.read(address, 1, OWN)
    });
    says([kept.map_or_else(|error| code::<()>(Err(error)), |bytes| fact(bytes == [7]))])
}

fn at(kind: u32) -> PageProperties {
    PageProperties::at(Location { kind, id: 0 })
}

pub const QUESTIONS: &[Question] =
    &[
        ("The granularity in MiB", |lab| {
            says([(lab.granularity(0)? / MIB).to_string()])
        }),
        (
            "Reserve: 0 bytes; 100 bytes; 4 KiB; alignment 3; flags 1",
            |lab| {
                let requests = [
                    (0, 0, 0),
                    (100, 0, 0),
                    (4096, 0, 0),
                    (PAGE, 3, 0),
                    (PAGE, 0, 1),
                ];
                says(requests.map(|(bytes, alignment, flags)| {
                    code(lab.reserve_with(bytes, alignment, 0, flags))
                }))
            },
        ),
        ("Reserve: 8 times the card; 8 TiB; 1 EiB", |lab| {
            says(
                [
                    8 * lab.memory_info()?.1.next_multiple_of(PAGE),
                    8 << 40,
                    1 << 60,
                ]
                .map(|bytes| code(lab.reserve(bytes))),
            )
        }),
        ("Freeing half a reservation", |lab| {
            says([code(lab.unreserve(lab.reserve(2 * PAGE)?, PAGE))])
        }),
        ("Freeing a reservation that has a mapping", |lab| {
            says([code(lab.unreserve(lab.mapped(1)?.0, 2 * PAGE))])
        }),
        (
            "Create: 0 bytes; half the granularity; flags 1; twice the card",
            |lab| {
                let requests = [
                    (0, 0),
                    (MIB, 0),
                    (PAGE, 1),
                    (2 * lab.memory_info()?.1.next_multiple_of(PAGE), 0),
                ];
                says(requests.map(|(bytes, flags)| {
                    code(lab.create_with(bytes, at(Location::DEVICE), flags))
                }))
            },
        ),
        (
            "Map: with an offset; half the page; more than the page",
            |lab| {
                let (address, page) = (lab.reserve(16 * PAGE)?, lab.create(2 * PAGE, 0)?);
                let offset = lab.map_from(address, PAGE, PAGE, page);
                let half = lab.map(address + 4 * PAGE, PAGE, page);
                says([offset, half, lab.map(address + 8 * PAGE, 4 * PAGE, page)].map(code))
            },
        ),
        (
            "Map: unaligned; over a mapping; outside any reservation",
            |lab| {
                let (address, pages) = lab.mapped(2)?;
                let places = [address + 2 * PAGE + 4096, address, PAGE];
                says(places.map(|place| code(lab.map(place, PAGE, pages[0]))))
            },
        ),
        (
            "A large page maps at any multiple of the granularity",
            |lab| {
                let (address, page) = (lab.reserve(64 * PAGE)? + PAGE, lab.create(32 * PAGE, 0)?);
                says([code(
                    lab.map(address, 32 * PAGE, page)
                        .and_then(|()| lab.set_access(address, 32 * PAGE, 0)),
                )])
            },
        ),
        (
            "A second address that may only be read: granting; its access; it shows the page",
            |lab| {
                let (address, pages) = lab.mapped(1)?;
                let alias = address + PAGE;
                lab.map(alias, PAGE, pages[0])?;
                let granted = code(lab.set_read_access(alias, PAGE, 0));
                lab.write(address, &[7], OWN)?;
                let access = lab.access(alias, 0)?.to_string();
                says([granted, access, fact(lab.read(alias, 1, OWN)? == [7])])
            },
        ),
        ("Set-access: over two mappings; over a hole", |lab| {
            let (address, _) = lab.mapped(2)?;
            says([2, 3].map(|pages| code(lab.set_access(address, pages * PAGE, 0))))
        }),
        ("Half a mapping: set-access; unmap", |lab| {
            let address = lab.reserve(2 * PAGE)?;
            lab.map(address, 2 * PAGE, lab.create(2 * PAGE, 0)?)?;
            says([
                code(lab.set_access(address, PAGE, 0)),
                code(lab.unmap(address, PAGE)),
            ])
        }),
        ("Unmap: two mappings; the same again", |lab| {
            let (address, _) = lab.mapped(2)?;
            says([(); 2].map(|()| code(lab.unmap(address, 2 * PAGE))))
        }),
        ("Unmap over a hole", |lab| {
            let (address, _) = lab.mapped(3)?;
            lab.unmap(address + PAGE, PAGE)?;
            says([code(lab.unmap(address, 3 * PAGE))])
        }),
        ("A page that is mapped again starts with no access", |lab| {
            let (address, pages) = lab.mapped(1)?;
            lab.map(address + PAGE, PAGE, pages[0])?;
            says([fact(lab.access(address + PAGE, 0)? == 0)])
        }),
        (
            "One page at 64 addresses shows the same bytes at each",
            |lab| {
                let (address, page) = (lab.reserve(64 * PAGE)?, lab.create(PAGE, 0)?);
                (0..64).try_for_each(|index| lab.map(address + index * PAGE, PAGE, page))?;
                lab.set_access(address, 64 * PAGE, 0)?;
                let mut agrees = true;
                for index in 0..63 {
                    lab.fill(address + index * PAGE, index as u8, PAGE, OWN)?;
                    agrees &= lab.read(address + (index + 2) * PAGE - 1, 1, OWN)? == [index as u8];
                }
                says([fact(agrees)])
            },
        ),
        (
            "Copies and memsets cross from one mapping to the next",
            |lab| {
                let (address, _) = lab.mapped(3)?;
                lab.fill(address + PAGE - 4, 7, 8, OWN)?;
                lab.write(address + PAGE - 1, &[1, 2], OWN)?;
                lab.copy(address + 2 * PAGE - 1, address + PAGE - 2, 4, OWN)?;
                says([fact(
                    lab.read(address + 2 * PAGE - 1, 4, OWN)? == [7, 1, 2, 7],
                )])
            },
        ),
        ("A page that is released while mapped stays usable", |lab| {
            let (address, pages) = lab.mapped(1)?;
            lab.release(pages[0])?;
            lab.fill(address, 7, 1, OWN)?;
            says([fact(lab.read(address, 1, OWN)? == [7])])
        }),
        ("Plain free of mapped memory", |lab| {
            says([code(lab.free(lab.mapped(1)?.0))])
        }),
        ("Async free of mapped memory", |lab| {
            says([code(lab.free_async(lab.mapped(1)?.0, OWN))])
        }),
        ("A page on the host is usable", |lab| {
            usable(lab, at(Location::HOST))
        }),
        ("A page on NUMA node 0 is usable", |lab| {
            usable(lab, at(Location::HOST_NUMA))
        }),
        ("A page on the current NUMA node is usable", |lab| {
            usable(lab, at(4))
        }),
        ("A page for export and RDMA is usable", |lab| {
            let rdma = lab.attribute(110, 0)? as u8;
            usable(
                lab,
                PageProperties {
                    handle_types: 1,
                    rdma,
                    ..at(Location::DEVICE)
                },
            )
        }),
    ];
