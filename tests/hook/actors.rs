//! What else a program has: other threads, graphs and a log.

use std::sync::Mutex;
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use tallow_sim::cuda::{CaptureMode, Context, Cuda, Executable, Stream};

use crate::support::*;

type Task = Box<dyn FnOnce(&Rig) + Send>;

/// A thread that stays alive, and idle, between the tasks that it is given.
pub struct Worker {
    tasks: Sender<Task>,
    thread: JoinHandle<()>,
}

impl Worker {
    /// Has the thread run `task`, and returns at once.
    #[must_use = "a task that panics is noticed only when its result is read"]
    pub fn start<T: Send + 'static>(
        &self,
        task: impl FnOnce(&Rig) -> T + Send + 'static,
    ) -> Receiver<T> {
        let (sender, result) = mpsc::channel();
        let task = move |rig: &Rig| drop(sender.send(task(rig)));
        self.tasks.send(Box::new(task)).unwrap();
        result
    }

    #[track_caller]
    pub fn run<T: Send + 'static>(&self, task: impl FnOnce(&Rig) -> T + Send + 'static) -> T {
        self.start(task).recv().unwrap()
    }

    /// Returns once the thread's destructors have run.
    pub fn exit(self) {
        drop(self.tasks);
        self.thread.join().unwrap();
    }
}

impl Rig {
    /// Trims the default pool as a program must beside a capture, which a card otherwise refuses.
    pub fn trim_pool_relaxed(&self, card: usize, keep: u64) {
        let pool = self.cuda.default_pool(card).unwrap();
        let mode = self.cuda.exchange_capture_mode(CaptureMode::Relaxed);
        self.cuda.trim_pool(pool, keep).unwrap();
        self.cuda.exchange_capture_mode(mode.unwrap()).unwrap();
    }

    /// A thread with the same context current as this one.
    pub fn worker(&self) -> Worker {
        self.worker_in(self.cuda.current().unwrap())
    }

    pub fn worker_in(&self, context: Context) -> Worker {
        let (tasks, queue) = mpsc::channel::<Task>();
        let rig = self.clone();
        let thread = thread::spawn(move || {
            rig.cuda.set_current(context).unwrap();
            queue.into_iter().for_each(|task| task(&rig));
        });
        Worker { tasks, thread }
    }

    /// Runs `task` on a thread of its own, which has exited on return.
    #[track_caller]
    pub fn on_new_thread<T: Send + 'static>(
        &self,
        task: impl FnOnce(&Rig) -> T + Send + 'static,
    ) -> T {
        let worker = self.worker();
        let result = worker.run(task);
        worker.exit();
        result
    }

    /// Returns once some thread waits for held work inside the driver.
    pub fn until_a_thread_blocks(&self) {
        while self.sim.blocked_threads() == 0 {
            thread::sleep(Duration::from_millis(1));
        }
    }

    #[track_caller]
    pub fn capture<T>(
        &self,
        stream: Stream,
        mode: CaptureMode,
        work: impl FnOnce() -> T,
    ) -> (Executable, T) {
        capture(self.cuda, stream, mode, work)
    }

    /// Destroys a graph, and lets the driver tell whoever wants to know.
    pub fn discard(&self, graph: Executable) {
        self.cuda.destroy_executable(graph).unwrap();
        self.sim.finish();
    }

    /// Empties the cache, and checks that the first card then holds nothing of tallow's.
    #[track_caller]
    pub fn assert_nothing_is_left(&self) {
        self.device.empty_cache().unwrap();
        let stats = self.device.stats();
        assert_eq!((stats.allocated.current, stats.reserved.current), (0, 0));
        assert_eq!((self.sim.handles(), self.sim.mappings()), (0, 0));
    }
}

/// The graph of what `work` does on `stream`, ready to launch.
#[track_caller]
pub fn capture<T>(
    cuda: Cuda,
    stream: Stream,
    mode: CaptureMode,
    work: impl FnOnce() -> T,
) -> (Executable, T) {
    cuda.begin_capture(stream, mode).unwrap();
    let result = work();
    let graph = cuda.end_capture(stream).unwrap();
    let executable = cuda.instantiate_auto_free(graph).unwrap();
    cuda.destroy_graph(graph).unwrap();
    (executable, result)
}

/// Makes calls of the program's own that would otherwise spoil a capture.
pub fn relaxed<T>(cuda: Cuda, calls: impl FnOnce() -> T) -> T {
    let mode = cuda.exchange_capture_mode(CaptureMode::Relaxed);
    assert_eq!(mode, Ok(CaptureMode::Global));
    let result = calls();
    cuda.exchange_capture_mode(CaptureMode::Global).unwrap();
    result
}

/// Whether two blocks of `bytes` each have no address in common.
pub fn are_apart(first: u64, second: u64, bytes: u64) -> bool {
    first.abs_diff(second) >= bytes
}

/// Keeps what the process logs.
pub struct Log(Mutex<Vec<String>>);

impl Log {
    /// Call it before tallow is installed.
    pub fn start() -> &'static Self {
        static LOG: Log = Log(Mutex::new(Vec::new()));
        // The process that starts the tests gets here once for each.
        let _ = log::set_logger(&LOG);
        log::set_max_level(log::LevelFilter::Info);
        &LOG
    }

    /// How many lines contain `text`.
    pub fn count(&self, text: &str) -> usize {
        let lines = self.0.lock().unwrap();
        lines.iter().filter(|line| line.contains(text)).count()
    }
}

impl log::Log for Log {
    fn enabled(&self, _: &log::Metadata<'_>) -> bool {
        true
    }

    fn log(&self, record: &log::Record<'_>) {
        self.0.lock().unwrap().push(record.args().to_string());
    }

    fn flush(&self) {}
}

/// A seeded source of choices (SplitMix64).
pub struct Dice(pub u64);

impl Dice {
    pub fn below(&mut self, bound: u64) -> u64 {
        self.0 = self.0.wrapping_add(0x9E37_79B9_7F4A_7C15);
        let mixed = (self.0 ^ (self.0 >> 30)).wrapping_mul(0xBF58_476D_1CE4_E5B9);
        let mixed = (mixed ^ (mixed >> 27)).wrapping_mul(0x94D0_49BB_1331_11EB);
        (mixed ^ (mixed >> 31)) % bound
    }

    pub fn one_in(&mut self, count: u64) -> bool {
        self.below(count) == 0
    }

    pub fn pick<'a, T>(&mut self, choices: &'a [T]) -> &'a T {
        &choices[self.below(choices.len() as u64) as usize]
    }

    pub fn take<T>(&mut self, choices: &mut Vec<T>) -> Option<T> {
        let count = choices.len() as u64;
        (count > 0).then(|| choices.swap_remove(self.below(count) as usize))
    }

    /// From 8 bytes to `most`, with every order of magnitude as likely as any other.
    pub fn size(&mut self, most: u64) -> u64 {
        let magnitude = 8 << self.below(u64::from((most / 8).ilog2()));
        magnitude + self.below(magnitude)
    }
}
