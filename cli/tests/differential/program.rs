//! What a random program is made of, and the machine that it runs on.

use std::fmt;

use fastrand::Rng;
use serde::{Deserialize, Serialize};
use tallow_sim::{GIB, MIB, Quirk, Settings, Work};

pub const THREADS: usize = 3;
/// Contexts 0 and 1 are the cards' primary ones. This one is created on the first card.
pub const EXTRA_CONTEXT: usize = 2;

pub fn card_of(context: usize) -> usize {
    context % 2
}

/// Streams, events, blocks, holds and graphs are named by small numbers, so that a program still
/// means something when steps are taken out of it.
#[derive(Clone, Serialize, Deserialize)]
pub struct Program {
    /// Picks the [`Machine`].
    pub seed: u64,
    pub steps: Vec<Step>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Step {
    pub thread: usize,
    /// The context that is current.
    pub context: usize,
    pub caller: Caller,
    /// The stream, for actions that take one.
    pub stream: On,
    pub action: Action,
    /// What the action showed on the driver alone.
    pub seen: Vec<u64>,
}

/// Who makes a call, which decides the function that it lands in.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Caller {
    Program,
    /// The program, through the `_ptsz` functions and those without `_v2`.
    Respelled,
    /// A library that looks the driver's functions up for itself.
    Library,
    /// The CUDA runtime.
    Runtime,
}

impl Caller {
    pub fn is_program(self) -> bool {
        matches!(self, Self::Program | Self::Respelled)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum On {
    Stream(usize),
    Legacy,
    PerThread,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Source {
    /// `cuMemAllocAsync`.
    Async,
    DefaultPool,
    OwnPool,
    /// `cuMemAlloc`.
    Plain,
    Pitched,
    Array,
    Managed,
    /// `cuMemCreate` and a mapping.
    Pages,
}

impl Source {
    pub fn is_queued(self) -> bool {
        matches!(self, Self::Async | Self::DefaultPool | Self::OwnPool)
    }
}

/// A way for the host to learn that work has finished.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Wait {
    Stream,
    PollStream,
    Event(usize),
    PollEvent(usize),
    Context,
    /// `cuCtxSynchronize_v2`.
    NamedContext,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum CopyKind {
    DeviceToDevice,
    Unified,
    Peer,
}

/// A number with no name is that of the block, event, hold or graph that the action is about.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[rustfmt::skip]
pub enum Action {
    Allocate { block: usize, bytes: u64, source: Source },
    FreeAsync(usize),
    /// The synchronous free that goes with the block's source.
    Free(usize),
    Fill { block: usize, value: u8 },
    Kernel(usize),
    Copy { to: usize, from: usize, kind: CopyKind },
    Read(usize),
    /// Asks for the range, kind and card of a pointer into the block.
    Describe(usize),
    /// Takes nearly all that `cuMemGetInfo` calls free, and gives it back.
    TakeFreeMemory(Source),
    /// Several threads allocate, write, check and free at once.
    Burst { bytes: u64 },

    CreateStream { blocking: bool },
    DestroyStream,
    /// Destroys the stream and creates one like it, which gets the same handle.
    ReplaceStream,
    CreateEvent(usize),
    DestroyEvent(usize),
    Record(usize),
    /// Records through an attribute of a kernel's launch.
    RecordByLaunch(usize),
    RecordContext(usize),
    WaitEvent(usize),
    QueryEvent(usize),
    Wait(Wait),
    /// A new thread starts to wait for held work, and the program goes on.
    WaitAside(Wait),
    HostFunction,
    /// A kernel that runs until it is released, like a collective.
    Hold { hold: usize, block: Option<usize> },
    Release(usize),
    /// All work that is not held runs, and the host is not told.
    Progress,
    EndThread,

    /// Modes are numbered as in `CUstreamCaptureMode`.
    BeginCapture { mode: usize },
    /// The capture goes on in this stream, behind all that it has so far.
    SwitchCapture,
    /// Ends the capture and instantiates its graph.
    EndCapture(usize),
    SetCaptureMode(usize),
    Upload(usize),
    Launch(usize),
    DestroyGraph(usize),
    TrimGraphs,

    SetReleaseThreshold(u64),
    TrimPool,
    UseOwnPool(bool),
    /// Gives the other card access to this one's default pool.
    OpenPool,
    EnablePeer,

    CreateContext,
    DestroyContext,
    /// Resets the primary context, and starts it again.
    Reset,
    /// Gives up the last reference to the primary context, and starts it again.
    ReleaseLast,
    /// Takes a second reference to the primary context, and gives it up.
    RetainAndRelease,
}

impl Action {
    pub fn is_queued_memory_call(self) -> bool {
        matches!(self, Self::FreeAsync(_))
            || matches!(self, Self::Allocate { source, .. } if source.is_queued())
    }

    pub fn name(self) -> String {
        let text = format!("{self:?}");
        text.chars().take_while(char::is_ascii_alphabetic).collect()
    }
}

impl fmt::Display for Program {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{:?}", Machine::new(self.seed))?;
        writeln!(f, "step thread context caller     stream     action")?;
        for (index, step) in self.steps.iter().enumerate() {
            let (caller, stream) = (format!("{:?}", step.caller), format!("{:?}", step.stream));
            let (thread, context, action) = (step.thread, step.context, step.action);
            writeln!(
                f,
                "{index:4} {thread:6} {context:7} {caller:10} {stream:10} {action:?}"
            )?;
        }
        Ok(())
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Machine {
    pub cards: usize,
    pub card_bytes: u64,
    /// Whether a context takes memory.
    pub charges: bool,
    pub work: Work,
    pub quirk: Option<Quirk>,
    /// Whether libraries allocate where tallow may not see it.
    pub libraries_allocate: bool,
}

impl Machine {
    pub fn new(seed: u64) -> Self {
        let mut random = Rng::with_seed(!seed);
        let quirks = [
            Quirk::NoVirtualMemory,
            Quirk::AddressSpace(16 * GIB),
            Quirk::Integrated,
            Quirk::DriverVersion(12000),
            Quirk::NoPeerAccess,
        ];
        let charges = random.u8(..8) == 0;
        Self {
            cards: 1 + usize::from(random.u8(..3) == 0),
            card_bytes: if charges { 2 * GIB } else { GIB },
            charges,
            work: [Work::Immediate, Work::Late, Work::UntilWaited][random.usize(..3)],
            quirk: quirks.get(random.usize(..4 * quirks.len())).copied(),
            libraries_allocate: random.u8(..4) == 0,
        }
    }

    pub fn settings(self, seed: u64) -> Settings {
        let settings = Settings::new().cards(vec![self.card_bytes; self.cards]);
        let settings = settings.charges(self.charges).work(self.work).seed(seed);
        self.quirk.into_iter().fold(settings, Settings::quirk)
    }

    pub fn context_bytes(self) -> u64 {
        if self.charges { 524 * MIB } else { 0 }
    }

    pub fn has_version(self, version: u32) -> bool {
        !matches!(self.quirk, Some(Quirk::DriverVersion(own)) if own < version)
    }
}
