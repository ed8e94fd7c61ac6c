//! The driver's state and rules. Nothing here blocks: a call that must wait returns the work.

pub mod array;
pub mod blocks;
pub mod calls;
pub mod capture;
pub mod card;
pub mod context;
pub mod event;
pub mod graph;
pub mod journal;
pub mod library;
pub mod memo;
pub mod memory;
pub mod module;
pub mod owners;
pub mod pool;
pub mod stream;
pub mod thread;
pub mod vmm;
pub mod work;

use std::collections::BTreeMap;
use std::fmt::Display;

use crate::protocol::sharing::Sharing;
use crate::protocol::{Code, Quirk, Rule, Settings};
use crate::support::clock::Clock;
use crate::support::pace::Pace;
use crate::support::space::Space;
use crate::support::table::{Handle, Table};
use crate::support::timelines::Timelines;

/// The version that the driver reports unless a quirk makes it older.
const VERSION: u32 = 13000;

/// Everything that the driver knows. Each module of the model adds the methods of its topic.
pub struct Driver {
    pub settings: Settings,
    pub initialised: bool,
    /// A kernel has faulted, so all further work fails.
    pub faulted: bool,
    pub calls: calls::Calls,
    pub journal: journal::Journal,
    pub timelines: Timelines,
    /// The last launch of a module's kernel on each stream.
    pub launches: Clock,
    pub cards: Vec<card::Card>,
    sharing: Option<Sharing>,
    pub pace: Pace,
    pub owners: owners::Owners,
    pub contexts: Table<context::Context>,
    /// Each thread's pushed contexts, below its current one.
    context_stacks: BTreeMap<u64, Vec<Handle>>,
    pub streams: stream::Streams,
    pub events: Table<event::Event>,
    space: Space,
    /// The size of each reservation, by address.
    pub reservations: BTreeMap<u64, u64>,
    regions: BTreeMap<u64, memory::Region>,
    physical: Table<memory::Physical>,
    pub mappings: u64,
    arrays: Table<array::Array>,
    pools: Table<pool::Pool>,
    blocks: BTreeMap<u64, blocks::Block>,
    captures: BTreeMap<u64, capture::Capture>,
    graphs: Table<graph::Graph>,
    executables: Table<graph::Executable>,
    user_objects: Table<graph::UserObject>,
    modules: Table<module::Module>,
    functions: Table<module::Function>,
    libraries: Table<library::Object>,
    /// The PTX of each NVRTC program.
    pub programs: Table<String>,
    pub callbacks: Table<work::Callback>,
    /// Callbacks that have no thread yet.
    pub new_callbacks: Vec<Handle>,
    last_id: u64,
}

impl Driver {
    pub fn new(settings: Settings) -> Self {
        let mut pools = Table::new(1);
        let cards = card::visible(&settings)
            .into_iter()
            .enumerate()
            .map(|(card, number)| {
                card::Card::new(
                    number,
                    settings.cards[number],
                    pools.insert(pool::Pool::new(card)),
                )
            });
        Self {
            initialised: false,
            faulted: false,
            calls: calls::Calls::default(),
            journal: journal::Journal::new(settings.journal.clone()),
            timelines: Timelines::new(settings.work, settings.seed),
            cards: cards.collect(),
            sharing: settings.sharing(),
            pace: Pace::new(settings.pace),
            owners: owners::Owners::default(),
            pools,
            contexts: Table::new(2),
            context_stacks: BTreeMap::new(),
            streams: stream::Streams::new(3, 4),
            events: Table::new(5),
            space: Space::new(memory::DEVICE_ADDRESSES),
            reservations: BTreeMap::new(),
            regions: BTreeMap::new(),
            physical: Table::new(6),
            mappings: 0,
            arrays: Table::new(15),
            launches: Clock::default(),
            blocks: BTreeMap::new(),
            captures: BTreeMap::new(),
            graphs: Table::new(7),
            executables: Table::new(8),
            user_objects: Table::new(9),
            modules: Table::new(10),
            functions: Table::new(11),
            libraries: Table::new(12),
            programs: Table::new(13),
            callbacks: Table::new(14),
            new_callbacks: Vec::new(),
            last_id: 0,
            settings,
        }
    }

    pub fn has(&self, quirk: Quirk) -> bool {
        self.settings.quirks.contains(&quirk)
    }

    pub fn version(&self) -> u32 {
        let older = self.settings.quirks.iter().find_map(|quirk| match quirk {
            Quirk::DriverVersion(version) => Some(*version),
            _ => None,
        });
        older.unwrap_or(VERSION)
    }

    /// Answers a query.
    pub fn poll(&mut self, work: &Clock) -> bool {
        self.pace.remaining(work).is_none() && self.timelines.poll(work)
    }

    /// Like [`Self::violation`], and names the owner of `address`.
    fn violation_at(&mut self, address: u64, rule: Rule, message: impl Display) {
        let owner = self.owners.describe(address);
        self.violation(rule, format_args!("{message}{owner}"));
    }

    /// Records that the call in progress broke `rule`.
    pub fn violation(&mut self, rule: Rule, message: impl Display) {
        let call = self.calls.current.name;
        self.journal
            .violation(rule, format_args!("{call}: {message}"));
    }

    /// The error for a handle that names nothing. Unless it is null, a real driver might crash.
    fn stale(&mut self, what: &str, handle: Handle) -> Code {
        if handle != 0 {
            let message = format_args!("{handle:#x} is not a live {what}");
            self.violation(Rule::StaleHandle, message);
        }
        Code::INVALID_HANDLE
    }

    /// A number that this process has not seen before.
    fn new_id(&mut self) -> u64 {
        self.last_id += 1;
        self.last_id
    }
}
