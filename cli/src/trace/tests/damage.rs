//! Seeded fuzzing. Whatever the damage, a reader refuses the file or returns a trace that every
//! consumer can use. `TALLOW_FUZZ_ROUNDS` makes the run longer.

use std::io::sink;
use std::panic::catch_unwind;

use fastrand::Rng;

use super::*;
use crate::html::Document;
use crate::replay::Program;
use crate::trace::{perfetto, pytorch};

const TOKENS: [&[u8]; 14] = [
    b"\"",
    b",",
    b"\n",
    b"\r",
    b"-",
    b"0",
    b"0x",
    b"9007199254740991",
    b"4611686018427387904",
    b"18446744073709551615",
    b"\xff",
    b"(",
    b"h\x01",
    b"\x8a\x08\xff\xff\xff\xff\xff\xff\xff\x7f",
];

fn damage(file: &mut Vec<u8>, random: &mut Rng) {
    let start = random.usize(..=file.len());
    let range = start..file.len().min(start + random.usize(..12));
    let replacement = match random.u8(..4) {
        0 => Vec::new(),
        1 => range.clone().map(|_| random.u8(..)).collect(),
        2 => TOKENS[random.usize(..TOKENS.len())].to_vec(),
        _ => file
            .iter()
            .skip(random.usize(..=file.len()))
            .take(random.usize(..60))
            .copied()
            .collect(),
    };
    file.splice(range, replacement);
}

/// Swaps one number for another, which leaves the syntax whole and so reaches further.
fn renumber(file: &mut Vec<u8>, random: &mut Rng) {
    let from = random.usize(..=file.len());
    let start = from
        + file[from..]
            .iter()
            .take_while(|byte| !byte.is_ascii_digit())
            .count();
    let length = file[start..]
        .iter()
        .take_while(|byte| byte.is_ascii_alphanumeric())
        .count();
    file.splice(
        start..start + length,
        (random.u64(..) >> random.u32(..64))
            .to_string()
            .into_bytes(),
    );
}

fn is_usable(file: &[u8]) -> bool {
    let Ok(trace) = read(file, None) else {
        return false;
    };
    Program::compile(&trace);
    if trace.has_layout() {
        Document::new(String::new(), &trace, false)
            .to_html()
            .unwrap();
        pytorch::write_pickle(&trace, sink()).unwrap();
        perfetto::write(&trace, sink()).unwrap();
    }
    true
}

#[test]
fn no_damage_causes_a_panic() {
    let rounds = std::env::var("TALLOW_FUZZ_ROUNDS").map_or(600, |rounds| rounds.parse().unwrap());
    let texts = [PLAIN, RECORDING, RMM, MINIMALLOC, SNAPSHOT, WITH_DRIVER]
        .map(|text| text.as_bytes().to_vec());
    let originals = texts
        .into_iter()
        .chain([pickle(&parse(SNAPSHOT)), gzip(RECORDING.as_bytes())]);
    for (seed, original) in (0..).zip(originals) {
        let mut random = Rng::with_seed(seed);
        let mut accepted = 0;
        for _ in 0..rounds {
            let mut file = original.clone();
            let edit = if random.bool() { damage } else { renumber };
            (0..random.u8(1..4)).for_each(|_| edit(&mut file, &mut random));
            let outcome = catch_unwind(|| is_usable(&file));
            accepted +=
                u32::from(outcome.unwrap_or_else(|_| panic!("on b\"{}\"", file.escape_ascii())));
        }
        assert!(
            0 < accepted && accepted < rounds,
            "file {seed}: {accepted} accepted"
        );
    }
}
