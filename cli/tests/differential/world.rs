//! Carries out single steps, and keeps the handles that they make.

use std::collections::BTreeMap;
use std::thread::{self, JoinHandle};

use tallow_sim::cuda::{
    Array, CaptureMode, Context, Cuda, Event, Executable, Function, LaunchAttribute, Location,
    Page, Pool, Stream,
};
use tallow_sim::{Code, Held, MIB, Sim};

use crate::program::{
    Action, Caller, CopyKind, EXTRA_CONTEXT, Machine, On, Source, Step, THREADS, Wait, card_of,
};
use crate::ways::Callers;

type Result<T = ()> = std::result::Result<T, Code>;

const PAGE: u64 = 2 * MIB;
const ROW: u64 = 512;
const RELEASE_THRESHOLD: u32 = 4;
const MEMORY_TYPE: u32 = 2;
const IS_MANAGED: u32 = 8;
const ORDINAL: u32 = 9;
const RANGE_START: u32 = 11;
const RANGE_SIZE: u32 = 12;

#[derive(Clone, Copy)]
struct Block {
    /// The handle, for an array.
    address: u64,
    bytes: u64,
    source: Source,
    card: usize,
    page: Page,
}

pub struct World {
    sim: Sim,
    callers: Callers,
    machine: Machine,
    contexts: [Context; 3],
    kernels: BTreeMap<usize, Function>,
    own_pools: BTreeMap<usize, Pool>,
    /// Each with its card.
    streams: BTreeMap<usize, (Stream, usize)>,
    events: BTreeMap<usize, Event>,
    blocks: BTreeMap<usize, Block>,
    graphs: BTreeMap<usize, Executable>,
    holds: BTreeMap<usize, Held>,
    capture_head: Stream,
    waiters: Vec<JoinHandle<Result>>,
}

impl World {
    pub fn new(sim: Sim, callers: Callers, machine: Machine) -> Self {
        let mut contexts = [Context::default(); 3];
        for (card, context) in contexts.iter_mut().enumerate().take(machine.cards) {
            *context = callers.of(Caller::Program).bind(card).unwrap();
        }
        Self {
            sim,
            callers,
            machine,
            contexts,
            kernels: BTreeMap::new(),
            own_pools: BTreeMap::new(),
            streams: BTreeMap::new(),
            events: BTreeMap::new(),
            blocks: BTreeMap::new(),
            graphs: BTreeMap::new(),
            holds: BTreeMap::new(),
            capture_head: Stream::NULL,
            waiters: Vec::new(),
        }
    }

    /// The threads that are meant to be blocked in the driver.
    fn waiters(&self) -> u64 {
        self.waiters
            .iter()
            .filter(|waiter| !waiter.is_finished())
            .count() as u64
    }

    /// Releases all held work.
    pub fn end(&mut self) -> Result {
        self.holds.clear();
        self.waiters
            .drain(..)
            .try_for_each(|waiter| waiter.join().unwrap())
    }

    /// Returns what the step shows, which must be the same with and without tallow.
    pub fn perform(&mut self, step: &Step) -> Result<Vec<u64>> {
        use Action::*;
        let (cuda, context) = (self.callers.of(step.caller), self.contexts[step.context]);
        let (card, stream) = (card_of(step.context), self.stream(step));
        // Each spelling of a function takes null for one of the default streams.
        let given = match (step.caller, step.stream) {
            (Caller::Program, On::Legacy) | (Caller::Respelled, On::PerThread) => Stream::NULL,
            _ => stream,
        };
        cuda.set_current(context)?;
        let mut seen = Vec::new();
        match step.action {
            Allocate {
                block,
                bytes,
                source,
            } => {
                let made = self.allocate(step, bytes, source, given)?;
                self.blocks.insert(block, made);
            }
            FreeAsync(block) => cuda.free_async(self.blocks[&block].address, given)?,
            Free(block) => free(cuda, self.blocks[&block])?,
            Fill { block, value } => {
                let Block { address, bytes, .. } = self.blocks[&block];
                cuda.fill(address, value, bytes, given)?;
            }
            Kernel(block) => self.sim.kernel(stream, &[self.blocks[&block].address])?,
            Copy { to, from, kind } => self.copy(cuda, [to, from], kind, given)?,
            Read(block) => seen = sample(cuda, self.blocks[&block], given)?,
            Describe(block) => seen = describe(cuda, self.blocks[&block])?,
            TakeFreeMemory(source) => {
                let bytes = cuda.memory_info()?.0.saturating_sub(2 * PAGE).max(1);
                free(cuda, self.allocate(step, bytes, source, given)?)?;
            }
            Burst { bytes } => seen = burst(cuda, context, bytes)?,

            CreateStream { blocking: true } => self.keep(step, cuda.create_blocking_stream()?),
            CreateStream { blocking: false } => self.keep(step, cuda.create_stream()?),
            DestroyStream => cuda.destroy_stream(stream)?,
            ReplaceStream => {
                cuda.destroy_stream(stream)?;
                self.keep(step, cuda.create_stream()?);
            }
            CreateEvent(event) => _ = self.events.insert(event, cuda.create_event()?),
            DestroyEvent(event) => cuda.destroy_event(self.events[&event])?,
            Record(event) => cuda.record(self.events[&event], given)?,
            RecordByLaunch(event) => self.record_by_launch(step, event, given)?,
            RecordContext(event) => cuda.record_context(context, self.events[&event])?,
            WaitEvent(event) => cuda.wait_event(given, self.events[&event])?,
            QueryEvent(event) => seen.push(status(cuda.query_event(self.events[&event]))),
            Wait(wait) => self.wait(step, wait, given)()?,
            WaitAside(wait) => {
                let wait = self.wait(step, wait, given);
                let waiter = thread::spawn(move || cuda.set_current(context).and_then(|()| wait()));
                self.waiters.push(waiter);
                while self.sim.blocked_threads() < self.waiters() {
                    thread::yield_now();
                }
            }
            HostFunction => cuda.launch_host(given, || {})?,
            Hold { hold, block } => {
                let pointers = block.map(|block| self.blocks[&block].address);
                self.holds
                    .insert(hold, self.sim.hold(stream, pointers.as_slice())?);
            }
            Release(hold) => {
                self.holds.remove(&hold);
                if self.holds.is_empty() {
                    self.end()?;
                }
            }
            Progress => self.sim.finish(),
            EndThread => {}

            BeginCapture { mode } => {
                cuda.begin_capture(given, CaptureMode::ALL[mode])?;
                self.capture_head = stream;
            }
            SwitchCapture => {
                let event = cuda.create_event()?;
                cuda.record(event, self.capture_head)?;
                cuda.wait_event(given, event)?;
                cuda.destroy_event(event)?;
                self.capture_head = stream;
            }
            EndCapture(slot) => {
                let graph = cuda.end_capture(given)?;
                self.graphs.insert(slot, cuda.instantiate(graph)?);
                cuda.destroy_graph(graph)?;
            }
            SetCaptureMode(mode) => {
                seen.push(cuda.exchange_capture_mode(CaptureMode::ALL[mode])? as u64)
            }
            Upload(graph) => cuda.upload_graph(self.graphs[&graph], given)?,
            Launch(graph) => cuda.launch_graph(self.graphs[&graph], given)?,
            DestroyGraph(graph) => cuda.destroy_executable(self.graphs[&graph])?,
            TrimGraphs => cuda.trim_graph_memory(card)?,

            SetReleaseThreshold(bytes) => {
                let pool = cuda.default_pool(card)?;
                cuda.set_pool_attribute(pool, RELEASE_THRESHOLD, bytes)?;
                seen.push(cuda.pool_attribute(pool, RELEASE_THRESHOLD)?);
            }
            TrimPool => cuda.trim_pool(cuda.default_pool(card)?, 0)?,
            UseOwnPool(own) => {
                let pool = if own {
                    self.own_pool(cuda, card)?
                } else {
                    cuda.default_pool(card)?
                };
                match step.caller == Caller::Respelled && self.machine.has_version(13000) {
                    true => cuda.set_pool_at(Location::card(card), pool)?,
                    false => cuda.set_current_pool(card, pool)?,
                }
                seen.push((cuda.current_pool(card)? == pool).into());
            }
            OpenPool => cuda.set_pool_access(cuda.default_pool(card)?, 1 - card)?,
            EnablePeer => seen.push(status(match step.caller {
                Caller::Runtime => cuda.runtime_enable_peer(1 - card),
                _ => cuda.enable_peer(self.contexts[1 - card]),
            })),

            CreateContext => {
                self.contexts[EXTRA_CONTEXT] = cuda.create_context(0)?;
                self.kernels.remove(&EXTRA_CONTEXT);
                cuda.pop_current()?;
            }
            DestroyContext => return cuda.destroy_context(context).map(|()| seen),
            Reset | ReleaseLast => self.restart(step)?,
            RetainAndRelease => cuda
                .retain_primary(card)
                .and_then(|_| cuda.release_primary(card))?,
        }
        // On the simulated driver these calls order the blocking streams, as work on the legacy
        // stream does. No cache can keep that up, so the program does not rely on it.
        if step.stream == On::Legacy && step.action.is_queued_memory_call() {
            self.sim.kernel(stream, &[])?;
        }
        seen.push((cuda.current()? == context).into());
        Ok(seen)
    }

    fn stream(&self, step: &Step) -> Stream {
        match step.stream {
            // An action that takes no stream may name one that was never created.
            On::Stream(slot) => self.streams.get(&slot).map_or(Stream::NULL, |own| own.0),
            On::Legacy => Stream::LEGACY,
            On::PerThread => Stream::PER_THREAD,
        }
    }

    fn keep(&mut self, step: &Step, stream: Stream) {
        if let On::Stream(slot) = step.stream {
            self.streams.insert(slot, (stream, card_of(step.context)));
        }
    }

    fn own_pool(&mut self, cuda: Cuda, card: usize) -> Result<Pool> {
        let pool = self
            .own_pools
            .get(&card)
            .map_or_else(|| cuda.create_pool(card), |&pool| Ok(pool))?;
        self.own_pools.insert(card, pool);
        Ok(pool)
    }

    fn allocate(&mut self, step: &Step, bytes: u64, source: Source, on: Stream) -> Result<Block> {
        let cuda = self.callers.of(step.caller);
        let card = match (source, step.stream) {
            (source, On::Stream(slot)) if source.is_queued() => self.streams[&slot].1,
            _ => card_of(step.context),
        };
        let mut page = Page::default();
        let address = match source {
            Source::Async => cuda.alloc_async(bytes, on)?,
            Source::DefaultPool => cuda.alloc_from_pool(bytes, cuda.default_pool(card)?, on)?,
            Source::OwnPool => cuda.alloc_from_pool(bytes, self.own_pool(cuda, card)?, on)?,
            Source::Plain => cuda.alloc(bytes)?,
            Source::Pitched => cuda.alloc_pitched(ROW, bytes.div_ceil(ROW))?.0,
            Source::Array => cuda.create_array(ROW, bytes.div_ceil(ROW))?.0 as u64,
            Source::Managed => cuda.alloc_managed(bytes)?,
            Source::Pages => {
                let bytes = bytes.next_multiple_of(PAGE);
                page = cuda.create(bytes, card)?;
                let address = cuda.reserve(bytes)?;
                cuda.map(address, bytes, page)?;
                cuda.set_access(address, bytes, card)?;
                address
            }
        };
        Ok(Block {
            address,
            bytes,
            source,
            card,
            page,
        })
    }

    #[allow(unsafe_code)]
    fn copy(&self, cuda: Cuda, blocks: [usize; 2], kind: CopyKind, on: Stream) -> Result {
        let [to, from] = blocks.map(|block| self.blocks[&block]);
        let bytes = to.bytes.min(from.bytes);
        let side = |block: Block| (block.address, self.contexts[block.card]);
        match kind {
            CopyKind::DeviceToDevice => cuda.copy(to.address, from.address, bytes, on),
            CopyKind::Peer => cuda.copy_peer(side(to), side(from), bytes, on),
            CopyKind::Unified => {
                // SAFETY: both addresses are of blocks of the driver's with that many bytes.
                unsafe { (cuda.raw().cuMemcpyAsync)(to.address, from.address, bytes, on) }.result()
            }
        }
    }

    #[allow(unsafe_code)]
    fn record_by_launch(&mut self, step: &Step, event: usize, on: Stream) -> Result {
        let cuda = self.callers.of(step.caller);
        let kernel = match self.kernels.get(&step.context) {
            Some(&kernel) => kernel,
            None => cuda.function(
                cuda.load_module(c".visible .entry empty()\n{\n}")?,
                c"empty",
            )?,
        };
        self.kernels.insert(step.context, kernel);
        let attribute = LaunchAttribute::COMPLETION_EVENT;
        // SAFETY: the kernel takes no parameters.
        unsafe { cuda.launch_and_record(kernel, attribute, self.events[&event], on) }
    }

    /// A wait that any thread can make.
    #[allow(unsafe_code)]
    fn wait(&self, step: &Step, wait: Wait, on: Stream) -> impl FnOnce() -> Result + use<> {
        let (sim, cuda) = (self.sim, self.callers.of(step.caller));
        let (events, context) = (self.events.clone(), self.contexts[step.context]);
        move || match wait {
            Wait::Stream => cuda.synchronize(on),
            Wait::PollStream => poll(sim, || cuda.query_stream(on)),
            Wait::Event(event) => cuda.synchronize_event(events[&event]),
            Wait::PollEvent(event) => poll(sim, || cuda.query_event(events[&event])),
            Wait::Context => cuda.synchronize_context(),
            // SAFETY: it takes only a handle.
            Wait::NamedContext => unsafe { (cuda.raw().cuCtxSynchronize_v2)(context) }.result(),
        }
    }

    /// Ends the primary context and starts it again, with one reference as before.
    fn restart(&mut self, step: &Step) -> Result {
        let (cuda, card) = (self.callers.of(step.caller), step.context);
        self.kernels.remove(&card);
        if step.action == Action::ReleaseLast {
            cuda.release_primary(card)?;
            return cuda.retain_primary(card).map(drop);
        }
        match step.caller {
            Caller::Runtime => cuda.runtime_reset()?,
            _ => cuda.reset_primary(card)?,
        }
        cuda.retain_primary(card)?;
        cuda.release_primary(card)
    }
}

fn status(result: Result) -> u64 {
    result.err().map_or(0, |code| code.0.into())
}

/// Once all work that is not held has run, only a hold could make the query say no.
fn poll(sim: Sim, query: impl Fn() -> Result) -> Result {
    query().or_else(|_| {
        sim.finish();
        query()
    })
}

fn free(cuda: Cuda, block: Block) -> Result {
    match block.source {
        Source::Array => cuda.destroy_array(Array(block.address as usize)),
        Source::Pages => {
            let bytes = block.bytes.next_multiple_of(PAGE);
            cuda.unmap(block.address, bytes)?;
            cuda.release(block.page)?;
            cuda.unreserve(block.address, bytes)
        }
        _ => cuda.free(block.address),
    }
}

/// Bytes from both ends of a block and from between them.
fn sample(cuda: Cuda, block: Block, on: Stream) -> Result<Vec<u64>> {
    let places = (0..=8).map(|eighth| block.address + (block.bytes - 1) * eighth / 8);
    places
        .map(|place| Ok(cuda.read(place, 1, on)?[0].into()))
        .collect()
}

fn describe(cuda: Cuda, block: Block) -> Result<Vec<u64>> {
    let inside = block.address + block.bytes / 2;
    let covers = |start: u64, bytes: u64| {
        u64::from(start <= block.address && block.address + block.bytes <= start + bytes)
    };
    let one = |attribute| cuda.pointer_attribute(attribute, inside);
    let (base, length) = cuda.address_range(inside)?;
    let asked = [RANGE_START, RANGE_SIZE, MEMORY_TYPE, IS_MANAGED, ORDINAL];
    let [start, bytes, facts @ ..] = cuda.pointer_attributes(asked, inside)?;
    let ranges = [
        covers(base, length),
        covers(one(RANGE_START)?, one(RANGE_SIZE)?),
        covers(start, bytes),
    ];
    Ok([ranges, facts].concat())
}

/// Returns the last byte of each block of each thread.
fn burst(cuda: Cuda, context: Context, most: u64) -> Result<Vec<u64>> {
    let work = |thread: u8| {
        cuda.set_current(context)?;
        let stream = cuda.create_stream()?;
        let seen = (1..=4).map(|round| {
            let bytes = most.div_ceil(round.into());
            let address = cuda.alloc_async(bytes, stream)?;
            cuda.fill(address, thread * 16 + round, bytes, stream)?;
            let byte = cuda.read(address + bytes - 1, 1, stream)?[0];
            cuda.free_async(address, stream).map(|()| u64::from(byte))
        });
        let seen: Result<Vec<_>> = seen.collect();
        // The rules take a burst to leave no work behind, not even its last free.
        cuda.synchronize(stream)?;
        cuda.destroy_stream(stream).and(seen)
    };
    thread::scope(|scope| {
        let threads: [_; THREADS] =
            std::array::from_fn(|thread| scope.spawn(move || work(thread as u8)));
        let seen = threads.map(|thread| thread.join().unwrap());
        Ok(seen.into_iter().collect::<Result<Vec<_>>>()?.concat())
    })
}
