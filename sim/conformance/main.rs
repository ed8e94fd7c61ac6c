//! Asks a real CUDA driver what its documentation leaves open, and compares the simulated one.
//!
//! It uses whichever `libcuda.so.1` it finds, and needs no toolkit. Each question is asked in two
//! new processes, one on each driver, since many leave the driver in a bad state.

mod compare;
mod lab;
mod measure;
mod questions;

use std::env;
use std::process::ExitCode;

const USAGE: &str = "\
Usage: tallow-conformance [compare [WORD] | measure]

  compare  Asks the card and the simulated driver each question that has WORD in it
  measure  Times the driver's calls, and finds what memory a context and cuBLAS take

With no command it does both. Exit status: 0 if the simulated driver agrees with the
card or is stricter, 1 if it differs in another way, 2 if there is no card to ask.";

fn main() -> ExitCode {
    let arguments: Vec<_> = env::args_os().skip(1).collect();
    let arguments: Vec<_> = arguments
        .iter()
        .map(|a| a.to_str().unwrap_or("?"))
        .collect();
    let agrees = match arguments[..] {
        [] => compare::run("").and_then(|agrees| measure::run().map(|()| agrees)),
        ["compare"] => compare::run(""),
        ["compare", word] => compare::run(word),
        ["measure"] => measure::run().map(|()| true),
        [compare::ASK, question] => compare::answer(question).map(|()| true),
        ["-h" | "--help"] => {
            println!("{USAGE}");
            Ok(true)
        }
        _ => Err(format!("unknown arguments {arguments:?}\n\n{USAGE}").into()),
    };
    match agrees {
        Ok(agrees) => ExitCode::from(u8::from(!agrees)),
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::from(2)
        }
    }
}

type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;
