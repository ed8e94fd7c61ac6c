//! Seeded programs, as plain traces. The tests of the `tallow` program share this file.

use std::collections::VecDeque;
use std::fmt::Write;

use fastrand::Rng;

const MIB: u64 = 1 << 20;
const ROUNDS: u64 = 30;

/// A family of programs.
pub struct Kind {
    pub name: &'static str,
    /// None may reserve more than this share of its live bytes past them, and 32 MiB.
    share: u64,
    write: fn(&mut Program),
}

pub const KINDS: [Kind; 4] = [
    Kind::new("Loops of lasting blocks", 10, lasting_blocks),
    Kind::new("Loops that replace tensors", 10, replaced_tensors),
    Kind::new("Servers", 10, server),
    Kind::new("Pipelines", 4, pipeline),
];

impl Kind {
    const fn new(name: &'static str, share: u64, write: fn(&mut Program)) -> Self {
        Self { name, share, write }
    }

    pub fn trace(&self, seed: u64) -> String {
        let mut program = Program {
            random: Rng::with_seed(seed),
            rows: "op,id,bytes,stream\n".to_owned(),
            blocks: 0,
        };
        (self.write)(&mut program);
        program.rows
    }

    /// The most that a program with a peak of `live` bytes may reserve.
    pub fn bound(&self, live: u64) -> u64 {
        live + live / self.share + 32 * MIB
    }
}

struct Program {
    random: Rng,
    rows: String,
    blocks: u64,
}

impl Program {
    /// From `least` up to `doublings` times doubled, as often small as large.
    fn size(&mut self, least: u64, doublings: u32) -> u64 {
        let scale = least << self.random.u32(..doublings);
        scale + self.random.u64(..scale)
    }

    fn allocate(&mut self, bytes: u64, stream: u64) -> u64 {
        self.blocks += 1;
        let _ = writeln!(self.rows, "a,{},{bytes},{stream}", self.blocks);
        self.blocks
    }

    fn free(&mut self, block: u64, stream: u64) {
        let _ = writeln!(self.rows, "f,{block},,{stream}");
    }

    fn wait(&mut self) {
        self.rows.push_str("s,,,0\n");
    }
}

/// 48 requests of 1 to 512 MiB, again and again. Some live into the next round.
fn lasting_blocks(program: &mut Program) {
    let requests = [(); 48].map(|()| {
        let longest = if program.random.u8(..4) == 0 { 48 } else { 6 };
        (program.size(MIB, 9), program.random.u64(1..=longest))
    });
    let mut live = Vec::new();
    for (now, &(bytes, lifetime)) in (0..48 * ROUNDS).zip(requests.iter().cycle()) {
        let ended = live.extract_if(.., |&mut (_, end)| end == now);
        ended.for_each(|(block, _)| program.free(block, 0));
        live.push((program.allocate(bytes, 0), now + lifetime));
        if now % 48 == 0 {
            program.wait();
        }
    }
}

/// Each step replaces one of a few tensors of 2 MiB to 1 GiB.
fn replaced_tensors(program: &mut Program) {
    let mut tensors = vec![None; program.random.usize(3..9)];
    let count = program.random.u32(8..40);
    let step = |_| {
        (
            program.random.usize(..tensors.len()),
            program.size(2 * MIB, 9),
        )
    };
    let steps = Vec::from_iter((0..count).map(step));
    for _ in 0..ROUNDS {
        for &(index, bytes) in &steps {
            let old = tensors[index].replace(program.allocate(bytes, 0));
            old.inspect(|&block| program.free(block, 0));
        }
        program.wait();
    }
}

/// Requests of 16 to 8,192 tokens, each of which leaves a block that outlives about 50 others.
fn server(program: &mut Program) {
    let (weights, mut kept) = (program.size(256 * MIB, 4), Vec::new());
    program.allocate(weights, 0);
    for _ in 0..150 {
        let (tokens, mut live) = (program.size(16, 9), VecDeque::new());
        for width in [1, 3, 1, tokens.div_ceil(512), 1, 4, 4, 1].repeat(3) {
            live.push_back(program.allocate(tokens * width * 3072, 0));
            if live.len() > 3 {
                live.pop_front().inspect(|&block| program.free(block, 0));
            }
        }
        let bytes = program.size(MIB, 2);
        kept.push(program.allocate(bytes, 0));
        live.into_iter().for_each(|block| program.free(block, 0));
        if kept.len() > 50 {
            let old = kept.swap_remove(program.random.usize(..50));
            program.free(old, 0);
        }
        program.wait();
    }
}

/// Layers of 8 to 512 MiB on two to five streams, which the host never waits for. Half of them are
/// freed on a side stream, as gradients are.
fn pipeline(program: &mut Program) {
    let (streams, mut live) = (program.random.u64(2..6), VecDeque::new());
    let layers = [(); 12].map(|()| program.size(8 * MIB, 6));
    for (step, &bytes) in (0..12 * ROUNDS).zip(layers.iter().cycle()) {
        let stream = step % streams;
        live.push_back((program.allocate(bytes, stream), stream));
        if live.len() > 4
            && let Some((block, own)) = live.pop_front()
        {
            let user = if program.random.bool() { 0 } else { own };
            program.free(block, user);
        }
    }
}
