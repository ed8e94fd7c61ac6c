//! Puts each question to both drivers, and prints the answers side by side.

use std::collections::VecDeque;
use std::process::{self, Command};
use std::time::Duration;
use std::{env, thread};

use tallow_sim::{GIB, Settings, Simulation, Work};

use crate::Result;
use crate::lab::Lab;
use crate::questions::{self, OK, SEPARATOR};

/// The command by which the program asks one question in a child.
pub const ASK: &str = "ask";
const TIMEOUT: Duration = Duration::from_secs(30);
/// Starting a real driver takes about a second, most of it spent waiting.
const PROCESSES: usize = 6;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Verdict {
    Same,
    /// The card accepts what the simulated driver refuses or reports.
    Stricter,
    Differs,
    NotAsked,
}

impl Verdict {
    fn of(card: &str, simulated: &str) -> Self {
        let mut parts = card.split(SEPARATOR).zip(simulated.split(SEPARATOR));
        if card == questions::NEEDS_TWO_CARDS {
            Self::NotAsked
        } else if card.starts_with("failed") || simulated.starts_with("failed") {
            Self::Differs
        } else if card == simulated {
            Self::Same
        } else if parts.all(|(card, simulated)| card == simulated || card == OK) {
            Self::Stricter
        } else {
            Self::Differs
        }
    }

    fn name(self) -> &'static str {
        match self {
            Self::Same => "same",
            Self::Stricter => "stricter",
            Self::Differs => "differs",
            Self::NotAsked => "not asked",
        }
    }
}

/// Returns whether the simulated driver is nowhere more lenient than the card, or just different.
pub fn run(word: &str) -> Result<bool> {
    println!("Card: {}\n", Lab::open()?.describe()?);
    let texts: Vec<_> = questions::all()
        .map(|q| q.0)
        .filter(|t| t.contains(word))
        .collect();
    if texts.is_empty() {
        return Err(format!("no question has `{word}` in it").into());
    }

    println!("| Question | Card | Simulated | Verdict |\n|---|---|---|---|");
    let mut verdicts = Vec::new();
    thread::scope(|scope| -> Result<()> {
        let mut waiting = texts
            .iter()
            .map(|&text| (text, scope.spawn(move || ask_both(text))));
        let mut running: VecDeque<_> = waiting.by_ref().take(PROCESSES).collect();
        while let Some((text, asking)) = running.pop_front() {
            let [card, simulated] = asking.join().expect("asking does not panic")?;
            running.extend(waiting.next());
            let verdict = Verdict::of(&card, &simulated);
            println!("| {text} | {card} | {simulated} | {} |", verdict.name());
            verdicts.push(verdict);
        }
        Ok(())
    })?;
    let kinds = [
        Verdict::Same,
        Verdict::Stricter,
        Verdict::Differs,
        Verdict::NotAsked,
    ];
    let counts = kinds.map(|kind| {
        let count = verdicts.iter().filter(|&&verdict| verdict == kind).count();
        format!("{}: {count}", kind.name())
    });
    println!("\n{}\n", counts.join(", "));
    Ok(!verdicts.contains(&Verdict::Differs))
}

fn ask_both(question: &str) -> Result<[String; 2]> {
    let command = || -> Result<Command> {
        let mut command = Command::new(env::current_exe()?);
        command.args([ASK, question]);
        Ok(command)
    };
    let simulation = Simulation::new(&Settings::new().cards([80 * GIB; 2]).work(Work::Immediate))?;
    let card = ask(&mut command()?)?;
    let mut simulated = ask(simulation.apply(&mut command()?))?;
    if let Some(violation) = simulation.report()?.violations.first() {
        simulated += &format!("{SEPARATOR}violation: {}", violation.rule.name());
    }
    Ok([card, simulated])
}

fn ask(command: &mut Command) -> Result<String> {
    let output = command.output()?;
    let text = |bytes| String::from_utf8_lossy(bytes).trim().replace('\n', " ");
    Ok(match output.status.success() {
        true => text(&output.stdout),
        false => format!("failed ({}) {}", output.status, text(&output.stderr)),
    })
}

/// The child's part: prints the answer of this process's driver.
pub fn answer(text: &str) -> Result<()> {
    let question = questions::all().find(|question| question.0 == text);
    let ask = question.ok_or("there is no such question")?.1;
    thread::spawn(|| {
        thread::sleep(TIMEOUT);
        eprintln!("no answer in {TIMEOUT:?}");
        process::abort();
    });
    questions::register_exit_handler();
    print!("{}", ask(&Lab::open()?)?);
    Ok(())
}
