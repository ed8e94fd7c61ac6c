//! Documents from and to JSON.

use std::fmt;
use std::io::BufRead;

use anyhow::{Context, Result};
use serde::de::{self, DeserializeSeed, MapAccess, SeqAccess, Visitor};
use serde::{Deserializer, Serialize, Serializer};

use super::document::{Document, Node, Value};
use crate::trace::limits;

pub fn read(input: impl BufRead) -> Result<(Document, Value)> {
    let mut document = Document::default();
    let mut deserializer = serde_json::Deserializer::from_reader(input);
    let root = Reader {
        document: &mut document,
        depth: 0,
    }
    .deserialize(&mut deserializer);
    let root = root.and_then(|root| deserializer.end().map(|()| root));
    Ok((document, root.context("the JSON cannot be read")?))
}

/// Reads one value into a document.
struct Reader<'a> {
    document: &'a mut Document,
    depth: usize,
}

impl Reader<'_> {
    /// A reader for the next part of a container that has `siblings` so far.
    fn part<E: de::Error>(&mut self, siblings: &[Value]) -> Result<Reader<'_>, E> {
        self.document
            .check_size(siblings.len())
            .map_err(E::custom)?;
        if self.depth == limits::NESTING {
            return Err(E::custom(format_args!(
                "values nest deeper than the limit of {}",
                limits::NESTING
            )));
        }
        Ok(Reader {
            document: self.document,
            depth: self.depth + 1,
        })
    }
}

impl<'de> DeserializeSeed<'de> for Reader<'_> {
    type Value = Value;

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<Value, D::Error> {
        deserializer.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for Reader<'_> {
    type Value = Value;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("any value")
    }

    fn visit_unit<E>(self) -> Result<Value, E> {
        Ok(Value::Nothing)
    }

    fn visit_bool<E>(self, truth: bool) -> Result<Value, E> {
        Ok(Value::Bool(truth))
    }

    fn visit_i64<E>(self, number: i64) -> Result<Value, E> {
        Ok(Value::Integer(number))
    }

    fn visit_u64<E>(self, number: u64) -> Result<Value, E> {
        Ok(number.try_into().map_or(Value::Nothing, Value::Integer))
    }

    /// Some tools write every number as a fraction.
    fn visit_f64<E>(self, number: f64) -> Result<Value, E> {
        let is_exact = number.fract() == 0.0 && number.abs() <= limits::BYTES as f64;
        Ok(if is_exact {
            Value::Integer(number as i64)
        } else {
            Value::Nothing
        })
    }

    fn visit_str<E>(self, text: &str) -> Result<Value, E> {
        Ok(self.document.text(text))
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut sequence: A) -> Result<Value, A::Error> {
        let mut items = Vec::new();
        while let Some(item) = sequence.next_element_seed(self.part(&items)?)? {
            items.push(item);
        }
        Ok(self.document.list(items))
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Value, A::Error> {
        let mut items = Vec::new();
        while let Some(key) = map.next_key_seed(self.part(&items)?)? {
            let value = map.next_value_seed(self.part(&items)?)?;
            items.extend([key, value]);
        }
        Ok(self.document.dictionary(items))
    }
}

impl Serialize for Node<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self.value {
            Value::Nothing => serializer.serialize_unit(),
            Value::Bool(truth) => serializer.serialize_bool(truth),
            Value::Integer(number) => serializer.serialize_i64(number),
            Value::Text(_) => self.as_text().serialize(serializer),
            Value::List(_) => serializer.collect_seq(self.parts()),
            Value::Dictionary(_) => serializer.collect_map(self.entries()),
        }
    }
}
