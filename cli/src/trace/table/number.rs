//! Whole numbers, as programs and spreadsheets write them.

/// Why a field is no whole number. It completes "the field is X, which ...".
pub type Problem = &'static str;

const NOT_A_NUMBER: Problem = "is not a whole number";
const TOO_LARGE: Problem = "does not fit in 64 bits";
const NEGATIVE: Problem = "is negative";
const ROUNDED: Problem = "a spreadsheet has rounded; format the column as plain numbers";
const AMBIGUOUS: Problem = "could be a fraction or a number of thousands; write plain digits";

/// Marks between thousands that no country uses for fractions.
const PLAIN_GROUP_MARKS: [char; 6] = [' ', '\u{a0}', '\u{202f}', '\'', '\u{2019}', '_'];

/// Reads decimal or `0x` hexadecimal. The table's `delimiter` tells what a dot or a comma means:
/// spreadsheets choose semicolons where the comma is the decimal mark.
pub fn parse(field: &[u8], delimiter: u8) -> Result<u64, Problem> {
    if (1..20).contains(&field.len()) && field.iter().all(u8::is_ascii_digit) {
        return Ok(field
            .iter()
            .fold(0, |number, digit| number * 10 + u64::from(digit - b'0')));
    }
    let text = str::from_utf8(field).map_err(|_| NOT_A_NUMBER)?.trim();
    if let Some(hex) = text.strip_prefix("0x").or_else(|| text.strip_prefix("0X")) {
        return digits(hex, 16);
    }
    if text.parse::<f64>().is_ok_and(|number| number < 0.0) {
        return Err(NEGATIVE);
    }
    if text.contains(['e', 'E']) && text.replace(',', ".").parse::<f64>().is_ok() {
        return scientific(text);
    }
    let whole = without_zero_fraction(text.strip_prefix('+').unwrap_or(text));
    let Some(mark) = whole.chars().find(|c| !c.is_ascii_digit()) else {
        return digits(whole, 10);
    };
    let groups: Vec<_> = whole.split(mark).collect();
    if !(1..=3).contains(&groups[0].len()) || groups[1..].iter().any(|group| group.len() != 3) {
        return Err(NOT_A_NUMBER);
    }
    let local_mark = if delimiter == b';' { '.' } else { ',' };
    match mark {
        '.' | ',' if mark != local_mark && groups.len() == 2 => Err(AMBIGUOUS),
        '.' | ',' => digits(&groups.concat(), 10),
        _ if PLAIN_GROUP_MARKS.contains(&mark) => digits(&groups.concat(), 10),
        _ => Err(NOT_A_NUMBER),
    }
}

/// Reads `4.096E+03`, but not `4.10E+03`, which lacks a digit.
fn scientific(text: &str) -> Result<u64, Problem> {
    let (mantissa, exponent) = text.split_once(['e', 'E']).ok_or(NOT_A_NUMBER)?;
    let (whole, fraction) = mantissa.split_once(['.', ',']).unwrap_or((mantissa, ""));
    let exponent: usize = exponent.parse().map_err(|_| NOT_A_NUMBER)?;
    let (kept, rest) = fraction.split_at_checked(exponent).ok_or(ROUNDED)?;
    if rest.bytes().any(|digit| digit != b'0') {
        return Err(NOT_A_NUMBER);
    }
    digits(&[whole, kept].concat(), 10)
}

/// Three zeros are left alone, since they may be thousands.
fn without_zero_fraction(text: &str) -> &str {
    match text.rsplit_once(['.', ',']) {
        Some((whole, zeros)) if zeros.len() != 3 && zeros.bytes().all(|digit| digit == b'0') => {
            whole
        }
        _ => text,
    }
}

fn digits(text: &str, radix: u32) -> Result<u64, Problem> {
    if text.is_empty() || !text.chars().all(|c| c.is_digit(radix)) {
        return Err(NOT_A_NUMBER);
    }
    u64::from_str_radix(text, radix).map_err(|_| TOO_LARGE)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_every_unambiguous_spelling() {
        let spellings = [
            "1048576",
            "+1048576",
            "1.0485760E+06",
            "0x100000",
            "1048576.0",
            "1048576,00",
            "1,048,576",
            "1.048.576",
            "1 048 576",
            "1'048'576",
            "1,048,576.00",
        ];
        for text in spellings {
            for delimiter in *b",;" {
                assert_eq!(parse(text.as_bytes(), delimiter), Ok(1 << 20), "{text}");
            }
        }
        assert_eq!(parse(b"18446744073709551615", b','), Ok(u64::MAX));
    }

    #[test]
    fn the_delimiter_settles_a_single_mark() {
        assert_eq!(parse(b"4,096", b','), Ok(4096));
        assert_eq!(parse(b"4.096", b';'), Ok(4096));
        assert_eq!(parse(b"4.000", b','), Err(AMBIGUOUS));
        assert_eq!(parse(b"4,000", b';'), Err(AMBIGUOUS));
    }

    #[test]
    fn names_the_problem() {
        for (text, problem) in [
            ("-4", NEGATIVE),
            ("1.07E+09", ROUNDED),
            ("1,07E+09", ROUNDED),
            ("18446744073709551616", TOO_LARGE),
            ("1.5", NOT_A_NUMBER),
            ("12,34,567", NOT_A_NUMBER),
            ("4 KiB", NOT_A_NUMBER),
            ("0x", NOT_A_NUMBER),
            ("", NOT_A_NUMBER),
        ] {
            assert_eq!(parse(text.as_bytes(), b','), Err(problem), "{text}");
        }
    }
}
