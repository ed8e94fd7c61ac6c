//! Plain allocation, and the driver's own pool.
#![allow(unsafe_code)]

use tallow_sim::{Code, MIB};

use super::{OWN, Question, code, fact, says};

const THRESHOLD: u32 = 4;
const RESERVED: u32 = 5;
const USED_PEAK: u32 = 8;

pub const QUESTIONS: &[Question] = &[
    ("Plain allocation of 0 bytes", |lab| {
        says([code(lab.alloc(0))])
    }),
    ("Async allocation of 0 bytes; it writes null", |lab| {
        let mut address = 1;
        // SAFETY: the pointer is to a local.
        let result = unsafe { (lab.raw().cuMemAllocAsync)(&mut address, 0, OWN) };
        says([code(result.result()), fact(address == 0)])
    }),
    ("Free of null: plain; async", |lab| {
        says([code(lab.free(0)), code(lab.free_async(0, OWN))])
    }),
    (
        "Allocation of twice the card: plain; async; the next one",
        |lab| {
            let bytes = 2 * lab.memory_info()?.1;
            says([
                code(lab.alloc(bytes)),
                code(lab.alloc_async(bytes, OWN)),
                code(lab.alloc_async(1, OWN)),
            ])
        },
    ),
    ("Allocation of the largest size: plain; async", |lab| {
        says([
            code(lab.alloc(u64::MAX)),
            code(lab.alloc_async(u64::MAX, OWN)),
        ])
    }),
    (
        "Plain free: inside a block; unknown; a second time",
        |lab| {
            let address = lab.alloc(4 * MIB)?;
            let [inside, unknown] = [address + 512, 0x1000].map(|wrong| code(lab.free(wrong)));
            lab.free(address)?;
            says([inside, unknown, code(lab.free(address))])
        },
    ),
    ("Async free: inside a block; unknown", |lab| {
        let address = lab.alloc_async(4 * MIB, OWN)?;
        says([address + 512, 0x1000].map(|wrong| code(lab.free_async(wrong, OWN))))
    }),
    ("Async free a second time, after a synchronisation", |lab| {
        let address = lab.alloc_async(4 * MIB, OWN)?;
        lab.free_async(address, OWN)?;
        lab.synchronize(OWN)?;
        says([code(lab.free_async(address, OWN))])
    }),
    (
        "Plain free of an async block; async free of a plain one",
        |lab| {
            let (pooled, plain) = (lab.alloc_async(MIB, OWN)?, lab.alloc(MIB)?);
            lab.synchronize(OWN)?;
            says([code(lab.free(pooled)), code(lab.free_async(plain, OWN))])
        },
    ),
    ("Async free of managed memory", |lab| {
        says([code(lab.free_async(lab.alloc_managed(MIB)?, OWN))])
    }),
    (
        "Small blocks are aligned to 512 bytes: plain; async",
        |lab| {
            let plain = (lab.alloc(1)? | lab.alloc(1)?).is_multiple_of(512);
            let pooled = (lab.alloc_async(1, OWN)? | lab.alloc_async(1, OWN)?).is_multiple_of(512);
            says([fact(plain), fact(pooled)])
        },
    ),
    ("A plain free waits for an unrelated kernel", |lab| {
        let address = lab.alloc(4 * MIB)?;
        let busy = lab.busy_stream()?;
        lab.free(address)?;
        says([fact(lab.query_stream(busy).is_ok())])
    }),
    (
        "An async read-back into pageable memory waits for its stream",
        |lab| {
            let address = lab.alloc(MIB)?;
            let (busy, before) = (lab.busy_stream()?, lab.create_event()?);
            lab.record(before, busy)?;
            lab.read(address, 4, busy)?;
            says([fact(lab.query_event(before).is_ok())])
        },
    ),
    ("The pool's first switches and threshold", |lab| {
        let pool = lab.default_pool(0)?;
        let [a, b, c, threshold] = [1, 2, 3, THRESHOLD].map(|own| lab.pool_attribute(pool, own));
        says([a?, b?, c?, threshold?].map(|value| value.to_string()))
    }),
    (
        "Pool MiB: after 1 byte; 33 MiB more; both frees; a read-back; a synchronisation",
        |lab| {
            let (pool, spare) = (lab.default_pool(0)?, lab.alloc(MIB)?);
            let reserved =
                || Ok::<_, Code>((lab.pool_attribute(pool, RESERVED)? / MIB).to_string());
            let (small, first) = (lab.alloc_async(1, OWN)?, reserved()?);
            let (large, second) = (lab.alloc_async(33 * MIB, OWN)?, reserved()?);
            lab.free_async(small, OWN)?;
            let freed = lab.free_async(large, OWN).and_then(|()| reserved())?;
            let read = lab.read(spare, 4, OWN).and_then(|_| reserved())?;
            says([
                first,
                second,
                freed,
                read,
                lab.synchronize(OWN).and_then(|()| reserved())?,
            ])
        },
    ),
    ("Pool MiB after a trim of 256 idle MiB to 100", |lab| {
        let pool = lab.default_pool(0)?;
        lab.set_pool_attribute(pool, THRESHOLD, u64::MAX)?;
        lab.free_async(lab.alloc_async(256 * MIB, OWN)?, OWN)?;
        lab.synchronize(OWN)?;
        lab.trim_pool(pool, 100 * MIB)?;
        says([(lab.pool_attribute(pool, RESERVED)? / MIB).to_string()])
    }),
    (
        "Setting a pool's reserved bytes; a peak to 1; a peak to 0; an unknown attribute",
        |lab| {
            let pool = lab.default_pool(0)?;
            let changes = [(RESERVED, 0), (USED_PEAK, 1), (USED_PEAK, 0), (99, 0)];
            says(
                changes
                    .map(|(attribute, value)| code(lab.set_pool_attribute(pool, attribute, value))),
            )
        },
    ),
    ("A pool's peak restarts from the current use", |lab| {
        let pool = lab.default_pool(0)?;
        lab.alloc_async(MIB, OWN)?;
        lab.set_pool_attribute(pool, USED_PEAK, 0)?;
        says([fact(lab.pool_attribute(pool, USED_PEAK)? == MIB)])
    }),
    ("Destroying the default pool", |lab| {
        says([code(lab.destroy_pool(lab.default_pool(0)?))])
    }),
    (
        "IPC handle of memory that is plain; pooled; mapped",
        |lab| {
            let addresses = [
                lab.alloc(4 * MIB)?,
                lab.alloc_async(4 * MIB, OWN)?,
                lab.mapped(1)?.0,
            ];
            says(addresses.map(|address| code(lab.ipc_handle(address))))
        },
    ),
    (
        "`SYNC_MEMOPS` on memory that is plain; pooled; mapped",
        |lab| {
            const SYNC_MEMOPS: u32 = 6;
            let addresses = [
                lab.alloc(4 * MIB)?,
                lab.alloc_async(4 * MIB, OWN)?,
                lab.mapped(1)?.0,
            ];
            says(addresses.map(|address| code(lab.set_pointer_attribute(SYNC_MEMOPS, 1, address))))
        },
    ),
];
