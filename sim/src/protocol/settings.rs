//! What machine to simulate, and how that reaches a process through its environment.

use std::ffi::OsString;
use std::path::PathBuf;

use super::GIB;

const SETTINGS_VARIABLE: &str = "TALLOW_SIM";
const JOURNAL_VARIABLE: &str = "TALLOW_SIM_JOURNAL";

/// When queued work finishes. Races are judged by what the host knows, so alike in every mode.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Work {
    /// As soon as it is queued.
    Immediate,
    /// Late and in a seeded order. Each query of unfinished work lets some of it finish.
    Late,
    /// Only when the host waits for it, or a test says so. Queries change nothing.
    UntilWaited,
}

/// A way in which some real platform differs from a data-centre card under Linux.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Quirk {
    /// No virtual memory management, as on some vGPU profiles.
    NoVirtualMemory,
    /// No stream-ordered allocator.
    NoPools,
    /// At most this many bytes of addresses can be reserved, as on Jetson and Windows.
    AddressSpace(u64),
    /// The cards say that they share the host's memory.
    Integrated,
    /// Pages with the RDMA flag can be created and mapped, but set-access fails, as under WSL2.
    LateRdmaFailure,
    /// An older driver, such as 12000 for CUDA 12.0. It refuses functions that came later.
    DriverVersion(u32),
    /// Unmap and set-access wait for all queued work, held work included.
    BlockingUnmap,
    /// No card can be given access to another's memory, as with most consumer cards.
    NoPeerAccess,
}

/// The machine to simulate.
///
/// ```
/// use tallow_sim::{GIB, Quirk, Settings, Work};
///
/// let settings = Settings::new().cards([GIB, GIB]).work(Work::Immediate).quirk(Quirk::NoPools);
/// assert_eq!(settings.env()[0].0, "TALLOW_SIM");
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
#[must_use]
pub struct Settings {
    pub(crate) cards: Vec<u64>,
    pub(crate) contents: bool,
    pub(crate) work: Work,
    pub(crate) seed: u64,
    pub(crate) charges: bool,
    pub(crate) watch_blocks: bool,
    pub(crate) quirks: Vec<Quirk>,
    pub(crate) journal: Option<PathBuf>,
}

impl Default for Settings {
    fn default() -> Self {
        Self::new()
    }
}

impl Settings {
    /// The most cards that can be simulated.
    pub const MAX_CARDS: usize = 64;

    /// One 80 GiB card with contents, late work and watched blocks, and no charges or quirks.
    pub fn new() -> Self {
        Self {
            cards: vec![80 * GIB],
            contents: true,
            work: Work::Late,
            seed: 0,
            charges: false,
            watch_blocks: true,
            quirks: Vec::new(),
            journal: None,
        }
    }

    /// Sets each card's size in bytes. With no card, `cuInit` fails as it does on such a machine.
    pub fn cards(mut self, sizes: impl IntoIterator<Item = u64>) -> Self {
        self.cards = sizes.into_iter().collect();
        self
    }

    /// Sets whether copies and memsets really happen. Without contents, reads give zeros.
    pub fn contents(mut self, contents: bool) -> Self {
        self.contents = contents;
        self
    }

    /// Sets when work finishes.
    pub fn work(mut self, work: Work) -> Self {
        self.work = work;
        self
    }

    /// Seeds the order in which late work finishes.
    pub fn seed(mut self, seed: u64) -> Self {
        self.seed = seed;
        self
    }

    /// Sets whether contexts, cuBLAS handles and first launches take memory, as on a real card.
    pub fn charges(mut self, charges: bool) -> Self {
        self.charges = charges;
        self
    }

    /// Sets whether the allocator is asked to say where its blocks begin and end.
    pub fn watch_blocks(mut self, watch: bool) -> Self {
        self.watch_blocks = watch;
        self
    }

    /// Adds a quirk.
    pub fn quirk(mut self, quirk: Quirk) -> Self {
        self.quirks.push(quirk);
        self
    }

    /// Names a file to which every process appends its violations at once and its figures at exit.
    pub fn journal(mut self, path: impl Into<PathBuf>) -> Self {
        self.journal = Some(path.into());
        self
    }

    /// The environment variables that give a process these settings.
    pub fn env(&self) -> Vec<(&'static str, OsString)> {
        let journal = self.journal.clone().unwrap_or_default();
        vec![
            (SETTINGS_VARIABLE, self.encode().into()),
            (JOURNAL_VARIABLE, journal.into()),
        ]
    }

    /// The settings that this process's environment gives it.
    ///
    /// # Errors
    /// Names the setting that is not understood.
    pub fn from_env() -> Result<Self, String> {
        let variable = |name| std::env::var_os(name).unwrap_or_default();
        let text = variable(SETTINGS_VARIABLE);
        Self::decode(&text.to_string_lossy(), variable(JOURNAL_VARIABLE))
    }

    fn encode(&self) -> String {
        let cards: Vec<_> = self.cards.iter().map(u64::to_string).collect();
        let work = match self.work {
            Work::Immediate => "immediate",
            Work::Late => "late",
            Work::UntilWaited => "until-waited",
        };
        let mut items = vec![
            format!("cards:{}", cards.join("+")),
            format!("contents:{}", self.contents),
            format!("work:{work}"),
            format!("seed:{}", self.seed),
            format!("charges:{}", self.charges),
            format!("watch-blocks:{}", self.watch_blocks),
        ];
        items.extend(self.quirks.iter().map(|quirk| match quirk {
            Quirk::NoVirtualMemory => "no-virtual-memory".into(),
            Quirk::NoPools => "no-pools".into(),
            Quirk::AddressSpace(bytes) => format!("address-space:{bytes}"),
            Quirk::Integrated => "integrated".into(),
            Quirk::LateRdmaFailure => "late-rdma-failure".into(),
            Quirk::DriverVersion(version) => format!("driver-version:{version}"),
            Quirk::BlockingUnmap => "blocking-unmap".into(),
            Quirk::NoPeerAccess => "no-peer-access".into(),
        }));
        items.join(",")
    }

    pub(crate) fn decode(text: &str, journal: OsString) -> Result<Self, String> {
        let mut settings = Self::new();
        settings.journal = (!journal.is_empty()).then(|| journal.into());
        for item in text.split(',').filter(|item| !item.is_empty()) {
            settings = settings
                .with(item)
                .ok_or_else(|| format!("{SETTINGS_VARIABLE}: `{item}` is not a valid setting"))?;
        }
        settings.check()?;
        Ok(settings)
    }

    pub(crate) fn check(&self) -> Result<(), String> {
        match self.cards.len() {
            0..=Self::MAX_CARDS => Ok(()),
            cards => Err(format!(
                "{cards} cards were asked for, and at most {} can be simulated",
                Self::MAX_CARDS
            )),
        }
    }

    fn with(self, item: &str) -> Option<Self> {
        Some(match item.split_once(':').unwrap_or((item, "")) {
            ("cards", sizes) => {
                let sizes = sizes.split_terminator('+').map(|size| size.parse().ok());
                self.cards(sizes.collect::<Option<Vec<_>>>()?)
            }
            ("contents", on) => self.contents(on.parse().ok()?),
            ("work", "immediate") => self.work(Work::Immediate),
            ("work", "late") => self.work(Work::Late),
            ("work", "until-waited") => self.work(Work::UntilWaited),
            ("seed", seed) => self.seed(seed.parse().ok()?),
            ("charges", on) => self.charges(on.parse().ok()?),
            ("watch-blocks", on) => self.watch_blocks(on.parse().ok()?),
            ("no-virtual-memory", "") => self.quirk(Quirk::NoVirtualMemory),
            ("no-pools", "") => self.quirk(Quirk::NoPools),
            ("address-space", bytes) => self.quirk(Quirk::AddressSpace(bytes.parse().ok()?)),
            ("integrated", "") => self.quirk(Quirk::Integrated),
            ("late-rdma-failure", "") => self.quirk(Quirk::LateRdmaFailure),
            ("driver-version", version) => self.quirk(Quirk::DriverVersion(version.parse().ok()?)),
            ("blocking-unmap", "") => self.quirk(Quirk::BlockingUnmap),
            ("no-peer-access", "") => self.quirk(Quirk::NoPeerAccess),
            _ => return None,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_setting_survives_the_environment() {
        let settings = Settings::new()
            .cards([1, GIB])
            .contents(false)
            .work(Work::UntilWaited)
            .seed(7)
            .charges(true)
            .watch_blocks(false)
            .quirk(Quirk::NoVirtualMemory)
            .quirk(Quirk::NoPools)
            .quirk(Quirk::AddressSpace(8 * GIB))
            .quirk(Quirk::Integrated)
            .quirk(Quirk::LateRdmaFailure)
            .quirk(Quirk::DriverVersion(12000))
            .quirk(Quirk::BlockingUnmap)
            .quirk(Quirk::NoPeerAccess)
            .journal("a,b:c");
        for settings in [settings, Settings::new().cards([])] {
            let journal = settings.env().remove(1).1;
            assert_eq!(Settings::decode(&settings.encode(), journal), Ok(settings));
        }
    }

    #[test]
    fn a_bad_setting_is_named() {
        let error = Settings::decode("seed:1,work:soon", OsString::new()).unwrap_err();
        assert!(error.contains("`work:soon`"), "{error}");
        assert!(Settings::new().cards([1; 65]).check().is_err());
    }
}
