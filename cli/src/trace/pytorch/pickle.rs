//! Writes a document as a pickle, with only the opcodes that PyTorch's viewers understand.

use std::io::{self, Write};

use foldhash::HashMap;

use super::document::{Node, Value};
use opcode::*;

/// Named as in Python's `pickletools`.
pub mod opcode {
    pub const MARK: u8 = b'(';
    pub const EMPTY_TUPLE: u8 = b')';
    pub const STOP: u8 = b'.';
    pub const BINBYTES: u8 = b'B';
    pub const SHORT_BINBYTES: u8 = b'C';
    pub const BINFLOAT: u8 = b'G';
    pub const BININT: u8 = b'J';
    pub const BININT1: u8 = b'K';
    pub const BININT2: u8 = b'M';
    pub const NONE: u8 = b'N';
    pub const BINUNICODE: u8 = b'X';
    pub const EMPTY_LIST: u8 = b']';
    pub const APPEND: u8 = b'a';
    pub const APPENDS: u8 = b'e';
    pub const BINGET: u8 = b'h';
    pub const LONG_BINGET: u8 = b'j';
    pub const LIST: u8 = b'l';
    pub const BINPUT: u8 = b'q';
    pub const LONG_BINPUT: u8 = b'r';
    pub const SETITEM: u8 = b's';
    pub const TUPLE: u8 = b't';
    pub const SETITEMS: u8 = b'u';
    pub const EMPTY_DICT: u8 = b'}';
    pub const PROTO: u8 = 0x80;
    pub const TUPLE1: u8 = 0x85;
    pub const TUPLE3: u8 = 0x87;
    pub const NEWTRUE: u8 = 0x88;
    pub const NEWFALSE: u8 = 0x89;
    pub const LONG1: u8 = 0x8a;
    pub const LONG4: u8 = 0x8b;
    pub const SHORT_BINUNICODE: u8 = 0x8c;
    pub const BINUNICODE8: u8 = 0x8d;
    pub const EMPTY_SET: u8 = 0x8f;
    pub const ADDITEMS: u8 = 0x90;
    pub const FROZENSET: u8 = 0x91;
    pub const MEMOIZE: u8 = 0x94;
    pub const FRAME: u8 = 0x95;
}

const PROTOCOL: u8 = 2;
/// Python's own batch size. It is even, so a key stays with its value.
const BATCH: usize = 1000;

pub fn write(root: Node<'_>, output: impl Write) -> io::Result<()> {
    let mut writer = Writer {
        output,
        memo: HashMap::default(),
    };
    writer.output.write_all(&[PROTO, PROTOCOL])?;
    writer.node(root)?;
    writer.output.write_all(&[STOP])
}

struct Writer<W> {
    output: W,
    /// Strings and containers that have been written, and are only referred to from now on.
    memo: HashMap<Value, u32>,
}

impl<W: Write> Writer<W> {
    fn node(&mut self, node: Node<'_>) -> io::Result<()> {
        if let Some(&key) = self.memo.get(&node.value) {
            return self.keyed(BINGET, LONG_BINGET, key);
        }
        match node.value {
            Value::Nothing => self.output.write_all(&[NONE]),
            Value::Bool(truth) => self
                .output
                .write_all(&[if truth { NEWTRUE } else { NEWFALSE }]),
            Value::Integer(number) => self.integer(number),
            Value::Text(_) => {
                let text = node.as_text().unwrap_or_default();
                self.output.write_all(&[BINUNICODE])?;
                self.output.write_all(&(text.len() as u32).to_le_bytes())?;
                self.output.write_all(text.as_bytes())?;
                self.remember(node.value)
            }
            Value::List(_) => self.container(node, EMPTY_LIST, APPENDS),
            Value::Dictionary(_) => self.container(node, EMPTY_DICT, SETITEMS),
        }
    }

    /// Uses the fewest bytes: the viewers refuse nine, or turn them into a type they cannot add.
    fn integer(&mut self, number: i64) -> io::Result<()> {
        if let Ok(small) = i32::try_from(number) {
            self.output.write_all(&[BININT])?;
            return self.output.write_all(&small.to_le_bytes());
        }
        let sign_bits = number.leading_zeros().max(number.leading_ones());
        let length = (64 - sign_bits) / 8 + 1;
        self.output.write_all(&[LONG1, length as u8])?;
        self.output
            .write_all(&number.to_le_bytes()[..length as usize])
    }

    fn container(&mut self, node: Node<'_>, empty: u8, add: u8) -> io::Result<()> {
        self.output.write_all(&[empty])?;
        self.remember(node.value)?;
        let mut parts = node.parts();
        while parts.len() > 0 {
            self.output.write_all(&[MARK])?;
            parts
                .by_ref()
                .take(BATCH)
                .try_for_each(|part| self.node(part))?;
            self.output.write_all(&[add])?;
        }
        Ok(())
    }

    fn remember(&mut self, value: Value) -> io::Result<()> {
        let key = self.memo.len() as u32;
        self.memo.insert(value, key);
        self.keyed(BINPUT, LONG_BINPUT, key)
    }

    fn keyed(&mut self, short: u8, long: u8, key: u32) -> io::Result<()> {
        if let Ok(key) = u8::try_from(key) {
            return self.output.write_all(&[short, key]);
        }
        self.output.write_all(&[long])?;
        self.output.write_all(&key.to_le_bytes())
    }
}
