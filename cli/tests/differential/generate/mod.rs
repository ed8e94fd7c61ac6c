//! Makes a program from a seed, by proposing short runs of steps and keeping those that are allowed.

mod proposals;

use fastrand::Rng;

use crate::program::Action::*;
use crate::program::{self, Action, Caller, Machine, On, Program, Step, THREADS};
use crate::rules::{MAX_WORK, State};
use proposals::PROPOSALS;

const STREAMS: usize = 4;
const BLOCKS: usize = 12;
const HOLDS: usize = 2;
const GRAPHS: usize = 3;
/// One more event than these serves to pass work from stream to stream.
const EVENTS: usize = 3;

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
}
