//! Reads the part of Python's pickle format that holds plain data.
//!
//! There is no way to name a class or call a function here, so a pickle cannot run code. The
//! opcodes are those of `pickletools`, protocols 2 to 5.

use std::io::{self, BufRead, Read};

use anyhow::{Context, Result, anyhow, bail, ensure};
use foldhash::HashMap;

use super::document::{Document, Value};
use super::pickle::opcode::*;
use crate::trace::limits;

/// Opcodes that import, call or build objects.
const RUNS_CODE: &[u8] = b"cRbioPQ\x81\x82\x83\x84\x92\x93";
const NEWEST_PROTOCOL: u64 = 5;

pub fn read(input: impl BufRead) -> Result<(Document, Value)> {
    let mut machine = Machine {
        input,
        position: 0,
        document: Document::default(),
        stack: Vec::new(),
        marks: Vec::new(),
        memo: HashMap::default(),
    };
    loop {
        let position = machine.position;
        match machine.step() {
            Ok(None) => {}
            Ok(Some(root)) => return Ok((machine.document, root)),
            Err(error) => {
                let is_cut = |error: &io::Error| error.kind() == io::ErrorKind::UnexpectedEof;
                let cut = error.downcast_ref().is_some_and(is_cut);
                let error = if cut {
                    anyhow!("the file is cut off")
                } else {
                    error
                };
                return Err(error.context(format!("byte {position} of the pickle")));
            }
        }
    }
}

struct Machine<R> {
    input: R,
    position: u64,
    document: Document,
    stack: Vec<Value>,
    /// Heights of the stack at which open groups of values begin.
    marks: Vec<usize>,
    memo: HashMap<u64, Value>,
}

impl<R: BufRead> Machine<R> {
    /// Runs one opcode, and returns the pickle's value at the last.
    fn step(&mut self) -> Result<Option<Value>> {
        match self.unsigned(1)? as u8 {
            STOP => return self.top().map(Some),
            PROTO => {
                let protocol = self.unsigned(1)?;
                ensure!(
                    protocol <= NEWEST_PROTOCOL,
                    "protocol {protocol} is not known"
                );
            }
            FRAME => _ = self.unsigned(8)?,
            MARK => {
                ensure!(
                    self.marks.len() < limits::NESTING,
                    "values nest deeper than the limit of {}",
                    limits::NESTING
                );
                self.marks.push(self.stack.len());
            }
            MEMOIZE => self.remember(self.memo.len() as u64)?,
            BINPUT => self.unsigned(1).and_then(|key| self.remember(key))?,
            LONG_BINPUT => self.unsigned(4).and_then(|key| self.remember(key))?,
            APPEND => self.last(1).and_then(|start| self.fill(start, false))?,
            APPENDS | ADDITEMS => self.marked().and_then(|start| self.fill(start, false))?,
            SETITEM => self.last(2).and_then(|start| self.fill(start, true))?,
            SETITEMS => self.marked().and_then(|start| self.fill(start, true))?,
            opcode => {
                let value = self.value(opcode)?;
                ensure!(
                    self.stack.len() < limits::LOOSE_VALUES,
                    "more values belong to no list or dictionary than the limit of {}",
                    limits::LOOSE_VALUES
                );
                self.stack.push(value);
            }
        }
        self.document.check_size(self.memo.len())?;
        Ok(None)
    }

    /// Runs an opcode that yields a value.
    fn value(&mut self, opcode: u8) -> Result<Value> {
        Ok(match opcode {
            NONE => Value::Nothing,
            NEWTRUE | NEWFALSE => Value::Bool(opcode == NEWTRUE),
            BININT1 => Value::Integer(self.unsigned(1)? as i64),
            BININT2 => Value::Integer(self.unsigned(2)? as i64),
            BININT => Value::Integer(i64::from(self.unsigned(4)? as i32)),
            LONG1 => integer(&self.counted(1)?),
            LONG4 => integer(&self.counted(4)?),
            BINFLOAT => self.unsigned(8).map(|_| Value::Nothing)?,
            SHORT_BINBYTES => self.counted(1).map(|_| Value::Nothing)?,
            BINBYTES => self.counted(4).map(|_| Value::Nothing)?,
            SHORT_BINUNICODE => self.text(1)?,
            BINUNICODE => self.text(4)?,
            BINUNICODE8 => self.text(8)?,
            BINGET => self.recall(1)?,
            LONG_BINGET => self.recall(4)?,
            EMPTY_DICT => self.document.dictionary(Vec::new()),
            EMPTY_LIST | EMPTY_TUPLE | EMPTY_SET => self.document.list(Vec::new()),
            TUPLE1..=TUPLE3 => {
                let start = self.last(usize::from(opcode - TUPLE1) + 1)?;
                self.document.list(self.stack.split_off(start))
            }
            TUPLE | LIST | FROZENSET => {
                let start = self.marked()?;
                self.document.list(self.stack.split_off(start))
            }
            _ if RUNS_CODE.contains(&opcode) => {
                bail!(
                    "it asks to import or call Python code, which a memory snapshot never does; nothing was run"
                )
            }
            _ => bail!("opcode {opcode:#04x} has no place in a memory snapshot"),
        })
    }

    /// Reads a little-endian number of `width` bytes.
    fn unsigned(&mut self, width: usize) -> Result<u64> {
        let mut bytes = [0; 8];
        self.input.read_exact(&mut bytes[..width])?;
        self.position += width as u64;
        Ok(u64::from_le_bytes(bytes))
    }

    /// Reads a length of `width` bytes, then that many bytes. Memory follows what is really there.
    fn counted(&mut self, width: usize) -> Result<Vec<u8>> {
        let length = self.unsigned(width)?;
        ensure!(
            length <= limits::SNAPSHOT_BYTES,
            "a value of {length} bytes is past the limit for a whole snapshot"
        );
        let mut bytes = Vec::new();
        (&mut self.input).take(length).read_to_end(&mut bytes)?;
        ensure!(
            bytes.len() as u64 == length,
            io::Error::from(io::ErrorKind::UnexpectedEof)
        );
        self.position += length;
        Ok(bytes)
    }

    fn text(&mut self, width: usize) -> Result<Value> {
        let bytes = self.counted(width)?;
        Ok(self.document.text(&String::from_utf8_lossy(&bytes)))
    }

    fn top(&self) -> Result<Value> {
        self.last(1).map(|start| self.stack[start])
    }

    /// Where the last `count` values begin. They cannot reach below an open mark.
    fn last(&self, count: usize) -> Result<usize> {
        let floor = self.marks.last().copied().unwrap_or(0);
        let start = self.stack.len().checked_sub(count);
        start
            .filter(|&start| start >= floor)
            .context("a value is missing")
    }

    /// Closes the innermost group, and returns where it begins.
    fn marked(&mut self) -> Result<usize> {
        self.marks
            .pop()
            .context("a group of values ends that never began")
    }

    /// Moves the values from `start` on into the container just below them.
    fn fill(&mut self, start: usize, are_pairs: bool) -> Result<()> {
        let (below, items) = self.stack.split_at(start);
        match below.last() {
            Some(&Value::List(list)) if !are_pairs => self.document.extend(list, items),
            Some(&Value::Dictionary(dictionary)) if are_pairs && items.len() % 2 == 0 => {
                self.document.extend(dictionary, items);
            }
            _ => bail!("values are added to something that cannot hold them"),
        }
        self.stack.truncate(start);
        Ok(())
    }

    fn remember(&mut self, key: u64) -> Result<()> {
        self.memo.insert(key, self.top()?);
        Ok(())
    }

    fn recall(&mut self, width: usize) -> Result<Value> {
        let key = self.unsigned(width)?;
        self.memo
            .get(&key)
            .copied()
            .context("it refers to a value that was never stored")
    }
}

/// Decodes two's complement, little-endian.
fn integer(bytes: &[u8]) -> Value {
    let sign = if bytes.last().is_some_and(|&byte| byte >= 0x80) {
        0xff
    } else {
        0
    };
    let mut wide = [sign; 16];
    let Some(low) = wide.get_mut(..bytes.len()) else {
        return Value::Nothing;
    };
    low.copy_from_slice(bytes);
    i64::try_from(i128::from_le_bytes(wide)).map_or(Value::Nothing, Value::Integer)
}
