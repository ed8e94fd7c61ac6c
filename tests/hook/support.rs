//! Starts tallow on a simulated card, in a process of its own.

#![allow(unsafe_code)]

use std::sync::Arc;

use tallow::cudarc::driver::CudaContext;
use tallow::{Config, Device};
use tallow_sim::cuda::{Cuda, Event, Stream};
pub use tallow_sim::{Code, GIB, MIB, Settings, Sim};

/// The stream that candle uses.
pub const OWN: Stream = Stream::PER_THREAD;

/// A program with tallow installed and the first card's context current.
#[derive(Clone)]
pub struct Rig {
    pub sim: Sim,
    /// The driver as the program sees it, with tallow in front.
    pub cuda: Cuda,
    pub device: Device,
}

pub fn card(capacity: u64) -> Settings {
    Settings::new().cards([capacity])
}

pub fn run(settings: Settings, body: impl FnOnce(&Rig)) {
    run_with(settings, Config::default(), body);
}

pub fn run_with(settings: Settings, config: Config, body: impl FnOnce(&Rig)) {
    tallow_sim::isolated(settings, |sim| body(&start(sim, config)));
}

pub fn start(sim: Sim, config: Config) -> Rig {
    config.install().unwrap();
    let cuda = hooked(sim);
    cuda.bind(0).unwrap();
    let device = tallow::device(0).unwrap();
    Rig { sim, cuda, device }
}

pub fn hooked(sim: Sim) -> Cuda {
    through_tallow(sim.cuda())
}

pub fn through_tallow(driver: Cuda) -> Cuda {
    let find = |name: &_| {
        let entry = tallow::__private::entry_points()
            .iter()
            .find(|(known, _)| *known == name);
        entry.map(|&(_, address)| address)
    };
    // SAFETY: each entry point has the signature of the driver's function of that name.
    unsafe { driver.through(find) }
}

impl Rig {
    /// cudarc's hold on the first card. Its calls come to tallow through the shim.
    pub fn context(&self) -> Arc<CudaContext> {
        CudaContext::new(0).unwrap()
    }

    pub fn stream(&self) -> Stream {
        self.cuda.create_stream().unwrap()
    }

    /// Has `waiter` wait for all that is queued on `stream`.
    pub fn order(&self, stream: Stream, waiter: Stream) -> Event {
        let event = self.cuda.create_event().unwrap();
        self.cuda.record(event, stream).unwrap();
        self.cuda.wait_event(waiter, event).unwrap();
        event
    }

    /// Uses `bytes` on `stream`, frees them, and waits.
    pub fn step(&self, stream: Stream, bytes: u64) {
        self.use_and_free(stream, bytes);
        self.cuda.synchronize(stream).unwrap();
    }

    pub fn use_and_free(&self, stream: Stream, bytes: u64) {
        let block = self.allocate_on(stream, bytes);
        self.cuda.free_async(block, stream).unwrap();
    }

    pub fn reported_free(&self) -> u64 {
        self.cuda.memory_info().unwrap().0
    }

    /// A block on [`OWN`], with a kernel queued on it.
    #[track_caller]
    pub fn allocate(&self, bytes: u64) -> u64 {
        self.allocate_on(OWN, bytes)
    }

    /// A block with a kernel queued on it, which gives the race detector something to judge.
    #[track_caller]
    pub fn allocate_on(&self, stream: Stream, bytes: u64) -> u64 {
        let address = self.cuda.alloc_async(bytes, stream).unwrap();
        self.sim.kernel(stream, &[address]).unwrap();
        address
    }

    #[track_caller]
    pub fn free(&self, address: u64) {
        self.cuda.free_async(address, OWN).unwrap();
    }

    /// Blocks of `bytes` each until the card is full.
    pub fn fill(&self, bytes: u64) -> Vec<u64> {
        let allocate = || match self.cuda.alloc_async(bytes, OWN) {
            Err(Code::OUT_OF_MEMORY) => None,
            address => Some(address.unwrap()),
        };
        std::iter::from_fn(allocate).collect()
    }

    /// Frees every other block, and returns the rest.
    pub fn thin_out(&self, blocks: &[u64]) -> Vec<u64> {
        blocks.iter().step_by(2).for_each(|&block| self.free(block));
        blocks.iter().skip(1).step_by(2).copied().collect()
    }

    /// Writes to both ends of a block what only [`Self::assert_stamped`] of that block expects.
    pub fn stamp(&self, block: u64, bytes: u64) {
        for address in [block, block + bytes - 8] {
            self.cuda
                .write(address, &address.to_le_bytes(), OWN)
                .unwrap();
        }
    }

    #[track_caller]
    pub fn assert_stamped(&self, block: u64, bytes: u64) {
        for address in [block, block + bytes - 8] {
            assert_eq!(
                self.cuda.read(address, 8, OWN).unwrap(),
                address.to_le_bytes()
            );
        }
    }
}

/// A block on [`OWN`] that is freed when dropped, as a tensor is.
pub struct Owned<'a> {
    rig: &'a Rig,
    pub address: u64,
    pub bytes: u64,
}

impl Rig {
    #[track_caller]
    pub fn own(&self, bytes: u64) -> Owned<'_> {
        Owned {
            rig: self,
            address: self.allocate(bytes),
            bytes,
        }
    }

    /// Like [`Self::own`], with every byte set as only [`Owned::is_intact`] of that block expects.
    #[track_caller]
    pub fn patterned(&self, bytes: u64) -> Owned<'_> {
        let block = self.own(bytes);
        self.cuda
            .write(block.address, &block.pattern(), OWN)
            .unwrap();
        block
    }
}

impl Owned<'_> {
    pub fn is_intact(&self) -> bool {
        self.rig.cuda.read(self.address, self.bytes as usize, OWN) == Ok(self.pattern())
    }

    /// Its period is odd, so that bytes which move by whole pages or chunks show.
    pub fn pattern(&self) -> Vec<u8> {
        let period = (0..251)
            .chain(self.address.to_le_bytes())
            .collect::<Vec<_>>();
        let mut pattern = period.repeat(self.bytes as usize / period.len() + 1);
        pattern.truncate(self.bytes as usize);
        pattern
    }
}

impl Drop for Owned<'_> {
    fn drop(&mut self) {
        self.rig.free(self.address);
    }
}
