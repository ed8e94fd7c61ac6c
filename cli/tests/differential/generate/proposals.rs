//! The short runs of steps that a program is made of.

use tallow_sim::MIB;

use super::{BLOCKS, EVENTS, GRAPHS, Generator, HOLDS};
use crate::program::Action::*;
use crate::program::{self, CopyKind, On, Source, Step, THREADS};

pub(super) type Proposal = fn(&mut Generator) -> Vec<Step>;

/// Each with its weight. A program has the first four and about half of the rest, since what is
/// left out lets the other steps meet more often.
pub(super) const PROPOSALS: [(usize, Proposal); 17] = [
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

impl Generator {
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

    pub(super) fn end_capture(&mut self, graph: usize) -> Vec<Step> {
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
