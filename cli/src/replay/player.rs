//! Takes the steps of a cold pass, one by one, and checks each.

use std::collections::BTreeMap;
use std::sync::{Mutex, mpsc};
use std::thread;

use foldhash::HashMap;
use tallow_sim::Code;
use tallow_sim::cuda::{Event, Stream};

use super::card::Card;
use super::program::{Kind, Step};

/// Why a pass ended early.
pub enum Stop {
    OutOfMemory,
    Violation(String),
}

impl From<Code> for Stop {
    fn from(code: Code) -> Self {
        Self::Violation(format!("a call to the driver failed: {code}"))
    }
}

pub struct Player {
    card: Card,
    holds_work: bool,
    /// By the trace's stream number.
    pub streams: Vec<Stream>,
    /// By slot.
    pub addresses: Vec<u64>,
    /// Steps completed so far.
    pub taken: usize,
    /// Each live block's end, by its start.
    live: BTreeMap<u64, u64>,
    /// By slot: what a block's own stream did to it, which a stream that frees it must wait for.
    handovers: HashMap<u32, Event>,
}

impl Player {
    pub fn new(card: Card, streams: Vec<Stream>, slots: usize, holds_work: bool) -> Self {
        Self {
            card,
            holds_work,
            streams,
            addresses: vec![0; slots],
            taken: 0,
            live: BTreeMap::new(),
            handovers: HashMap::default(),
        }
    }

    pub fn play(&mut self, steps: &[Step]) -> Result<(), Stop> {
        for step in steps {
            let stream = self.streams[usize::from(step.stream)];
            match step.kind {
                Kind::Allocate | Kind::AllocateShared | Kind::AllocatePlainly => {
                    self.allocate(step, stream)?
                }
                Kind::FreePlainly => self.free_plainly(step)?,
                Kind::Free => self.free(step, stream)?,
                Kind::Wait => self.card.cuda.synchronize(stream)?,
            }
            self.taken += 1;
        }
        Ok(())
    }

    fn allocate(&mut self, step: &Step, stream: Stream) -> Result<(), Stop> {
        let Card { sim, cuda } = self.card;
        let is_plain = step.kind == Kind::AllocatePlainly;
        let outcome = match is_plain {
            true => cuda.alloc(step.bytes),
            false => cuda.alloc_async(step.bytes, stream),
        };
        let address = match outcome {
            Err(Code::OUT_OF_MEMORY) => return Err(Stop::OutOfMemory),
            result => result?,
        };
        self.addresses[step.slot as usize] = address;
        if step.bytes == 0 {
            return Ok(());
        }
        let end = address + step.bytes;
        let below = self.live.range(..end).next_back();
        if address == 0 || below.is_some_and(|(_, &other_end)| other_end > address) {
            return Err(Stop::Violation(format!(
                "the block at {address:#x} is null or overlaps a live one"
            )));
        }
        self.live.insert(address, end);
        if self.holds_work && !is_plain {
            sim.kernel(stream, &[address])?;
        }
        if step.kind == Kind::AllocateShared {
            let event = cuda.create_event()?;
            cuda.record(event, stream)?;
            self.handovers.insert(step.slot, event);
        }
        Ok(())
    }

    fn free(&mut self, step: &Step, stream: Stream) -> Result<(), Stop> {
        let Card { sim, cuda } = self.card;
        let address = self.addresses[step.slot as usize];
        if let Some(event) = self.handovers.remove(&step.slot) {
            cuda.wait_event(stream, event)?;
            cuda.destroy_event(event)?;
        }
        if self.live.remove(&address).is_some() && self.holds_work {
            sim.kernel(stream, &[address])?;
        }
        Ok(cuda.free_async(address, stream)?)
    }

    fn free_plainly(&mut self, step: &Step) -> Result<(), Stop> {
        let address = self.addresses[step.slot as usize];
        self.live.remove(&address);
        Ok(self.card.cuda.free(address)?)
    }
}

/// A thread for each stream. They take turns, so that the order of the trace is kept.
pub struct Crew<'a> {
    inboxes: Vec<mpsc::Sender<&'a [Step]>>,
    results: mpsc::Receiver<Result<(), Stop>>,
}

impl<'a> Crew<'a> {
    /// The threads end when the crew is dropped.
    pub fn start(
        scope: &'a thread::Scope<'a, '_>,
        card: Card,
        player: &'a Mutex<Player>,
        streams: usize,
    ) -> Self {
        let (outbox, results) = mpsc::channel();
        let start_thread = |_| {
            let (inbox, turns) = mpsc::channel();
            let outbox = outbox.clone();
            scope.spawn(move || {
                let bound = card.cuda.bind(0);
                let play = |steps| {
                    bound?;
                    player.lock().expect("no turn panics").play(steps)
                };
                turns
                    .into_iter()
                    .try_for_each(|steps| outbox.send(play(steps)))
            });
            inbox
        };
        Self {
            inboxes: (0..streams).map(start_thread).collect(),
            results,
        }
    }

    pub fn play(&self, steps: &'a [Step]) -> Result<(), Stop> {
        steps
            .chunk_by(|step, next| step.stream == next.stream)
            .try_for_each(|turn| {
                self.inboxes[usize::from(turn[0].stream)]
                    .send(turn)
                    .expect("the thread lives as long as the crew");
                self.results.recv().expect("every turn has a result")
            })
    }
}
