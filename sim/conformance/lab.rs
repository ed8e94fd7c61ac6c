//! A driver with a context, and the fixtures that work alike on a real and a simulated card.
#![allow(unsafe_code)]

use std::ffi::CStr;
use std::ops::Deref;
use std::thread;
use std::time::Duration;

use tallow_sim::cuda::{Context, Cuda, Function, Page, Stream};
use tallow_sim::{Code, MIB, Sim};

pub const PAGE: u64 = 2 * MIB;
/// How long a kernel runs when a question needs pending work.
pub const BUSY: Duration = Duration::from_millis(1500);

/// A kernel that runs for as many nanoseconds as its argument says. The driver compiles it.
const SPIN: &CStr = c"
.version 7.0
.target sm_50
.address_size 64
.visible .entry spin(.param .u64 nanoseconds)
{
    .reg .u64 %now, %end;
    .reg .pred %early;
    ld.param.u64 %end, [nanoseconds];
    mov.u64 %now, %globaltimer;
    add.u64 %end, %end, %now;
again:
    mov.u64 %now, %globaltimer;
    setp.lt.u64 %early, %now, %end;
    @%early bra again;
    ret;
}";

pub struct Lab {
    cuda: Cuda,
    pub context: Context,
    pub sim: Option<Sim>,
}

impl Deref for Lab {
    type Target = Cuda;

    fn deref(&self) -> &Cuda {
        &self.cuda
    }
}

impl Lab {
    pub fn open() -> crate::Result<Self> {
        let cuda = Cuda::open()?;
        let context = cuda
            .bind(0)
            .map_err(|code| format!("cannot use the first card: {code}"))?;
        Ok(Self {
            cuda,
            context,
            sim: Sim::attach(),
        })
    }

    pub fn describe(&self) -> Result<String, Code> {
        let (name, version) = (self.card_name(0)?, self.version()?);
        Ok(format!(
            "{name}, driver for CUDA {}.{}",
            version / 1000,
            version % 1000 / 10
        ))
    }

    pub fn spin_kernel(&self) -> Result<Function, Code> {
        self.function(self.load_module(SPIN)?, c"spin")
    }

    pub fn spin(&self, kernel: Function, time: Duration, stream: Stream) -> Result<(), Code> {
        // SAFETY: the kernel takes one 8-byte argument.
        unsafe { self.launch(kernel, &[time.as_nanos() as u64], stream) }
    }

    /// Keeps `stream` busy for `time`, with work that touches no memory.
    pub fn occupy_for(&self, time: Duration, stream: Stream) -> Result<(), Code> {
        let Some(sim) = self.sim else {
            return self.spin(self.spin_kernel()?, time, stream);
        };
        let held = sim.hold(stream, &[])?;
        thread::spawn(move || {
            thread::sleep(time);
            held.release();
        });
        Ok(())
    }

    pub fn occupy(&self, stream: Stream) -> Result<(), Code> {
        self.occupy_for(BUSY, stream)
    }

    /// A new non-blocking stream that stays busy for a while.
    pub fn busy_stream(&self) -> Result<Stream, Code> {
        let stream = self.create_stream()?;
        self.occupy(stream)?;
        Ok(stream)
    }

    /// `count` new pages, mapped side by side and accessible, with as much free room after them.
    pub fn mapped(&self, count: u64) -> Result<(u64, Vec<Page>), Code> {
        let address = self.reserve(2 * count * PAGE)?;
        let pages = (0..count).map(|index| {
            let page = self.create(PAGE, 0)?;
            self.map(address + index * PAGE, PAGE, page).map(|()| page)
        });
        let pages = pages.collect::<Result<_, _>>()?;
        self.set_access(address, count * PAGE, 0)?;
        Ok((address, pages))
    }

    /// Runs `body` on a new thread that has no context, and waits for that thread to end.
    pub fn unbound<T: Send>(&self, body: impl FnOnce() -> T + Send) -> T {
        thread::scope(|scope| scope.spawn(body).join().expect("questions do not panic"))
    }

    /// As [`Self::unbound`], with the context current.
    pub fn elsewhere<T: Send>(
        &self,
        body: impl FnOnce() -> Result<T, Code> + Send,
    ) -> Result<T, Code> {
        self.unbound(|| self.set_current(self.context).and_then(|()| body()))
    }
}
