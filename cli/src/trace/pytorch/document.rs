//! Plain Python data: numbers, strings, lists and dictionaries.
//!
//! A snapshot names the same few stack frames millions of times. Values here refer to their parts
//! by index, so a shared part is stored once however often it is used, and nothing recurses when a
//! document is built or dropped.

use anyhow::{Result, ensure};
use indexmap::IndexSet;

use crate::trace::limits;

/// Fields are searched one by one, so a huge dictionary must not be searched to its end. The
/// largest record of a snapshot has a dozen.
const SEARCHED_FIELDS: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Value {
    /// `None`, and whatever a snapshot has no use for: fractions, bytes and huge integers.
    Nothing,
    Bool(bool),
    Integer(i64),
    Text(u32),
    /// Also a tuple or a set.
    List(u32),
    /// Keys and values in turn.
    Dictionary(u32),
}

#[derive(Default)]
pub struct Document {
    texts: IndexSet<Box<str>, foldhash::fast::RandomState>,
    containers: Vec<Vec<Value>>,
    values: usize,
}

impl Document {
    pub fn text(&mut self, text: &str) -> Value {
        let known = self.texts.get_index_of(text);
        Value::Text(known.unwrap_or_else(|| self.texts.insert_full(text.into()).0) as u32)
    }

    pub fn list(&mut self, items: Vec<Value>) -> Value {
        Value::List(self.container(items))
    }

    pub fn dictionary(&mut self, keys_and_values: Vec<Value>) -> Value {
        Value::Dictionary(self.container(keys_and_values))
    }

    /// A dictionary whose keys are text.
    pub fn record(&mut self, fields: &[(&str, Value)]) -> Value {
        let items = fields
            .iter()
            .flat_map(|&(key, value)| [self.text(key), value])
            .collect();
        self.dictionary(items)
    }

    pub fn extend(&mut self, container: u32, items: &[Value]) {
        self.values += items.len();
        self.containers[container as usize].extend(items);
    }

    fn container(&mut self, items: Vec<Value>) -> u32 {
        self.values += items.len();
        self.containers.push(items);
        (self.containers.len() - 1) as u32
    }

    /// Fails once the document, with `pending` values that a parser holds, is past the limits.
    pub fn check_size(&self, pending: usize) -> Result<()> {
        ensure!(
            self.containers.len() + self.texts.len() <= limits::OBJECTS,
            "the snapshot has more objects than the limit of {}",
            limits::OBJECTS
        );
        ensure!(
            self.values + pending <= limits::VALUES,
            "the snapshot has more values than the limit of {}",
            limits::VALUES
        );
        Ok(())
    }

    pub fn at(&self, value: Value) -> Node<'_> {
        Node {
            document: self,
            value,
        }
    }
}

/// A value with the document that holds its parts.
#[derive(Clone, Copy)]
pub struct Node<'a> {
    document: &'a Document,
    pub value: Value,
}

impl<'a> Node<'a> {
    pub fn as_text(self) -> Option<&'a str> {
        match self.value {
            Value::Text(index) => Some(&self.document.texts[index as usize]),
            _ => None,
        }
    }

    /// A list's items, or a dictionary's keys and values in turn.
    pub fn parts(self) -> impl ExactSizeIterator<Item = Node<'a>> + DoubleEndedIterator + Clone {
        let parts = match self.value {
            Value::List(index) | Value::Dictionary(index) => {
                &self.document.containers[index as usize][..]
            }
            _ => &[],
        };
        parts.iter().map(|&value| self.document.at(value))
    }

    /// A dictionary's keys and values.
    pub fn entries(self) -> impl Iterator<Item = (Node<'a>, Node<'a>)> {
        self.parts().step_by(2).zip(self.parts().skip(1).step_by(2))
    }

    /// A dictionary's field, unless it is missing or `None`.
    pub fn get(self, name: &str) -> Option<Node<'a>> {
        let Value::Dictionary(_) = self.value else {
            return None;
        };
        let mut entries = self.entries().take(SEARCHED_FIELDS);
        let (_, field) = entries.find(|(key, _)| key.as_text() == Some(name))?;
        (field.value != Value::Nothing).then_some(field)
    }
}
