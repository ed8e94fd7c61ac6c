//! Sizes as people type and read them.

use std::fmt;
use std::str::FromStr;

const EXPECTED_BYTES: &str = "a size such as 123, 1.5 kB, 36GB or 36GiB";
const EXPECTED_SIZE: &str = "a size such as 123, 1.5 kB, 36GB or 36GiB, or a share such as 90%";
const EXPECTED_PERCENTAGE: &str = "a percentage from 0% to 100%";
const EXPECTED_SMALLER: &str = "a size below 16 EiB";
const EXPECTED_WHOLE: &str = "a whole number of bytes, or a unit after the number, as in 1.5 GiB";

/// Shares are held in billionths, so that taking one is exact integer arithmetic.
const WHOLE: u32 = 1_000_000_000;
const ONE_PERCENT: f64 = WHOLE as f64 / 100.0;

const UNITS: [&str; 6] = ["KiB", "MiB", "GiB", "TiB", "PiB", "EiB"];

/// Reads a number of bytes.
///
/// `kB`, `MB` and `GB` count in thousands and `KiB`, `MiB` and `GiB` in 1024s, in any letter case.
///
/// ```
/// assert_eq!(tallow::parse_size("1.5 kB")?, 1500);
/// assert_eq!(tallow::parse_size("2mib")?, 2 << 20);
/// assert!(tallow::parse_size("lots").is_err());
/// # Ok::<(), tallow::SizeError>(())
/// ```
///
/// # Errors
///
/// If the text is no size, is negative, or does not fit 64 bits.
pub fn parse_size(text: &str) -> Result<u64, SizeError> {
    parse_bytes(text, EXPECTED_BYTES)
}

fn parse_bytes(text: &str, expected: &'static str) -> Result<u64, SizeError> {
    let refuse = |expected| SizeError::new(text, expected);
    let number = text.trim().trim_end_matches(char::is_alphabetic);
    let unit = unit_bytes(&text.trim()[number.len()..]).ok_or_else(|| refuse(expected))?;
    let number = number.trim_end().replace('_', "");
    // A float would lose the last digits of a large whole number.
    let bytes = match number.parse::<u64>() {
        Ok(whole) => u128::from(whole) * u128::from(unit),
        Err(_) => match number.parse::<f64>() {
            Ok(real) if real.fract() > 0.0 && unit == 1 => return Err(refuse(EXPECTED_WHOLE)),
            Ok(real @ 0.0..) => (real * unit as f64).round() as u128,
            _ => return Err(refuse(expected)),
        },
    };
    u64::try_from(bytes).map_err(|_| refuse(EXPECTED_SMALLER))
}

/// The bytes in one `unit`, whose final `B` may be left out.
fn unit_bytes(unit: &str) -> Option<u64> {
    let unit = unit.to_ascii_lowercase();
    let (prefix, base) = match unit.strip_suffix('b').unwrap_or(&unit).as_bytes() {
        [] => return Some(1),
        [prefix] => (*prefix, 1000_u64),
        [prefix, b'i'] => (*prefix, 1024),
        _ => return None,
    };
    let power = b"kmgtpe".iter().position(|&known| known == prefix)?;
    Some(base.pow(power as u32 + 1))
}

/// A number of bytes, or a share of a total that is known only later.
///
/// ```
/// use tallow::Size;
///
/// assert_eq!("25%".parse::<Size>()?.of(8 << 30), 2 << 30);
/// assert_eq!("1GiB".parse::<Size>()?.of(8 << 30), 1 << 30);
/// # Ok::<(), tallow::SizeError>(())
/// ```
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Size(Amount);

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Amount {
    Bytes(u64),
    Billionths(u32),
}

impl Size {
    /// Exactly this many bytes.
    pub const fn bytes(bytes: u64) -> Self {
        Self(Amount::Bytes(bytes))
    }

    /// This many hundredths of the total.
    ///
    /// # Panics
    ///
    /// Unless `percent` is from 0 to 100.
    pub const fn percent(percent: f64) -> Self {
        assert!(0.0 <= percent && percent <= 100.0, "expected 0% to 100%");
        Self(Amount::Billionths((percent * ONE_PERCENT).round() as u32))
    }

    /// The number of bytes, given what a share is a share of. Shares round down.
    pub const fn of(self, total: u64) -> u64 {
        match self.0 {
            Amount::Bytes(bytes) => bytes,
            Amount::Billionths(share) => (total as u128 * share as u128 / WHOLE as u128) as u64,
        }
    }

    /// The number of bytes, unless this is a share.
    pub const fn as_bytes(self) -> Option<u64> {
        match self.0 {
            Amount::Bytes(bytes) => Some(bytes),
            Amount::Billionths(_) => None,
        }
    }
}

impl From<u64> for Size {
    fn from(bytes: u64) -> Self {
        Self::bytes(bytes)
    }
}

impl FromStr for Size {
    type Err = SizeError;

    /// Reads what [`parse_size()`] does, and percentages.
    fn from_str(text: &str) -> Result<Self, SizeError> {
        let Some(number) = text.trim_end().strip_suffix('%') else {
            return parse_bytes(text, EXPECTED_SIZE).map(Self::bytes);
        };
        match number.trim().parse() {
            Ok(percent @ 0.0..=100.0) => Ok(Self::percent(percent)),
            _ => Err(SizeError::new(text, EXPECTED_PERCENTAGE)),
        }
    }
}

/// Exact, so that the text parses back to the same size. [`Bytes`] rounds for reading.
impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&match self.0 {
            Amount::Billionths(share) => format!("{}%", f64::from(share) / ONE_PERCENT),
            Amount::Bytes(bytes @ 1..) if bytes.is_multiple_of(1024) => {
                let power = bytes.trailing_zeros() as usize / 10;
                format!("{}{}", bytes >> (10 * power), UNITS[power - 1])
            }
            Amount::Bytes(bytes) => bytes.to_string(),
        })
    }
}

impl fmt::Debug for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Size({self})")
    }
}

/// From a whole number of bytes, or from text.
#[cfg(feature = "serde")]
impl<'de> serde::Deserialize<'de> for Size {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        use serde::de::{Error, Visitor};

        struct NumberOrText;

        impl Visitor<'_> for NumberOrText {
            type Value = Size;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str(EXPECTED_BYTES)
            }

            fn visit_str<E: Error>(self, text: &str) -> Result<Size, E> {
                text.parse().map_err(E::custom)
            }

            fn visit_u64<E: Error>(self, bytes: u64) -> Result<Size, E> {
                Ok(Size::bytes(bytes))
            }

            fn visit_i64<E: Error>(self, bytes: i64) -> Result<Size, E> {
                self.visit_str(&bytes.to_string())
            }

            fn visit_f64<E: Error>(self, bytes: f64) -> Result<Size, E> {
                self.visit_str(&bytes.to_string())
            }
        }

        deserializer.deserialize_any(NumberOrText)
    }
}

/// Prints a number of bytes for people to read, honouring width and alignment.
///
/// ```
/// assert_eq!(format!("{:>9}", tallow::Bytes(3 << 29)), " 1.50 GiB");
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Bytes(pub u64);

impl fmt::Display for Bytes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.0 < 1024 {
            return f.pad(&format!("{} B", self.0));
        }
        let (mut value, mut unit) = (self.0 as f64 / 1024.0, 0);
        // Just under 1024 would round to "1024.00", so it moves up a unit too.
        while value >= 1023.995 {
            value /= 1024.0;
            unit += 1;
        }
        f.pad(&format!("{value:.2} {}", UNITS[unit]))
    }
}

/// Text that is not a size. The message says what was expected.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("expected {expected}, found {found:?}")]
pub struct SizeError {
    expected: &'static str,
    found: String,
}

impl SizeError {
    const LONGEST_QUOTE: usize = 40;

    fn new(text: &str, expected: &'static str) -> Self {
        let mut found: String = text.chars().take(Self::LONGEST_QUOTE).collect();
        if found.len() < text.len() {
            found.push_str("...");
        }
        Self { expected, found }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_plain_decimal_and_binary_sizes() {
        for (text, bytes) in [
            ("123", 123),
            ("512 B", 512),
            ("36GB", 36_000_000_000),
            ("36GiB", 36 << 30),
            ("1.5 kB", 1500),
            ("2mib", 2 << 20),
            ("1e6", 1_000_000),
            ("0.1Gi", 107_374_182),
            ("1_000", 1000),
            (" 8\u{a0}GiB\r\n", 8 << 30),
            ("18446744073709551615", u64::MAX),
        ] {
            assert_eq!(parse_size(text), Ok(bytes), "{text:?}");
            assert_eq!(text.parse(), Ok(Size::bytes(bytes)), "{text:?}");
        }
    }

    #[test]
    fn refusals_say_what_was_expected() {
        let nonsense = ["-1", "36 GBs", "lots", "", " ", "GB", "5iB", "5 €"];
        let ambiguous = ["1,5 GB", "1 5GB", "1G B"];
        for text in nonsense.into_iter().chain(ambiguous) {
            assert_eq!(parse_size(text), Err(SizeError::new(text, EXPECTED_BYTES)));
        }
        for (text, expected) in [
            ("50%", EXPECTED_BYTES),
            ("18446744073709551616", EXPECTED_SMALLER),
            ("16EiB", EXPECTED_SMALLER),
            ("1.5", EXPECTED_WHOLE),
        ] {
            assert_eq!(parse_size(text), Err(SizeError::new(text, expected)));
        }
        assert_eq!(
            parse_size("lots").unwrap_err().to_string(),
            "expected a size such as 123, 1.5 kB, 36GB or 36GiB, found \"lots\""
        );
    }

    #[test]
    fn percentages_are_exact_shares_of_the_total() {
        let share = |text: &str, total| text.parse::<Size>().map(|size| size.of(total));
        assert_eq!(share("90%", 10_000_000_000), Ok(9_000_000_000));
        assert_eq!(share("0.1 %", 1000), Ok(1));
        assert_eq!(share("100%", u64::MAX), Ok(u64::MAX));
        for text in ["101%", "-1%", "%", "NaN%", "5GB%"] {
            assert_eq!(
                share(text, 1),
                Err(SizeError::new(text, EXPECTED_PERCENTAGE))
            );
        }
    }

    #[test]
    fn a_size_prints_as_text_that_parses_back() {
        for text in ["0", "1500", "3KiB", "1536MiB", "8EiB", "3%", "12.5%"] {
            assert_eq!(text.parse::<Size>().unwrap().to_string(), text);
        }
    }

    #[test]
    fn bytes_print_in_the_largest_unit_that_fits() {
        for (bytes, text) in [
            (0, "0 B"),
            (1023, "1023 B"),
            (1024, "1.00 KiB"),
            ((1 << 30) - 1, "1.00 GiB"),
            (u64::MAX, "16.00 EiB"),
        ] {
            assert_eq!(Bytes(bytes).to_string(), text);
        }
    }
}
