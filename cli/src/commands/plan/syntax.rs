//! From the text of a plan file to values: TOML or JSON, told apart by content.

use std::fmt;

use anyhow::{anyhow, bail};
use serde::de::{self, DeserializeOwned, IntoDeserializer, Unexpected};
use serde::{Deserialize, Deserializer};
use tallow::Size;

pub fn deserialize<T: DeserializeOwned>(text: &str) -> anyhow::Result<T> {
    // No TOML document starts with any of these.
    match text.trim_start().chars().next() {
        Some('{') => return Ok(serde_json::from_str(text)?),
        Some('/') => bail!("it starts with a comment that neither JSON nor TOML allows"),
        Some('`') => bail!("it starts with a Markdown fence; remove the lines of backticks"),
        _ => {}
    }
    // The error's own text quotes the whole line, however long, with its control characters.
    toml::from_str(text).map_err(|error| {
        let before = error.span().and_then(|span| text.get(..span.start));
        let line = before.map_or(1, |before| before.split('\n').count());
        anyhow!("{} at line {line}", error.message())
    })
}

/// A size that has no total to be a percentage of.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct ByteCount(pub u64);

impl<'de> Deserialize<'de> for ByteCount {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let size = Size::deserialize(deserializer)?;
        size.as_bytes().map(Self).ok_or_else(|| {
            de::Error::custom(format!(
                "expected bytes, found {size}: only budgets take a share"
            ))
        })
    }
}

/// Reads a whole number, also as the `512.0` or `"512"` that scripts and templates write.
pub fn count<'de, D: Deserializer<'de>, T: Deserialize<'de>>(
    deserializer: D,
) -> Result<Option<T>, D::Error> {
    let number = deserializer.deserialize_any(WholeNumber)?;
    number
        .map(|number| T::deserialize(number.into_deserializer()))
        .transpose()
}

struct WholeNumber;

impl de::Visitor<'_> for WholeNumber {
    type Value = Option<u64>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a whole number")
    }

    fn visit_unit<E: de::Error>(self) -> Result<Self::Value, E> {
        Ok(None)
    }

    fn visit_u64<E: de::Error>(self, number: u64) -> Result<Self::Value, E> {
        Ok(Some(number))
    }

    fn visit_i64<E: de::Error>(self, number: i64) -> Result<Self::Value, E> {
        self.visit_str(&number.to_string())
    }

    fn visit_f64<E: de::Error>(self, number: f64) -> Result<Self::Value, E> {
        self.visit_str(&number.to_string())
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<Self::Value, E> {
        let number = text.trim().parse().map(Some);
        number.map_err(|_| E::invalid_value(Unexpected::Str(text), &self))
    }
}
