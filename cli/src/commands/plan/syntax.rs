//! From the bytes of a plan file to values: TOML or JSON, told apart by content.

use std::fmt;

use anyhow::{Context, anyhow, bail};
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
        let line = before.map_or(1, |before| line_after(before.as_bytes()));
        anyhow!("{} at line {line}", error.message())
    })
}

/// Takes UTF-8, and the UTF-16 that Windows tools write, with any kind of line ending.
pub fn decode(bytes: &[u8]) -> anyhow::Result<String> {
    let utf16 = |unit: fn([u8; 2]) -> u16| {
        let (pairs, rest) = bytes.as_chunks();
        let text = char::decode_utf16(pairs.iter().copied().map(unit));
        let text = text.collect::<Result<String, _>>().ok();
        text.filter(|_| rest.is_empty())
            .context("it starts as UTF-16 text, but is damaged")
    };
    let text = match bytes {
        [0xFF, 0xFE, ..] => utf16(u16::from_le_bytes)?,
        [0xFE, 0xFF, ..] => utf16(u16::from_be_bytes)?,
        _ => str::from_utf8(bytes).map(str::to_owned).map_err(|error| {
            let line = line_after(&bytes[..error.valid_up_to()]);
            anyhow!("line {line} is not UTF-8 text; save the file as UTF-8")
        })?,
    };
    let text = text.trim_start_matches('\u{feff}');
    Ok(text.replace("\r\n", "\n").replace('\r', "\n"))
}

fn line_after(text: &[u8]) -> usize {
    text.split(|&byte| byte == b'\n').count()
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
