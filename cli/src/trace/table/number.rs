//! Whole numbers, as programs and spreadsheets write them.

use std::num::IntErrorKind;

/// Why a field is no whole number. It completes "the field is X, which ...".
pub type Problem = &'static str;

const NOT_A_NUMBER: Problem = "is not a whole number from 0 up";
const TOO_LARGE: Problem = "does not fit in 64 bits";
const ROUNDED: Problem = "a spreadsheet has rounded; format the column as plain numbers";
const AMBIGUOUS: Problem = "could be a fraction or a number of thousands; write plain digits";

const GROUP_MARKS: [char; 7] = [',', '.', ' ', '\u{a0}', '\u{202f}', '\'', '\u{2019}'];

/// Reads decimal or `0x` hexadecimal. The table's `delimiter` tells what a dot or a comma means:
/// spreadsheets choose semicolons where the comma is the decimal mark.
pub fn parse(field: &[u8], delimiter: u8) -> Result<u64, Problem> {
    let text = str::from_utf8(field).map_err(|_| NOT_A_NUMBER)?;
    if let Ok(number) = text.parse() {
        return Ok(number);
    }
    let text = text.trim().to_ascii_lowercase();
    if let Some(hex) = text.strip_prefix("0x") {
        return digits(hex, 16);
    }
    if let Some((mantissa, exponent)) = text.split_once("e+") {
        return scientific(mantissa, exponent.parse().map_err(|_| NOT_A_NUMBER)?);
    }
    let whole = match text.rsplit_once(['.', ',']) {
        Some((whole, "0" | "00")) => whole,
        _ => &text,
    };
    let groups: Vec<_> = whole.split(GROUP_MARKS).collect();
    let is_thousands = |group: &&str| group.len() == 3 && (1..=3).contains(&groups[0].len());
    if !groups[1..].iter().all(is_thousands) {
        return Err(NOT_A_NUMBER);
    }
    if groups.len() == 2 && whole.contains(if delimiter == b';' { ',' } else { '.' }) {
        return Err(AMBIGUOUS);
    }
    digits(&groups.concat(), 10)
}

/// Reads `4.096E+03`, but not `4.10E+03`, which lacks a digit.
fn scientific(mantissa: &str, exponent: usize) -> Result<u64, Problem> {
    let (whole, fraction) = mantissa.split_once(['.', ',']).unwrap_or((mantissa, ""));
    match fraction.split_at_checked(exponent).ok_or(ROUNDED)? {
        (kept, rest) if rest.trim_matches('0').is_empty() => digits(&[whole, kept].concat(), 10),
        _ => Err(NOT_A_NUMBER),
    }
}

fn digits(text: &str, radix: u32) -> Result<u64, Problem> {
    u64::from_str_radix(text, radix).map_err(|error| match error.kind() {
        IntErrorKind::PosOverflow => TOO_LARGE,
        _ => NOT_A_NUMBER,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_every_unambiguous_spelling() {
        let plain = ["1048576", "0x100000", "1.0485760E+06", "1048576,00"];
        let grouped = ["1,048,576.00", "1.048.576", "1 048 576", "1'048'576"];
        for text in plain.into_iter().chain(grouped) {
            for delimiter in *b",;" {
                assert_eq!(parse(text.as_bytes(), delimiter), Ok(1 << 20), "{text}");
            }
        }
        assert_eq!(parse(b"4,096", b','), Ok(4096));
        assert_eq!(parse(b"4.096", b';'), Ok(4096));
    }

    #[test]
    fn names_the_problem() {
        for (text, problem) in [
            ("4.000", AMBIGUOUS),
            ("1.07E+09", ROUNDED),
            ("18446744073709551616", TOO_LARGE),
            ("-4", NOT_A_NUMBER),
            ("1.5", NOT_A_NUMBER),
            ("12,34,567", NOT_A_NUMBER),
            ("1024,512", NOT_A_NUMBER),
            ("4 KiB", NOT_A_NUMBER),
            ("0x", NOT_A_NUMBER),
        ] {
            assert_eq!(parse(text.as_bytes(), b','), Err(problem), "{text}");
        }
        assert_eq!(parse(b"4,000", b';'), Err(AMBIGUOUS));
    }
}
