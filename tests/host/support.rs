use std::alloc::{self, GlobalAlloc, Layout, System};
use std::ops::{Deref, DerefMut};
use std::process::{Command, Output};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::{env, slice, thread};

pub const KIB: usize = 1 << 10;
pub const MIB: usize = 1 << 20;
const IS_ALONE: &str = "TALLOW_TEST_IS_ALONE";
const TIMEOUT_SECONDS: u32 = 120;

/// The live bytes of the inner allocator.
pub static INNER_BYTES: AtomicUsize = AtomicUsize::new(0);

pub struct Counting;

// SAFETY: it only passes calls on.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        INNER_BYTES.fetch_add(layout.size(), Relaxed);
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        INNER_BYTES.fetch_add(layout.size(), Relaxed);
        // SAFETY: the caller's promise.
        unsafe { System.alloc_zeroed(layout) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        INNER_BYTES.fetch_sub(layout.size(), Relaxed);
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(block, layout) }
    }
}

/// Runs `body` in a process of its own, since there is one pool for all of a process's tests.
pub fn alone(body: impl FnOnce()) {
    alone_with(|_| {}, body);
}

pub fn alone_with(prepare: impl FnOnce(&mut Command), body: impl FnOnce()) {
    if let Some(output) = output_of(prepare, body) {
        let [out, err] = [&output.stdout, &output.stderr].map(|s| String::from_utf8_lossy(s));
        let passed = output.status.success() && out.contains("1 passed");
        assert!(passed, "{}\n{out}\n{err}", output.status);
    }
}

/// `None` in the process that has run `body`.
pub fn output_of(prepare: impl FnOnce(&mut Command), body: impl FnOnce()) -> Option<Output> {
    if env::var_os(IS_ALONE).is_some() {
        die_if_stuck();
        body();
        return None;
    }
    let mut command = Command::new(env::current_exe().unwrap());
    command.args([thread::current().name().unwrap(), "--exact", "--nocapture"]);
    command.env(IS_ALONE, "1").env_remove("TALLOW_CONF");
    prepare(&mut command);
    Some(command.output().unwrap())
}

pub fn conf(text: &str) -> impl FnOnce(&mut Command) {
    move |command| _ = command.env("TALLOW_CONF", text)
}

pub fn die_if_stuck() {
    // SAFETY: it only sets a timer.
    unsafe { libc::alarm(TIMEOUT_SECONDS) };
}

pub fn cpu() -> tallow::Device {
    tallow::Device::cpu().unwrap()
}

pub fn allocated() -> usize {
    cpu().stats().allocated.current as usize
}

/// The page faults of this thread so far.
pub fn faults() -> i64 {
    // SAFETY: zeros are a valid `rusage`, and the call only fills it.
    unsafe {
        let mut usage: libc::rusage = std::mem::zeroed();
        assert_eq!(libc::getrusage(libc::RUSAGE_THREAD, &mut usage), 0);
        usage.ru_minflt
    }
}

/// A figure of the process's memory map, such as `Rss`, in bytes.
pub fn mapped(key: &str) -> usize {
    let table = std::fs::read_to_string("/proc/self/smaps_rollup").unwrap();
    let line = table.lines().find_map(|line| line.strip_prefix(key));
    let number = line.unwrap().split_whitespace().nth(1).unwrap();
    number.parse::<usize>().unwrap() * KIB
}

/// Bytes from the global allocator, with any alignment.
pub struct Block(*mut u8, Layout);

// SAFETY: it owns its bytes.
unsafe impl Send for Block {}

impl Block {
    pub fn filled(size: usize, value: u8) -> Self {
        Self::aligned(size, 8, value)
    }

    pub fn aligned(size: usize, alignment: usize, value: u8) -> Self {
        let block = Self::new(size, alignment, alloc::alloc);
        // SAFETY: the block has this size.
        unsafe { block.0.write_bytes(value, size) };
        block
    }

    pub fn zeroed(size: usize, alignment: usize) -> Self {
        Self::new(size, alignment, alloc::alloc_zeroed)
    }

    fn new(size: usize, alignment: usize, allocate: unsafe fn(Layout) -> *mut u8) -> Self {
        assert!(size > 0);
        let layout = Layout::from_size_align(size, alignment).unwrap();
        // SAFETY: the size is not zero.
        Self(unsafe { allocate(layout) }, layout).checked()
    }

    /// New bytes get `value`.
    pub fn resized(self, size: usize, value: u8) -> Self {
        assert!(size > 0);
        let (old, layout) = (self.0, self.1);
        let new_layout = Layout::from_size_align(size, layout.align()).unwrap();
        std::mem::forget(self);
        // SAFETY: the block was live with `layout`, and only its new part is written.
        unsafe {
            let block = Self(alloc::realloc(old, layout, size), new_layout).checked();
            let kept = size.min(layout.size());
            block.0.add(kept).write_bytes(value, size - kept);
            block
        }
    }

    fn checked(self) -> Self {
        let is_aligned = self.address().is_multiple_of(self.1.align());
        assert!(
            !self.0.is_null() && is_aligned,
            "{:?} for {:?}",
            self.0,
            self.1
        );
        self
    }

    pub fn address(&self) -> usize {
        std::hint::black_box(self.0).addr()
    }

    /// One `memcmp`, which is quick even in a debug build.
    pub fn is_all(&self, value: u8) -> bool {
        self[0] == value && self[1..] == self[..self.len() - 1]
    }
}

impl Deref for Block {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: the block is live and initialised.
        unsafe { slice::from_raw_parts(self.0, self.1.size()) }
    }
}

impl DerefMut for Block {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: the block is live and initialised.
        unsafe { slice::from_raw_parts_mut(self.0, self.1.size()) }
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        // SAFETY: the block is live with this layout.
        unsafe { alloc::dealloc(self.0, self.1) };
    }
}

/// Leaves 64 MiB idle in pieces of 8 MiB between the blocks that it returns, which are all ones.
pub fn checkerboard() -> Vec<Block> {
    let blocks: Vec<_> = (0..16).map(|_| Block::filled(8 * MIB, 1)).collect();
    blocks.into_iter().skip(1).step_by(2).collect()
}
