//! A trace compiled to what a replay needs, and nothing that would slow its loop.

use std::io::{self, Read, Write};

use crate::trace::{Action, Trace};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Allocate,
    /// Allocates a block that another stream will free.
    AllocateShared,
    Free,
    Wait,
    /// With `cuMemAlloc`, which tallow leaves to the driver.
    AllocatePlainly,
    FreePlainly,
}

const KINDS: [Kind; 6] = [
    Kind::Allocate,
    Kind::AllocateShared,
    Kind::Free,
    Kind::Wait,
    Kind::AllocatePlainly,
    Kind::FreePlainly,
];

impl Kind {
    /// The kind of step that frees what this kind has allocated.
    fn undoing(self) -> Self {
        match self {
            Self::AllocatePlainly => Self::FreePlainly,
            _ => Self::Free,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Step {
    pub bytes: u64,
    /// Where the block's address is kept. Slots are reused, so the table stays in the cache.
    pub slot: u32,
    pub stream: u16,
    pub kind: Kind,
}

#[derive(Debug, PartialEq, Eq)]
pub struct Program {
    pub steps: Vec<Step>,
    /// Frees what the steps leave live, so that they can run again.
    pub cleanup: Vec<Step>,
}

impl Program {
    pub fn compile(trace: &Trace) -> Self {
        let mut steps: Vec<Step> = Vec::with_capacity(trace.events.len());
        // The step that allocated each live block.
        let mut origins: Vec<Option<u32>> = vec![None; trace.blocks.len()];
        let (mut spare_slots, mut fresh_slots) = (Vec::new(), 0..);
        for event in &trace.events {
            let (kind, bytes, slot, stream) = match event.action {
                Action::Allocate(id) => {
                    origins[id as usize] = Some(steps.len() as u32);
                    let slot = spare_slots
                        .pop()
                        .or_else(|| fresh_slots.next())
                        .unwrap_or_default();
                    let block = trace.block(id);
                    // `cuMemAlloc` refuses a size of 0.
                    let kind = match trace.is_by_driver(id) && block.bytes > 0 {
                        true => Kind::AllocatePlainly,
                        false => Kind::Allocate,
                    };
                    (kind, block.bytes, slot, block.stream)
                }
                Action::Free { block, stream } => {
                    let origin = origins[block as usize]
                        .take()
                        .expect("a block is freed once, while it is live");
                    let origin = &mut steps[origin as usize];
                    if origin.kind == Kind::Allocate && u32::from(origin.stream) != stream {
                        origin.kind = Kind::AllocateShared;
                    }
                    spare_slots.push(origin.slot);
                    (origin.kind.undoing(), origin.bytes, origin.slot, stream)
                }
                Action::Wait { stream } => (Kind::Wait, 0, 0, stream),
                Action::Map { .. } | Action::Unmap { .. } | Action::OutOfMemory { .. } => continue,
            };
            let stream = stream
                .try_into()
                .expect("the readers limit the number of streams");
            steps.push(Step {
                bytes,
                slot,
                stream,
                kind,
            });
        }
        let free = |origin: u32| Step {
            kind: steps[origin as usize].kind.undoing(),
            ..steps[origin as usize]
        };
        let cleanup = origins.into_iter().flatten().map(free).collect();
        Self { steps, cleanup }
    }

    pub fn slots(&self) -> usize {
        self.steps
            .iter()
            .map(|step| step.slot as usize + 1)
            .max()
            .unwrap_or(0)
    }

    pub fn streams(&self) -> usize {
        self.steps
            .iter()
            .map(|step| usize::from(step.stream) + 1)
            .max()
            .unwrap_or(0)
    }

    /// Sends the program to another process of this same executable.
    pub fn write(&self, mut output: impl Write) -> io::Result<()> {
        for steps in [&self.steps, &self.cleanup] {
            output.write_all(&steps.len().to_ne_bytes())?;
            for step in steps {
                let packed = u128::from(step.bytes)
                    | u128::from(step.slot) << 64
                    | u128::from(step.stream) << 96
                    | (step.kind as u128) << 112;
                output.write_all(&packed.to_ne_bytes())?;
            }
        }
        output.flush()
    }

    pub fn read(mut input: impl Read) -> io::Result<Self> {
        let mut read_steps = || -> io::Result<Vec<Step>> {
            let count = usize::from_ne_bytes(read_array(&mut input)?);
            let read_step = |_| {
                let packed = u128::from_ne_bytes(read_array(&mut input)?);
                let kind = *KINDS
                    .get((packed >> 112) as usize)
                    .ok_or(io::ErrorKind::InvalidData)?;
                Ok(Step {
                    bytes: packed as u64,
                    slot: (packed >> 64) as u32,
                    stream: (packed >> 96) as u16,
                    kind,
                })
            };
            (0..count).map(read_step).collect()
        };
        Ok(Self {
            steps: read_steps()?,
            cleanup: read_steps()?,
        })
    }
}

fn read_array<const N: usize>(input: &mut impl Read) -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    input.read_exact(&mut bytes).map(|()| bytes)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn program() -> Program {
        let text = "op,id,bytes,stream\na,1,10,5\na,2,20,5\nf,1,,6\ns,,,6\na,3,30,6\nf,3,,6\n";
        Program::compile(&crate::trace::read(text.as_bytes(), None).unwrap())
    }

    #[test]
    fn slots_are_reused_and_leftovers_cleaned_up() {
        let step = |kind, bytes, slot, stream| Step {
            bytes,
            slot,
            stream,
            kind,
        };
        let program = program();
        let steps = [
            step(Kind::AllocateShared, 10, 0, 0),
            step(Kind::Allocate, 20, 1, 0),
            step(Kind::Free, 10, 0, 1),
            step(Kind::Wait, 0, 0, 1),
            step(Kind::Allocate, 30, 0, 1),
            step(Kind::Free, 30, 0, 1),
        ];
        assert_eq!(program.steps, steps);
        assert_eq!(program.cleanup, [step(Kind::Free, 20, 1, 0)]);
        assert_eq!((program.slots(), program.streams()), (2, 2));
    }

    #[test]
    fn survives_the_pipe() {
        let mut bytes = Vec::new();
        program().write(&mut bytes).unwrap();
        assert_eq!(Program::read(&bytes[..]).unwrap(), program());
    }
}
