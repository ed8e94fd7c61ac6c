//! Streams, events and host functions.

use std::sync::mpsc;

use tallow_sim::cuda::{Event, Stream};
use tallow_sim::{Code, MIB};

use super::{Answer, OK, OWN, Question, code, fact, says};
use crate::lab::Lab;

/// Whether an event that `record` makes is held up by work that an exited thread left behind.
fn covers_exited_thread(lab: &Lab, record: fn(&Lab, Event) -> Result<(), Code>) -> Answer {
    let event = lab.create_event()?;
    lab.elsewhere(|| lab.occupy(OWN))?;
    record(lab, event)?;
    // An order that only the card gives makes the simulated driver stricter, not wrong.
    let is_behind = lab.query_event(event) == Err(Code::NOT_READY);
    Ok(if is_behind { OK } else { "unordered" }.into())
}

pub const QUESTIONS: &[Question] = &[
    (
        "Each thread's own stream has its own id; 0 has the legacy stream's",
        |lab| {
            let other = || lab.elsewhere(|| lab.stream_id(OWN));
            let [a, b, c] = [lab.stream_id(OWN)?, other()?, other()?];
            let is_legacy = lab.stream_id(Stream::NULL)? == lab.stream_id(Stream::LEGACY)?;
            says([fact(a != b && b != c && a != c), fact(is_legacy)])
        },
    ),
    (
        "A new stream gets the last destroyed one's handle; its id",
        |lab| {
            let old = lab.create_stream()?;
            let id = lab.stream_id(old)?;
            lab.destroy_stream(old)?;
            let new = lab.create_stream()?;
            says([fact(new == old), fact(lab.stream_id(new)? == id)])
        },
    ),
    (
        "Query of an event on a busy stream that was then destroyed",
        |lab| {
            let (busy, event) = (lab.busy_stream()?, lab.create_event()?);
            lab.record(event, busy)?;
            lab.destroy_stream(busy)?;
            says([code(lab.query_event(event))])
        },
    ),
    (
        "An exited thread's event: query; wait; its work has run",
        |lab| {
            let (address, event) = (lab.alloc(MIB)?, lab.create_event()?);
            lab.elsewhere(|| {
                lab.occupy(OWN)?;
                lab.fill(address, 7, 1, OWN)?;
                lab.record(event, OWN)
            })?;
            let (query, wait) = (lab.query_event(event), lab.synchronize_event(event));
            says([
                code(query),
                code(wait),
                fact(lab.read(address, 1, OWN)? == [7]),
            ])
        },
    ),
    (
        "A context's event covers an exited thread's stream",
        |lab| covers_exited_thread(lab, |lab, event| lab.record_context(lab.context, event)),
    ),
    (
        "An event on the legacy stream covers an exited thread's stream",
        |lab| covers_exited_thread(lab, |lab, event| lab.record(event, Stream::LEGACY)),
    ),
    (
        "A new thread's stream is behind an exited thread's",
        |lab| covers_exited_thread(lab, |lab, event| lab.elsewhere(|| lab.record(event, OWN))),
    ),
    (
        "A context's event covers a live thread's stream; it holds up a third stream",
        |lab| {
            let (event, after, third) = (
                lab.create_event()?,
                lab.create_event()?,
                lab.create_blocking_stream()?,
            );
            lab.occupy(OWN)?;
            lab.elsewhere(|| lab.record_context(lab.context, event))?;
            lab.record(after, third)?;
            let covers = lab.query_event(event) == Err(Code::NOT_READY);
            lab.synchronize_event(after)?;
            says([fact(covers), fact(lab.query_stream(OWN).is_ok())])
        },
    ),
    (
        "A context's event covers a non-blocking stream; one that was destroyed",
        |lab| {
            let (busy, live, dead) = (lab.busy_stream()?, lab.create_event()?, lab.create_event()?);
            lab.record_context(lab.context, live)?;
            lab.destroy_stream(busy)?;
            lab.record_context(lab.context, dead)?;
            says([live, dead].map(|event| fact(lab.query_event(event) == Err(Code::NOT_READY))))
        },
    ),
    (
        "The legacy stream beside a busy blocking one: query; a synchronisation waits",
        |lab| {
            lab.occupy(OWN)?;
            let query = code(lab.query_stream(Stream::LEGACY));
            lab.synchronize(Stream::LEGACY)?;
            says([query, fact(lab.query_stream(OWN).is_ok())])
        },
    ),
    (
        "An event that was never recorded: query; wait on a stream",
        |lab| {
            let event = lab.create_event()?;
            says([
                code(lab.query_event(event)),
                code(lab.wait_event(OWN, event)),
            ])
        },
    ),
    (
        "An event of another context: record; wait on a stream",
        |lab| {
            let event = lab.create_event()?;
            lab.record(event, OWN)?;
            lab.create_context(0)?;
            says([
                code(lab.record(event, OWN)),
                code(lab.wait_event(OWN, event)),
            ])
        },
    ),
    (
        "With no context: record on a created stream; query; destroy; create",
        |lab| {
            let (stream, event) = (lab.create_stream()?, lab.create_event()?);
            says(lab.unbound(|| {
                let (record, query) = (lab.record(event, stream), lab.query_event(event));
                let query = query.or_else(|code| {
                    if code == Code::NOT_READY {
                        Ok(())
                    } else {
                        Err(code)
                    }
                });
                [
                    code(record),
                    code(query),
                    code(lab.destroy_event(event)),
                    code(lab.create_event()),
                ]
            }))
        },
    ),
    ("An event query from a host function", |lab| {
        let (cuda, event) = (**lab, lab.create_event()?);
        let (send, receive) = mpsc::channel();
        lab.launch_host(OWN, move || _ = send.send(cuda.query_event(event)))?;
        says([code(receive.recv().or(Err(Code::UNKNOWN))?)])
    }),
    (
        "Look-up gives the per-thread twin by flag; the latest version; null for no function",
        |lab| {
            let find = |name, flags| lab.find_function(name, 12000, flags);
            let per_thread = find(c"cuMemAllocAsync", 2)? != find(c"cuMemAllocAsync", 1)?;
            let latest = Some(find(c"cuMemAlloc", 0)?) == lab.symbol(c"cuMemAlloc_v2");
            says([
                fact(per_thread),
                fact(latest),
                fact(find(c"cuNothing", 0) == Ok(0)),
            ])
        },
    ),
];
