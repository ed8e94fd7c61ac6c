//! Holds tallow's entry points to `functions.txt`, which sorts every function of the driver.

use std::collections::BTreeSet;
use std::fmt::Write;
use std::path::Path;
use std::process::Command;

use super::{SOURCES, under_tallow};
use crate::support::Run;

const FIRST_RELEASE: u32 = 2000;
const NEWEST_RELEASE: u32 = 13050;
/// The forms that this release replaced take 32-bit addresses, and fail in a 64-bit context.
const WIDE_ADDRESSES: u32 = 3020;
const PER_THREAD_FLAG: u32 = 2;

/// One of a function's exported symbols.
struct Form {
    function: &'static str,
    symbol: String,
    /// The first and the last release in which the function's name means this form.
    releases: [u32; 2],
    /// The flags of `cuGetProcAddress` that lead to it.
    flags: Vec<u32>,
    is_hooked: bool,
}

fn forms() -> Vec<Form> {
    let mut forms = Vec::new();
    let mut is_hooked = false;
    for line in include_str!("functions.txt").lines() {
        if line.starts_with('[') {
            is_hooked = line.starts_with("[hooked]");
        } else if line.starts_with("cu") {
            forms.extend(line.split(' ').flat_map(|word| forms_of(word, is_hooked)));
        }
    }
    forms
}

fn forms_of(word: &'static str, is_hooked: bool) -> Vec<Form> {
    let (word, per_thread) = word
        .split_once('+')
        .map_or((word, None), |(a, b)| (a, Some(b)));
    let mut parts = word.split('@');
    let function = parts.next().unwrap();
    let mut starts = vec![FIRST_RELEASE];
    starts.extend(parts.map(|release| release.parse::<u32>().unwrap()));

    let mut forms = Vec::new();
    for (index, &first) in starts.iter().enumerate() {
        let next = starts.get(index + 1).copied();
        let is_narrow = next == Some(WIDE_ADDRESSES);
        let symbol = match index {
            0 => function.to_owned(),
            _ => format!("{function}_v{}", index + 1),
        };
        let form = |symbol, flags| Form {
            function,
            symbol,
            releases: [first, next.map_or(NEWEST_RELEASE, |next| next - 10)],
            flags,
            is_hooked: is_hooked && !is_narrow,
        };
        match per_thread.filter(|_| !is_narrow) {
            Some(suffix) => forms.extend([
                form(format!("{symbol}_{suffix}"), vec![PER_THREAD_FLAG]),
                form(symbol, vec![0, 1]),
            ]),
            None => forms.push(form(symbol, vec![0, 1, PER_THREAD_FLAG])),
        }
    }
    forms
}

/// The driver functions that cudarc declares, for any release of CUDA.
fn declared_by_cudarc() -> BTreeSet<String> {
    let mut cargo = Command::new(env!("CARGO"));
    cargo.args([
        "metadata",
        "--format-version=1",
        "--filter-platform=host-tuple",
    ]);
    let metadata = Run::of(&mut cargo).expect_status(0).json();
    let packages = metadata["packages"].as_array().unwrap();
    let mut names = BTreeSet::new();
    for cudarc in packages
        .iter()
        .filter(|package| package["name"] == "cudarc")
    {
        let manifest = Path::new(cudarc["manifest_path"].as_str().unwrap());
        let bindings = manifest.with_file_name("src/driver/sys/mod.rs");
        for rest in std::fs::read_to_string(bindings)
            .unwrap()
            .split("fn cu")
            .skip(1)
        {
            if rest.starts_with(char::is_uppercase) {
                names.insert(format!("cu{}", rest.split('(').next().unwrap()));
            }
        }
    }
    names
}

#[test]
fn every_function_that_cudarc_declares_is_sorted_once() {
    let mut unsorted = declared_by_cudarc();
    assert!(unsorted.contains("cuMemAllocAsync"), "cudarc has changed");
    let mut seen = BTreeSet::new();
    for Form { symbol, .. } in forms() {
        unsorted.remove(&symbol);
        assert!(seen.insert(symbol.clone()), "{symbol} is sorted twice");
    }
    assert!(unsorted.is_empty(), "add to functions.txt: {unsorted:?}");
}

#[test]
fn the_entry_points_are_every_form_of_the_hooked_functions() {
    let hooked = forms().into_iter().filter(|form| form.is_hooked);
    let hooked: BTreeSet<_> = hooked.map(|form| form.symbol).collect();
    let entries = tallow::__private::entry_points()
        .iter()
        .map(|(name, _)| name.to_str().unwrap());
    let entries = entries.filter(|name| !name.starts_with("cuda"));
    let entries: BTreeSet<_> = entries.map(String::from).collect();
    let in_only_one: Vec<_> = hooked.symmetric_difference(&entries).collect();
    assert!(in_only_one.is_empty(), "{in_only_one:?}");
}

#[test]
fn each_lookup_gives_the_right_form_and_nothing_that_the_driver_lacks() {
    let (mut requests, mut symbols) = (String::new(), String::new());
    for form in forms() {
        let (name, symbol, is_hooked) = (form.function, form.symbol, u8::from(form.is_hooked));
        if name == "cuCtxRecordEvent" {
            writeln!(symbols, "ABSENT({symbol})").unwrap();
            continue;
        } else if name != "cuGetProcAddress" {
            writeln!(symbols, "SYMBOL({symbol})").unwrap();
        }
        for release in form.releases {
            for flags in &form.flags {
                writeln!(
                    requests,
                    "FORM({name}, {release}, {flags}, {symbol}, {is_hooked})"
                )
                .unwrap();
            }
        }
    }
    let temporary = tempfile::tempdir().unwrap();
    let folder = temporary.path();
    std::fs::write(folder.join("forms.h"), requests).unwrap();
    std::fs::write(folder.join("symbols.h"), symbols).unwrap();
    let driver = ["-DDRIVER", "-shared", "-fPIC", "-o", "libcuda.so.1"];
    for options in [&driver[..], &["-ldl", "-o", "lookups"]] {
        let mut cc = Command::new("cc");
        cc.arg(Path::new(SOURCES).join("lookups.c"))
            .arg("-I.")
            .args(options);
        Run::of(cc.current_dir(folder)).expect_status(0);
    }
    let mut run = under_tallow(&folder.join("lookups"));
    Run::of(run.env("LD_LIBRARY_PATH", folder)).expect_status(0);
}
