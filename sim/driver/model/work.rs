//! Work on a stream: kernels, copies, memsets and host functions, and the memory they may touch.

use std::ffi::c_void;
use std::ops::Range;

use super::Driver;
use super::blocks::Captured;
use super::graph::Node;
use super::memory::Origin;
use super::stream::Key;
use crate::Result;
use crate::protocol::Rule;
use crate::support::clock::{Clock, Stamp};
use crate::support::contents::{Effect, JUNK, Rows, Span};
use crate::support::table::Handle;

/// Memory that work reads or writes.
#[derive(Clone)]
pub struct Touch {
    address: u64,
    /// `None` for a kernel's pointer, which may reach all of the block that it points into.
    bytes: Option<u64>,
    captured: Option<Captured>,
}

impl Touch {
    pub fn pointer(address: u64) -> Self {
        Self {
            address,
            bytes: None,
            captured: None,
        }
    }

    pub fn range(address: u64, bytes: u64) -> Self {
        Self {
            bytes: Some(bytes),
            ..Self::pointer(address)
        }
    }
}

/// Which memory of other cards work can reach.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Reach {
    /// Only what its card has been given access to.
    #[default]
    Kernel,
    /// Also other cards' plain and pooled memory.
    Copy,
    /// Whatever any card can reach.
    PeerCopy,
}

/// One side of a copy.
#[derive(Clone)]
pub enum Place {
    /// Memory that the driver knows: a card's, or pinned.
    Known(u64),
    /// The host's pageable memory, or a copy of it.
    Pageable(Span),
}

#[derive(Clone, Default)]
pub struct Job {
    touches: Vec<Touch>,
    effect: Option<Effect<Place>>,
    reach: Reach,
}

impl Job {
    pub fn kernel(touches: Vec<Touch>) -> Self {
        Self {
            touches,
            ..Self::default()
        }
    }

    pub fn fill(address: u64, bytes: u64, pattern: [u8; 4]) -> Self {
        let to = Place::Known(address);
        Self {
            effect: Some(Effect::Fill { to, bytes, pattern }),
            ..Self::kernel(vec![Touch::range(address, bytes)])
        }
    }

    pub fn copy(to: Place, from: Place, shape: Rows, reach: Reach) -> Self {
        let sides = [(&to, shape.to_pitch), (&from, shape.from_pitch)];
        let touches = sides.into_iter().filter_map(|(place, pitch)| match place {
            Place::Known(address) => Some(Touch::range(*address, shape.extent(pitch))),
            Place::Pageable(_) => None,
        });
        Self {
            touches: touches.collect(),
            effect: Some(Effect::Copy { to, from, shape }),
            reach,
        }
    }

    /// Where a copy or a memset writes. What a kernel writes is not known.
    fn target(&self) -> Option<u64> {
        match self.effect.as_ref()? {
            Effect::Fill { to, .. } | Effect::Copy { to, .. } | Effect::ReadBack { to, .. } => {
                match *to {
                    Place::Known(address) => Some(address),
                    Place::Pageable(_) => None,
                }
            }
        }
    }
}

/// A host function or a destructor, with its argument.
#[derive(Clone, Copy)]
pub struct HostCall {
    pub function: extern "C" fn(*mut c_void),
    pub data: usize,
}

/// A host call that another thread is to make.
#[derive(Clone)]
pub struct Callback {
    pub call: HostCall,
    pub after: Clock,
    /// The tick of the held work that keeps the stream waiting meanwhile.
    pub holds: Option<u64>,
}

impl Driver {
    /// Queues a job, or adds it to the stream's capture.
    pub fn submit(&mut self, stream: Handle, job: Job) -> Result {
        let key = self.operate(stream)?;
        self.submit_to(key, job, false);
        Ok(())
    }

    /// Returns the job's stamp, unless it was captured.
    pub fn submit_to(&mut self, key: Key, mut job: Job, held: bool) -> Option<Stamp> {
        if !self.is_capturing(key) {
            return Some(self.queue_job(key, &job, held));
        }
        for touch in &mut job.touches {
            touch.captured = self.capture_block(touch.address);
        }
        self.capture_node(key, Node::Job(job));
        None
    }

    pub(super) fn queue_job(&mut self, key: Key, job: &Job, held: bool) -> Stamp {
        if self.settings.harmless {
            self.clear_results(key, job);
        }
        let stamp = self.timelines.next_stamp(self.streams[key].timeline);
        if job.effect.is_none() {
            self.pace.launch(stamp.tick);
        }
        for touch in job.touches.iter().filter(|touch| touch.bytes != Some(0)) {
            let captured = touch.captured.as_ref();
            let ended = captured.and_then(|block| self.replay_block(block, stamp));
            let range = ended.unwrap_or_else(|| {
                let block = touch.bytes.is_none().then(|| self.block_at(touch.address));
                let end = touch.address.saturating_add(touch.bytes.unwrap_or(1));
                let range = block.flatten().unwrap_or(touch.address..end);
                self.use_block(&range, stamp);
                range
            });
            if let Err((rule, message)) = self.use_regions(key, &range, job.reach, stamp) {
                self.violation_at(range.start, rule, format_args!("{range:x?} {message}"));
            }
        }
        if let Some(target) = job.target().filter(|&target| self.is_read_only(target)) {
            let message = format_args!("{target:#x} is written to, but may only be read");
            self.violation_at(target, Rule::NoAccess, message);
        }
        if let Some(Effect::Copy { to, from, shape }) = &job.effect
            && self.is_on_card(to)
            && !self.is_on_card(from)
        {
            self.calls.bytes_uploaded += shape.width * shape.rows;
        }
        let effect = job.effect.as_ref().and_then(|e| self.resolve_effect(e));
        self.enqueue(key, effect, held)
    }

    fn is_read_only(&self, address: u64) -> bool {
        let origin = self.region_at(address).map(|(_, region)| region.origin);
        matches!(
            origin,
            Some(Origin::Mapped {
                access: 1..,
                writers: 0
            })
        )
    }

    /// A block that is first used by a kernel, or first read, stands for a kernel's result. It must
    /// not show what an earlier block has left there.
    fn clear_results(&mut self, key: Key, job: &Job) {
        let written = job.target();
        for touch in job
            .touches
            .iter()
            .filter(|one| Some(one.address) != written)
        {
            if let Some(Range { start, end }) = self.unused_block_at(touch.address) {
                let (bytes, pattern) = (end - start, [JUNK; 4]);
                let to = self.span(start, bytes);
                if !to.is_empty() {
                    self.enqueue(key, Some(Effect::Fill { to, bytes, pattern }), false);
                }
            }
        }
    }

    fn is_on_card(&self, place: &Place) -> bool {
        let &Place::Known(address) = place else {
            return false;
        };
        (self.region_at(address)).is_some_and(|(_, region)| self.home(region).is_some())
    }

    fn is_store(&self, place: &Place) -> bool {
        let &Place::Known(address) = place else {
            return false;
        };
        (self.region_at(address)).is_some_and(|(_, one)| self.physical[one.physical].is_store)
    }

    fn use_regions(
        &mut self,
        key: Key,
        range: &Range<u64>,
        reach: Reach,
        stamp: Stamp,
    ) -> std::result::Result<(), (Rule, &'static str)> {
        const UNMAPPED: (Rule, &str) = (Rule::UnmappedAddress, "is not all mapped");
        let context = &self.contexts[self.streams[key].context];
        let mut next = range.start;
        while next < range.end {
            let found = self.regions.range_mut(..=next).next_back();
            let (_, region) = found.filter(|(_, r)| next < r.end).ok_or(UNMAPPED)?;
            region.uses.add(stamp);
            next = region.end;

            let home = self.physical[region.physical].card.unwrap_or(context.card);
            let includes_own_card = |cards: u64| cards >> context.card & 1 == 1;
            let can_reach = match region.origin {
                Origin::Graph { is_live: false, .. } => return Err(UNMAPPED),
                Origin::Pooled { allocated, .. }
                    if !self.timelines.is_behind(stamp.timeline, allocated) =>
                {
                    return Err((Rule::UseBeforeAllocation, "may not be allocated yet"));
                }
                Origin::Mapped { access, .. } if reach == Reach::PeerCopy => access != 0,
                Origin::Mapped { access, .. } => includes_own_card(access),
                _ if home == context.card || reach != Reach::Kernel => true,
                Origin::Pooled { pool, .. } => includes_own_card(self.pools[pool].access),
                Origin::Plain { .. } => context.peers >> home & 1 == 1,
                _ => false,
            };
            if !can_reach {
                return Err((Rule::NoAccess, "is not accessible to the stream's card"));
            }
        }
        Ok(())
    }

    /// Binds an effect to the bytes now behind its addresses, unless it would change none.
    fn resolve_effect(&self, effect: &Effect<Place>) -> Option<Effect> {
        let span = |place: &Place, bytes| match place {
            Place::Known(address) => self.span(*address, bytes),
            Place::Pageable(span) => span.clone(),
        };
        let target = |place, bytes| Some(span(place, bytes)).filter(|span| !span.is_empty());
        Some(match *effect {
            Effect::Fill {
                ref to,
                bytes,
                pattern,
            } => Effect::Fill {
                to: target(to, bytes)?,
                bytes,
                pattern,
            },
            Effect::Copy {
                ref to,
                ref from,
                shape,
            }
            | Effect::ReadBack {
                ref to,
                ref from,
                shape,
            } => {
                let is_read_back =
                    self.is_on_card(from) && !self.is_on_card(to) && !self.is_store(to);
                let to = target(to, shape.extent(shape.to_pitch))?;
                let from = span(from, shape.extent(shape.from_pitch));
                match is_read_back && self.settings.harmless {
                    true => Effect::ReadBack { to, from, shape },
                    false => Effect::Copy { to, from, shape },
                }
            }
        })
    }

    pub fn submit_host_call(&mut self, stream: Handle, call: HostCall) -> Result {
        let key = self.operate(stream)?;
        if self.is_capturing(key) {
            self.capture_node(key, Node::Host(call));
        } else {
            self.queue_host_call(key, call);
        }
        Ok(())
    }

    pub(super) fn queue_host_call(&mut self, key: Key, call: HostCall) {
        let after = self.work_on(key).clone();
        let holds = Some(self.enqueue(key, None, true).tick);
        self.schedule(Callback { call, after, holds });
    }

    pub(super) fn schedule(&mut self, callback: Callback) {
        self.new_callbacks.push(self.callbacks.insert(callback));
    }
}
