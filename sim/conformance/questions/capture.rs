//! Stream capture and graphs. A question about a call also gives the result of ending the capture.

use std::sync::mpsc;
use std::thread;

use tallow_sim::cuda::CaptureMode::{self, Global, Relaxed, ThreadLocal};
use tallow_sim::cuda::{Event, Graph, Page, Stream};
use tallow_sim::{Code, MIB};

use super::{Answer, OWN, Question, code, fact, says};
use crate::lab::{BUSY, Lab, PAGE};

/// A capture in progress, and things that were made before it began.
struct Scene {
    capturing: Stream,
    idle: Stream,
    /// Recorded on `idle`, and finished.
    event: Event,
    plain: u64,
    pooled: u64,
    /// One mapped page, with room for another after it.
    mapped: u64,
    page: Page,
}

impl Scene {
    fn begin(lab: &Lab, capturing: Stream, mode: CaptureMode) -> Result<Self, Code> {
        let (idle, event) = (lab.create_stream()?, lab.create_event()?);
        let (plain, pooled) = (lab.alloc(4 * MIB)?, lab.alloc_async(MIB, idle)?);
        let (mapped, pages) = lab.mapped(1)?;
        lab.record(event, idle)?;
        lab.synchronize_context()?;
        lab.begin_capture(capturing, mode)?;
        lab.fill(plain, 0, 1, capturing)?;
        Ok(Self {
            capturing,
            idle,
            event,
            plain,
            pooled,
            mapped,
            page: pages[0],
        })
    }
}

/// Makes `call` during a capture on a non-blocking stream.
fn during<T>(lab: &Lab, mode: CaptureMode, call: impl FnOnce(&Scene) -> Result<T, Code>) -> Answer {
    during_on(lab, lab.create_stream()?, mode, call)
}

fn during_on<T>(
    lab: &Lab,
    stream: Stream,
    mode: CaptureMode,
    call: impl FnOnce(&Scene) -> Result<T, Code>,
) -> Answer {
    let scene = Scene::begin(lab, stream, mode)?;
    says([code(call(&scene)), code(lab.end_capture(stream))])
}

/// Makes `call` on another thread, in relaxed mode.
fn relaxed<T: Send>(lab: &Lab, call: impl FnOnce() -> Result<T, Code> + Send) -> Result<T, Code> {
    lab.elsewhere(|| lab.exchange_capture_mode(Relaxed).and_then(|_| call()))
}

/// A graph that allocates and does not free, with the address.
fn leaking_graph(lab: &Lab) -> Result<(Graph, u64), Code> {
    lab.begin_capture(OWN, Relaxed)?;
    let address = lab.alloc_async(MIB, OWN)?;
    Ok((lab.end_capture(OWN)?, address))
}

pub const QUESTIONS: &[Question] = &[
    ("Capture of the legacy stream", |lab| {
        says([code(lab.begin_capture(Stream::LEGACY, Relaxed))])
    }),
    ("End with no capture", |lab| {
        says([code(lab.end_capture(OWN))])
    }),
    ("Global capture: a second begin", |lab| {
        during(lab, Global, |s| lab.begin_capture(s.capturing, Global))
    }),
    ("Global capture: end on another thread", |lab| {
        during(lab, Global, |s| {
            lab.elsewhere(|| lab.end_capture(s.capturing))
        })
    }),
    ("Global capture: plain allocation", |lab| {
        during(lab, Global, |_| lab.alloc(MIB))
    }),
    ("Global capture: plain free", |lab| {
        during(lab, Global, |s| lab.free(s.plain))
    }),
    ("Global capture: pinned allocation", |lab| {
        during(lab, Global, |_| lab.alloc_pinned(MIB))
    }),
    (
        "Global capture: async allocation on another stream",
        |lab| during(lab, Global, |s| lab.alloc_async(MIB, s.idle)),
    ),
    ("Global capture: async free on another stream", |lab| {
        during(lab, Global, |s| lab.free_async(s.pooled, s.idle))
    }),
    ("Global capture: pool trim", |lab| {
        during(lab, Global, |_| lab.trim_pool(lab.default_pool(0)?, 0))
    }),
    ("Global capture: memory info", |lab| {
        during(lab, Global, |_| lab.memory_info())
    }),
    ("Global capture: event query", |lab| {
        during(lab, Global, |s| lab.query_event(s.event))
    }),
    ("Global capture: event synchronisation", |lab| {
        during(lab, Global, |s| lab.synchronize_event(s.event))
    }),
    ("Global capture: query of another stream", |lab| {
        during(lab, Global, |s| lab.query_stream(s.idle))
    }),
    ("Global capture: synchronisation of another stream", |lab| {
        during(lab, Global, |s| lab.synchronize(s.idle))
    }),
    ("Global capture: read-back on another stream", |lab| {
        during(lab, Global, |s| lab.read(s.plain, 1, s.idle))
    }),
    (
        "Global capture: making, using and ending another stream and an event",
        |lab| {
            during(lab, Global, |s| {
                let (stream, event) = (lab.create_stream()?, lab.create_event()?);
                lab.record(event, stream)?;
                lab.wait_event(s.idle, event)?;
                lab.destroy_event(event).and(lab.destroy_stream(stream))
            })
        },
    ),
    ("Global capture: reserving and freeing addresses", |lab| {
        during(lab, Global, |_| lab.unreserve(lab.reserve(PAGE)?, PAGE))
    }),
    ("Global capture: creating and releasing a page", |lab| {
        during(lab, Global, |_| lab.release(lab.create(PAGE, 0)?))
    }),
    ("Global capture: map and set-access", |lab| {
        during(lab, Global, |s| {
            lab.map(s.mapped + PAGE, PAGE, s.page)?;
            lab.set_access(s.mapped + PAGE, PAGE, 0)
        })
    }),
    ("Global capture: unmap", |lab| {
        during(lab, Global, |s| lab.unmap(s.mapped, PAGE))
    }),
    ("Global capture: event query on another thread", |lab| {
        during(lab, Global, |s| lab.elsewhere(|| lab.query_event(s.event)))
    }),
    (
        "Global capture: queries, waits, allocation and unmap on a relaxed thread",
        |lab| {
            during(lab, Global, |s| {
                relaxed(lab, || {
                    lab.query_event(s.event)
                        .and(lab.synchronize_event(s.event))?;
                    lab.synchronize(s.idle).and(lab.alloc(MIB))?;
                    lab.unmap(s.mapped, PAGE)
                })
            })
        },
    ),
    (
        "Global capture: event query after a switch to relaxed mode",
        |lab| {
            during(lab, Global, |s| {
                lab.exchange_capture_mode(Relaxed)
                    .and_then(|_| lab.query_event(s.event))
            })
        },
    ),
    ("Thread-local capture: event query", |lab| {
        during(lab, ThreadLocal, |s| lab.query_event(s.event))
    }),
    (
        "Thread-local capture: event query on another thread",
        |lab| {
            during(lab, ThreadLocal, |s| {
                lab.elsewhere(|| lab.query_event(s.event))
            })
        },
    ),
    ("Relaxed capture: plain allocation and free", |lab| {
        during(lab, Relaxed, |_| lab.free(lab.alloc(4 * MIB)?))
    }),
    ("Relaxed capture: the stream's id", |lab| {
        during(lab, Relaxed, |s| lab.stream_id(s.capturing))
    }),
    ("Global capture: the stream's id", |lab| {
        during(lab, Global, |s| lab.stream_id(s.capturing))
    }),
    ("Relaxed capture: query of the stream", |lab| {
        during(lab, Relaxed, |s| lab.query_stream(s.capturing))
    }),
    ("Relaxed capture: query of a captured event", |lab| {
        during(lab, Relaxed, |s| {
            lab.record(s.event, s.capturing)
                .and_then(|()| lab.query_event(s.event))
        })
    }),
    (
        "Relaxed capture: context synchronisation on a relaxed thread",
        |lab| during(lab, Relaxed, |_| relaxed(lab, || lab.synchronize_context())),
    ),
    (
        "Relaxed capture: a context's event on a relaxed thread",
        |lab| {
            during(lab, Relaxed, |s| {
                relaxed(lab, || lab.record_context(lab.context, s.event))
            })
        },
    ),
    ("Relaxed capture: an event on the legacy stream", |lab| {
        during(lab, Relaxed, |s| lab.record(s.event, Stream::LEGACY))
    }),
    (
        "Capture of a thread's own stream: an event on the legacy stream",
        |lab| during_on(lab, OWN, Relaxed, |s| lab.record(s.event, Stream::LEGACY)),
    ),
    (
        "Capture of a thread's own stream: the legacy stream's status",
        |lab| during_on(lab, OWN, Relaxed, |_| lab.capture_status(Stream::LEGACY)),
    ),
    (
        "Relaxed capture: waiting for a finished ordinary event",
        |lab| during(lab, Relaxed, |s| lab.wait_event(s.capturing, s.event)),
    ),
    (
        "Relaxed capture: waiting for an event that was never recorded",
        |lab| {
            during(lab, Relaxed, |s| {
                lab.wait_event(s.capturing, lab.create_event()?)
            })
        },
    ),
    ("Relaxed capture: a fork that is not joined", |lab| {
        during(lab, Relaxed, |s| {
            lab.record(s.event, s.capturing)?;
            lab.wait_event(s.idle, s.event)?;
            lab.fill(s.plain, 0, 1, s.idle)
        })
    }),
    (
        "Relaxed capture: waiting for another capture's event",
        |lab| {
            during(lab, Relaxed, |s| {
                lab.begin_capture(s.idle, Relaxed)?;
                lab.record(s.event, s.idle)?;
                lab.wait_event(s.capturing, s.event)
            })
        },
    ),
    ("Relaxed capture: free of a block from before it", |lab| {
        during(lab, Relaxed, |s| lab.free_async(s.pooled, s.capturing))
    }),
    ("Relaxed capture: a second free of its own block", |lab| {
        during(lab, Relaxed, |s| {
            let address = lab.alloc_async(MIB, s.capturing)?;
            lab.free_async(address, s.capturing)?;
            lab.free_async(address, s.capturing)
        })
    }),
    (
        "A captured event after its capture: query; wait on a stream",
        |lab| {
            let scene = Scene::begin(lab, OWN, Relaxed)?;
            lab.record(scene.event, OWN)?;
            lab.destroy_graph(lab.end_capture(OWN)?)?;
            says([
                code(lab.query_event(scene.event)),
                code(lab.wait_event(OWN, scene.event)),
            ])
        },
    ),
    ("A graph's unfreed block: relaunch; free; relaunch", |lab| {
        let (graph, address) = leaking_graph(lab)?;
        let executable = lab.instantiate(graph)?;
        let launch = || lab.launch_graph(executable, OWN);
        launch()?;
        says([
            code(launch()),
            code(lab.free_async(address, OWN)),
            code(launch()),
        ])
    }),
    (
        "A graph that frees on launch: relaunch; plain free after the graph's end",
        |lab| {
            let (graph, address) = leaking_graph(lab)?;
            let executable = lab.instantiate_auto_free(graph)?;
            lab.launch_graph(executable, OWN)?;
            let again = lab.launch_graph(executable, OWN);
            lab.synchronize(OWN)?;
            lab.destroy_executable(executable)
                .and(lab.destroy_graph(graph))?;
            says([code(again), code(lab.free(address))])
        },
    ),
    ("Free of a graph's block before any launch", |lab| {
        says([code(lab.free_async(leaking_graph(lab)?.1, OWN))])
    }),
    (
        "A user object ends: with its graph; under a pending launch; after it; on another thread",
        |lab| {
            let scene = Scene::begin(lab, lab.create_stream()?, Relaxed)?;
            let (send, ended) = mpsc::channel();
            let graph = lab.capture_info(scene.capturing)?.2;
            lab.on_graph_end(graph, move || _ = send.send(thread::current().id()))?;
            let executable = lab.instantiate(lab.end_capture(scene.capturing)?)?;
            lab.destroy_graph(graph)?;
            let with_graph = ended.recv_timeout(BUSY / 10).is_ok();
            lab.launch_graph(executable, lab.busy_stream()?)?;
            lab.destroy_executable(executable)?;
            let early = ended.recv_timeout(BUSY / 10).is_ok();
            lab.synchronize_context()?;
            let thread = ended.recv_timeout(BUSY);
            let is_other = thread.is_ok_and(|id| id != thread::current().id());
            says([with_graph, early, thread.is_ok(), is_other].map(fact))
        },
    ),
    ("A user object ends when its capture fails", |lab| {
        let scene = Scene::begin(lab, lab.create_stream()?, Relaxed)?;
        let (send, ended) = mpsc::channel();
        lab.on_graph_end(lab.capture_info(scene.capturing)?.2, move || {
            _ = send.send(())
        })?;
        let failed =
            lab.query_stream(scene.capturing).is_err() & lab.end_capture(scene.capturing).is_err();
        says([fact(failed && ended.recv_timeout(BUSY).is_ok())])
    }),
];
