//! Makes a program from a seed, by proposing short runs of steps and keeping those that are allowed.

use fastrand::Rng;
use tallow_sim::MIB;

use crate::program::Action::*;
use crate::program::{self, Action, Caller, CopyKind, Machine, On, Program, Source, Step, THREADS};
use crate::rules::{MAX_WORK, State};

const STREAMS: usize = 4;
const BLOCKS: usize = 12;
const HOLDS: usize = 2;
const GRAPHS: usize = 3;
/// One more event than these serves to pass work from stream to stream.
const EVENTS: usize = 3;

type Proposal = fn(&mut Generator) -> Vec<Step>;

/// Each with its weight. A program has the first four and about half of the rest, since what is
/// left out lets the other steps meet more often.
const PROPOSALS: [(usize, Proposal); 17] = [
    (20, Generator::allocate),
    (20, Generator::free),
    (12, Generator::touch),
    (4, Generator::streams),
    (8, Generator::holds),
    (6, Generator::overtake),
    (5, Generator::waits),
    (8, Generator::events),
    (6, Generator::allocate_elsewhere),
    (12, Generator::copy),
    (12, Generator::captures),
    (2, Generator::pools),
    (2, Generator::peers),
    (2, Generator::contexts),
    (2, Generator::queries),
    (2, Generator::threads),
    (4, Generator::temporary),
];

pub fn program(seed: u64) -> Program {
    let mut generator = Generator::new(seed);
    let random = &mut generator.random;
    let chosen = (0..)
        .zip(PROPOSALS)
        .filter(|&(index, _)| index < 4 || random.bool());
    let proposals: Vec<_> = chosen
        .flat_map(|(_, (weight, make))| vec![make; weight])
        .collect();
    let length = random.usize(20..MAX_WORK / 2);
    for _ in 0..20 * length {
        if generator.steps.len() < length {
            let steps = generator.pick(&proposals)(&mut generator);
            generator.offer(steps);
        }
    }
    generator.finish();
    Program {
        seed,
        steps: generator.steps,
    }
}

struct Generator {
    random: Rng,
    machine: Machine,
    state: State,
    steps: Vec<Step>,
    callers: Vec<Caller>,
    threads: usize,
    /// Where each block was last used, and where the latest capture began and now is.
    last_uses: [Step; BLOCKS],
    capture: Option<[Step; 2]>,
}

impl Generator {
    fn new(seed: u64) -> Self {
        let (mut random, machine) = (Rng::with_seed(seed), Machine::new(seed));
        let others = [Caller::Respelled, Caller::Library, Caller::Runtime];
        let others = others.into_iter().filter(|_| random.u8(..3) == 0);
        let callers = others.chain([Caller::Program; 3]).collect();
        let nowhere = Step {
            thread: 0,
            context: 0,
            caller: Caller::Program,
            stream: On::Legacy,
            action: Progress,
            seen: Vec::new(),
        };
        Self {
            threads: random.usize(1..=THREADS),
            random,
            machine,
            state: State::new(machine),
            steps: Vec::new(),
            callers,
            last_uses: std::array::from_fn(|_| nowhere.clone()),
            capture: None,
        }
    }

    fn offer(&mut self, steps: Vec<Step>) {
        let Some(state) = self.state.after(&steps) else {
            return;
        };
        self.state = state;
        for step in steps {
            match step.action {
                Allocate { block, .. }
                | Fill { block, .. }
                | Kernel(block)
                | Hold {
                    block: Some(block), ..
                } => self.last_uses[block] = step.clone(),
                Copy { to, from, .. } => {
                    self.last_uses[to] = step.clone();
                    self.last_uses[from] = step.clone();
                }
                BeginCapture { .. } => self.capture = Some([step.clone(), step.clone()]),
                SwitchCapture => self.capture.as_mut().expect("it has begun")[1] = step.clone(),
                EndCapture(_) => self.capture = None,
                _ => {}
            }
            self.steps.push(step);
        }
    }

    /// Lets all work finish, and reads every block.
    fn finish(&mut self) {
        for graph in 0..=GRAPHS {
            let steps = self.end_capture(graph);
            self.offer(steps);
        }
        let base = Step {
            stream: On::Legacy,
            caller: Caller::Program,
            ..self.last_uses[0].clone()
        };
        let ending = (0..HOLDS)
            .map(Release)
            .chain([Wait(program::Wait::Context)]);
        for action in ending.chain((0..BLOCKS).map(Read)) {
            let steps = (0..3).map(|context| Step {
                context,
                action,
                ..base.clone()
            });
            let mut allowed = steps.map(|step| vec![step]);
            match action {
                Wait(_) => allowed.for_each(|steps| self.offer(steps)),
                _ => {
                    let first = allowed.find(|steps| self.state.after(steps).is_some());
                    self.offer(first.unwrap_or_default());
                }
            }
        }
    }

    fn pick<T: Clone>(&mut self, choices: &[T]) -> T {
        choices[self.random.usize(..choices.len())].clone()
    }

    fn one_in(&mut self, odds: u8) -> bool {
        self.random.u8(..odds) == 0
    }

    /// A thread, context and stream.
    fn place(&mut self) -> Step {
        if let Some([_, head]) = self.capture.clone().filter(|_| self.random.bool()) {
            return head;
        }
        let created = On::Stream(self.random.usize(..STREAMS));
        let stream = self.pick(&[
            On::Legacy,
            On::PerThread,
            created,
            created,
            created,
            created,
        ]);
        let any = self.pick(&[0, 0, 1, 2]);
        Step {
            thread: self.random.usize(..self.threads),
            context: self.state.context_of(stream).unwrap_or(any),
            stream,
            ..self.last_uses[0].clone()
        }
    }

    fn at(&mut self, place: &Step, action: Action) -> Step {
        let caller = self.pick(&self.callers.clone());
        Step {
            caller,
            action,
            ..place.clone()
        }
    }

    fn anywhere(&mut self, choices: &[Action]) -> Vec<Step> {
        let (place, action) = (self.place(), self.pick(choices));
        vec![self.at(&place, action)]
    }

    /// The steps that put `to` behind `from`, on the card or through the host.
    fn bridge(&mut self, from: &Step, to: &Step) -> Vec<Step> {
        use program::Wait::*;
        let waits = [
            Stream,
            PollStream,
            Context,
            Event(EVENTS),
            PollEvent(EVENTS),
        ];
        let wait = self.pick(&waits);
        let last = match self.random.u8(..8) {
            0 => return Vec::new(),
            1..=4 => self.at(to, WaitEvent(EVENTS)),
            _ if matches!(wait, Event(_) | PollEvent(_)) => self.at(to, Wait(wait)),
            _ => return vec![self.at(from, Wait(wait))],
        };
        let (create, record) = (
            self.at(from, CreateEvent(EVENTS)),
            self.at(from, Record(EVENTS)),
        );
        vec![create, record, last, self.at(from, DestroyEvent(EVENTS))]
    }

    /// An action on a block: where it was last used, or in another place that is put behind that.
    fn on_block(&mut self, block: usize, action: Action) -> Vec<Step> {
        let last = self.last_uses[block].clone();
        if !self.one_in(3) {
            return vec![self.at(&last, action)];
        }
        let place = self.place();
        let mut steps = self.bridge(&last, &place);
        steps.push(self.at(&place, action));
        steps
    }

    fn size(&mut self, context: usize) -> u64 {
        let most = match self.random.u8(..8) {
            0 => 4096,
            1 => MIB,
            2 | 3 => 16 * MIB,
            4 | 5 => self.machine.card_bytes / 8,
            _ => self.state.room_in(context).max(1),
        };
        let earlier = self
            .steps
            .iter()
            .rev()
            .filter_map(|step| match step.action {
                Allocate { bytes, .. } => Some(bytes),
                _ => None,
            });
        let repeated = earlier.take(1 + self.random.usize(..4)).last();
        match self.random.u8(..8) {
            0 => most,
            1 | 2 => repeated.unwrap_or(most),
            _ => self.random.u64(1..=most),
        }
    }

    fn allocate_from(&mut self, source: Source, block: usize) -> Vec<Step> {
        let place = self.place();
        let bytes = self.size(place.context);
        let mut steps = vec![self.at(
            &place,
            Allocate {
                block,
                bytes,
                source,
            },
        )];
        if matches!(place.stream, On::Stream(_)) && self.one_in(10) {
            steps[0].context = self.random.usize(..3);
        }
        if source != Source::Array && !self.one_in(8) {
            let value = self.random.u8(..);
            steps.push(self.at(&place, Fill { block, value }));
        }
        steps
    }

    fn allocate(&mut self) -> Vec<Step> {
        let block = self.random.usize(..BLOCKS);
        self.allocate_from(Source::Async, block)
    }

    fn allocate_elsewhere(&mut self) -> Vec<Step> {
        use Source::*;
        let source = self.pick(&[
            DefaultPool,
            OwnPool,
            Plain,
            Plain,
            Pitched,
            Array,
            Managed,
            Pages,
        ]);
        let block = self.random.usize(..BLOCKS);
        self.allocate_from(source, block)
    }

    fn temporary(&mut self) -> Vec<Step> {
        let block = self.random.usize(..BLOCKS);
        let mut steps = self.allocate_from(Source::Async, block);
        steps.push(self.at(&steps[0], FreeAsync(block)));
        steps
    }

    fn free(&mut self) -> Vec<Step> {
        let block = self.random.usize(..BLOCKS);
        let action = if self.one_in(4) {
            Free(block)
        } else {
            FreeAsync(block)
        };
        self.on_block(block, action)
    }

    fn touch(&mut self) -> Vec<Step> {
        let (block, value) = (self.random.usize(..BLOCKS), self.random.u8(..));
        let action = self.pick(&[
            Kernel(block),
            Kernel(block),
            Fill { block, value },
            Read(block),
        ]);
        self.on_block(block, action)
    }

    fn copy(&mut self) -> Vec<Step> {
        let (to, from) = (self.random.usize(..BLOCKS), self.random.usize(..BLOCKS));
        let kind = self.pick(&[CopyKind::DeviceToDevice, CopyKind::Unified, CopyKind::Peer]);
        let mut sides = [to, from].map(|block| self.last_uses[block].clone());
        self.random.shuffle(&mut sides);
        let mut steps = self.bridge(&sides[0], &sides[1]);
        steps.push(self.at(&sides[1], Copy { to, from, kind }));
        steps
    }

    fn streams(&mut self) -> Vec<Step> {
        let create = CreateStream {
            blocking: self.one_in(4),
        };
        match self.one_in(6) {
            true => self.anywhere(&[DestroyStream, ReplaceStream]),
            false => self.anywhere(&[create]),
        }
    }

    fn holds(&mut self) -> Vec<Step> {
        let (hold, block) = (self.random.usize(..HOLDS), self.random.usize(..BLOCKS));
        match self.random.u8(..5) {
            0 => self.anywhere(&[Release(hold)]),
            1 => self.on_block(
                block,
                Hold {
                    hold,
                    block: Some(block),
                },
            ),
            2 => self.anywhere(&[Hold { hold, block: None }]),
            // A wait that the holds do not concern, unless tallow has made them.
            _ => self.anywhere(&[Wait(program::Wait::Stream)]),
        }
    }

    /// A stream frees a block and is then held, while another needs the memory and is waited for.
    fn overtake(&mut self) -> Vec<Step> {
        let (hold, block) = (self.random.usize(..HOLDS), self.random.usize(..BLOCKS));
        let mut steps = self.on_block(block, FreeAsync(block));
        let (freed, other) = (steps[steps.len() - 1].clone(), self.place());
        if self.one_in(3) {
            steps.push(self.at(&freed, Wait(program::Wait::Stream)));
        }
        steps.push(self.at(&freed, Hold { hold, block: None }));
        let room = self
            .state
            .after(&steps)
            .map_or(0, |state| state.room_in(other.context));
        let bytes = 1 + self.random.u64(room / 2..=room);
        let source = self.pick(&[Source::Async, Source::Async, Source::Plain]);
        let (allocate, wait) = (
            Allocate {
                block,
                bytes,
                source,
            },
            Wait(program::Wait::Stream),
        );
        steps.extend([allocate, Kernel(block), wait].map(|action| self.at(&other, action)));
        if !self.one_in(3) {
            steps.push(self.at(&other, Release(hold)));
        }
        steps
    }

    fn any_wait(&mut self) -> program::Wait {
        use program::Wait::*;
        let event = self.random.usize(..EVENTS);
        self.pick(&[
            Stream,
            PollStream,
            Event(event),
            PollEvent(event),
            Context,
            NamedContext,
        ])
    }

    fn waits(&mut self) -> Vec<Step> {
        let wait = self.any_wait();
        self.anywhere(&[Wait(wait), Wait(wait), Progress, HostFunction])
    }

    fn events(&mut self) -> Vec<Step> {
        let event = self.random.usize(..EVENTS);
        let actions = [
            CreateEvent,
            DestroyEvent,
            Record,
            RecordByLaunch,
            RecordContext,
            WaitEvent,
            QueryEvent,
        ];
        self.anywhere(&actions.map(|action| action(event)))
    }

    fn threads(&mut self) -> Vec<Step> {
        let (wait, bytes) = (self.any_wait(), self.size(0).div_ceil(THREADS as u64 + 1));
        self.anywhere(&[EndThread, WaitAside(wait), WaitAside(wait), Burst { bytes }])
    }

    fn end_capture(&mut self, graph: usize) -> Vec<Step> {
        let Some([first, head]) = self.capture.clone() else {
            return Vec::new();
        };
        let back = (first.stream != head.stream).then(|| self.at(&first, SwitchCapture));
        back.into_iter()
            .chain([self.at(&first, EndCapture(graph))])
            .collect()
    }

    fn captures(&mut self) -> Vec<Step> {
        let (graph, mode) = (self.random.usize(..GRAPHS), self.random.usize(..3));
        match (self.capture.is_some(), self.random.u8(..8)) {
            (true, 0) => self.end_capture(graph),
            (true, 1 | 2) => {
                let mut steps = self.end_capture(graph);
                let ended = steps[steps.len() - 1].clone();
                steps.push(self.at(&ended, Launch(graph)));
                steps
            }
            (true, 3 | 4) => self.anywhere(&[SwitchCapture]),
            (true, _) => self.temporary(),
            (false, 0 | 1) => self.anywhere(&[BeginCapture { mode }]),
            (false, 2 | 3) => self.anywhere(&[
                SetCaptureMode(mode),
                Upload(graph),
                DestroyGraph(graph),
                TrimGraphs,
            ]),
            (false, _) => {
                let (last, place) = (self.pick(&self.last_uses.clone()), self.place());
                let mut steps = match self.one_in(3) {
                    true => vec![self.at(&place, Wait(program::Wait::Context))],
                    false => self.bridge(&last, &place),
                };
                steps.push(self.at(&place, Launch(graph)));
                steps
            }
        }
    }

    fn pools(&mut self) -> Vec<Step> {
        let (threshold, own) = (self.pick(&[0, 64 * MIB, u64::MAX]), self.one_in(3));
        self.anywhere(&[SetReleaseThreshold(threshold), TrimPool, UseOwnPool(own)])
    }

    fn peers(&mut self) -> Vec<Step> {
        self.anywhere(&[OpenPool, EnablePeer])
    }

    fn contexts(&mut self) -> Vec<Step> {
        self.anywhere(&[
            CreateContext,
            DestroyContext,
            Reset,
            ReleaseLast,
            RetainAndRelease,
        ])
    }

    fn queries(&mut self) -> Vec<Step> {
        let block = self.random.usize(..BLOCKS);
        let source = self.pick(&[Source::Plain, Source::Pages, Source::Array]);
        self.anywhere(&[Describe(block), Describe(block), TakeFreeMemory(source)])
    }
}
