//! What a simulated run means for somebody who is choosing a card.

use std::fmt;
use std::time::Duration;

use serde::Serialize;
use serde_json::{Value, json};
use tallow::Bytes;
use tallow_sim::Report;

use super::owners::{Owner, Recordings};
use crate::output::{BAD, GOOD};
use crate::supervise::Ending;

const OWNERS_SHOWN: usize = 5;
const REFUSALS_SHOWN: usize = 5;
const VIOLATIONS_SHOWN: usize = 5;

/// Room on each card for what a real driver takes and the simulated one does not.
#[derive(Clone, Copy)]
pub enum Allowance {
    /// Less is worth a warning.
    Advised(u64),
    /// Less fails the run.
    Required(u64),
}

impl Allowance {
    pub const USUAL: Self = Self::Advised(1 << 30);

    fn bytes(self) -> u64 {
        let (Self::Advised(bytes) | Self::Required(bytes)) = self;
        bytes
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
enum Outcome {
    Fits,
    /// The program ran to its end, with less than the allowance to spare.
    Tight,
    /// A refusal reached the program, whether or not it went on.
    OutOfMemory,
    /// The program failed, and not for want of memory.
    Failed,
    /// The program succeeded and never called the driver.
    Unused,
}

pub struct Verdict<'a> {
    outcome: Outcome,
    cards: &'a [u64],
    allowance: Allowance,
    pace: Option<Duration>,
    ending: Ending,
    report: Report,
    /// For each card. Empty where no trace tells.
    owners: Vec<Vec<Owner>>,
}

impl<'a> Verdict<'a> {
    pub fn new(
        cards: &'a [u64],
        allowance: Allowance,
        pace: Option<Duration>,
        ending: Ending,
        report: Report,
    ) -> Self {
        let leaves_room = (report.peak_bytes.iter().zip(cards))
            .all(|(&peak, &size)| peak == 0 || peak.saturating_add(allowance.bytes()) <= size);
        let used_driver = used_driver(&report);
        let outcome = match ending.status.success() || (used_driver && ending.was_stopped) {
            _ if report.out_of_memory => Outcome::OutOfMemory,
            false => Outcome::Failed,
            true if !used_driver => Outcome::Unused,
            true if leaves_room => Outcome::Fits,
            true => Outcome::Tight,
        };
        Self {
            outcome,
            cards,
            allowance,
            pace,
            ending,
            report,
            owners: cards.iter().map(|_| Vec::new()).collect(),
        }
    }

    pub fn name_owners(&mut self, recordings: &Recordings) {
        let cards = self.owners.iter_mut().zip(&self.report.peak_bytes);
        for (card, (owners, &peak)) in cards.enumerate() {
            if peak > 0 {
                *owners = recordings.owners_at_peak(card);
            }
        }
    }

    pub fn passed(&self) -> bool {
        let acceptable = self.fits().unwrap_or(self.outcome == Outcome::Unused);
        acceptable && self.report.violations.is_empty()
    }

    /// `None` when the run does not tell.
    fn fits(&self) -> Option<bool> {
        match self.outcome {
            Outcome::OutOfMemory => Some(false),
            _ if !self.report.violations.is_empty() => None,
            Outcome::Fits => Some(true),
            Outcome::Tight => Some(matches!(self.allowance, Allowance::Advised(_))),
            Outcome::Failed | Outcome::Unused => None,
        }
    }

    /// A program that stopped early may have needed more than its peak.
    fn smallest_card(&self, peak: u64) -> Option<u64> {
        let finished = matches!(self.outcome, Outcome::Fits | Outcome::Tight);
        (finished && peak > 0).then(|| peak.saturating_add(self.allowance.bytes()))
    }

    /// The driver's report, with the verdict's keys beside its own.
    pub fn to_json(&self) -> serde_json::Result<Value> {
        let peaks = self.report.peak_bytes.iter();
        let smallest: Vec<_> = peaks.map(|&peak| self.smallest_card(peak)).collect();
        let mut object: Value = serde_json::from_str(&self.report.to_json())?;
        object["outcome"] = json!(self.outcome);
        object["fits"] = json!(self.fits());
        object["exit_code"] = json!(self.ending.status.code());
        object["stopped"] = json!(self.ending.was_stopped);
        object["card_bytes"] = json!(self.cards);
        object["allowance_bytes"] = json!(self.allowance.bytes());
        object["smallest_card_bytes"] = json!(smallest);
        object["owners_at_peak"] = json!(self.owners);
        Ok(object)
    }

    fn write_headline(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match (self.outcome, self.fits()) {
            (Outcome::Fits | Outcome::Tight, None) => {
                write!(f, "{BAD}the program broke the driver's rules.{BAD:#}")
            }
            (Outcome::Unused, _) => write!(f, "the command used no card."),
            (Outcome::Fits, _) if self.ending.was_stopped => {
                write!(
                    f,
                    "{GOOD}it fits,{GOOD:#} as far as it had got when it was stopped."
                )
            }
            (Outcome::Fits, _) => write!(f, "{GOOD}it fits.{GOOD:#}"),
            (Outcome::Tight, Some(true)) => write!(
                f,
                "it fits the simulated card, but leaves less than the allowance: a real one may \
                 be too small."
            ),
            (Outcome::Tight, _) => write!(
                f,
                "{BAD}it does not fit:{BAD:#} it leaves less than the allowance."
            ),
            (Outcome::OutOfMemory, _) => write!(
                f,
                "{BAD}it does not fit:{BAD:#} it ran out of memory. Run it with `--gpu 1TiB` to \
                 learn the smallest card that would do."
            ),
            (Outcome::Failed, _) => write!(
                f,
                "{BAD}the command failed{BAD:#} ({}).",
                self.ending.status
            ),
        }
    }

    fn write_cards(&self, f: &mut fmt::Formatter) -> fmt::Result {
        for (card, (&peak, &size)) in self.report.peak_bytes.iter().zip(self.cards).enumerate() {
            write!(
                f,
                "\n  card {card}: peak {} of {}",
                Bytes(peak),
                Bytes(size)
            )?;
            if let Some(smallest) = self.smallest_card(peak) {
                write!(f, "; the smallest card that would do: {}", Bytes(smallest))?;
            }
            for Owner { name, bytes, .. } in self.owners[card].iter().take(OWNERS_SHOWN) {
                write!(f, "\n    {:>10}  {name:?}", Bytes(*bytes))?;
            }
        }
        for refusal in self.report.refusals.iter().take(REFUSALS_SHOWN) {
            write!(f, "\n  Process {} was refused ", refusal.process)?;
            match refusal.request {
                Some((card, bytes)) => write!(f, "{} more on card {card}.", Bytes(bytes))?,
                None => write!(f, "a call that takes memory.")?,
            }
        }
        match self.pace {
            Some(pace) => write!(
                f,
                "\n  Each kernel took {pace:?}. A card's own times make other queues."
            )?,
            None => write!(
                f,
                "\n  Kernels took no time, so a server's requests did not pile up as on a card (--pace)."
            )?,
        }
        write!(
            f,
            "\n  Not seen: the CUDA context, kernels' code, cuBLAS workspaces, and shapes that \
             depend on\n  computed values. The allowance for them is {} a card (--allowance).",
            Bytes(self.allowance.bytes())
        )
    }

    fn write_checks(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Report {
            unknown_launches,
            violations,
            ..
        } = &self.report;
        if *unknown_launches > 0 {
            write!(
                f,
                "\n  Launches not checked for races, their arguments unknown: {unknown_launches}"
            )?;
        }
        if !violations.is_empty() {
            let count = violations.len();
            write!(f, "\n{BAD}Broken driver rules: {count}{BAD:#}")?;
        }
        for violation in violations.iter().take(VIOLATIONS_SHOWN) {
            write!(f, "\n  {violation}")?;
        }
        if violations.len() > VIOLATIONS_SHOWN {
            write!(f, "\n  --report FILE lists the rest.")?;
        }
        Ok(())
    }
}

/// A process that a signal ended leaves its peaks and no calls.
fn used_driver(report: &Report) -> bool {
    report.out_of_memory
        || !report.calls.is_empty()
        || report.peak_bytes.iter().any(|&peak| peak > 0)
}

impl fmt::Display for Verdict<'_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "tallow sim: ")?;
        self.write_headline(f)?;
        if used_driver(&self.report) {
            self.write_cards(f)?;
        }
        self.write_checks(f)
    }
}
