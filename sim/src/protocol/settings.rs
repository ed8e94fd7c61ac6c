//! What machine to simulate, and how that reaches a process through its environment.

use std::ffi::OsString;
use std::io;
use std::path::PathBuf;
use std::time::Duration;

use super::sharing::Sharing;
use super::{GIB, Model};

const SETTINGS_VARIABLE: &str = "TALLOW_SIM";
const JOURNAL_VARIABLE: &str = "TALLOW_SIM_JOURNAL";
/// That of a card with no model, which is otherwise like an A100.
const USUAL_CAPABILITY: u32 = 80;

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
    /// By card. It may be shorter than the list of cards.
    models: Vec<Option<Model>>,
    capability: Option<u32>,
    shared: bool,
    pub(crate) harmless: bool,
    pub(crate) pace: Duration,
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
    pub const MAX_CARDS: usize = super::MAX_CARDS;
    /// The release that the driver says it is.
    pub const DRIVER_RELEASE: &str = "580.00";

    /// One 80 GiB card with contents, late work and watched blocks, and no charges or quirks.
    pub fn new() -> Self {
        Self {
            cards: vec![80 * GIB],
            models: Vec::new(),
            capability: None,
            shared: false,
            harmless: false,
            pace: Duration::ZERO,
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

    /// Gives each card in turn the name and compute capability of a model, or of none.
    pub fn models(mut self, models: impl IntoIterator<Item = Option<Model>>) -> Self {
        self.models = models.into_iter().collect();
        self
    }

    /// Sets the compute capability of every card, whatever its model: 89 for 8.9.
    pub fn capability(mut self, capability: u32) -> Self {
        self.capability = Some(capability);
        self
    }

    /// Sets whether the processes that have one [journal](Self::journal) share the cards.
    pub fn shared(mut self, shared: bool) -> Self {
        self.shared = shared;
        self
    }

    /// Sets whether what a kernel would have computed reads as ones and zeros, in place of junk.
    pub fn harmless(mut self, harmless: bool) -> Self {
        self.harmless = harmless;
        self
    }

    /// Sets how long each kernel takes on the host's clock.
    pub fn pace(mut self, pace: Duration) -> Self {
        self.pace = pace;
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

    /// The size of each card.
    pub fn card_sizes(&self) -> &[u64] {
        &self.cards
    }

    /// What the driver calls a card.
    pub fn name_of(&self, card: usize) -> String {
        match self.model_of(card) {
            Some(model) => format!("{} (simulated)", model.name),
            None => "Simulated GPU (runs no kernel)".to_owned(),
        }
    }

    /// A card's compute capability: 89 for 8.9.
    pub fn capability_of(&self, card: usize) -> u32 {
        let of_model = self.model_of(card).map(|model| model.capability);
        self.capability.or(of_model).unwrap_or(USUAL_CAPABILITY)
    }

    /// A card's UUID.
    pub fn uuid(card: usize) -> [u8; 16] {
        (u128::from_be_bytes(*b"tallow-sim\0\0\0\0\0\0") + card as u128).to_be_bytes()
    }

    /// The same as `nvidia-smi` writes it.
    pub fn uuid_text(card: usize) -> String {
        let digits = format!("{:032x}", u128::from_be_bytes(Self::uuid(card)));
        let groups = [0..8, 8..12, 12..16, 16..20, 20..32].map(|group| &digits[group]);
        format!("GPU-{}", groups.join("-"))
    }

    /// What the processes that share a card hold there, for a process that holds nothing.
    ///
    /// # Errors
    /// If the run has ended, and its files are gone.
    pub fn held_by_others(&self, card: usize) -> io::Result<u64> {
        (self.sharing()).map_or(Ok(0), |mut sharing| sharing.turn()?.held_by_others(card))
    }

    pub(crate) fn sharing(&self) -> Option<Sharing> {
        let journal = self.journal.as_deref().filter(|_| self.shared);
        journal.map(Sharing::beside)
    }

    fn model_of(&self, card: usize) -> Option<Model> {
        *self.models.get(card)?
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
        let key = |model: &Option<Model>| model.map_or("none", |model| model.key);
        let models: Vec<_> = self.models.iter().map(key).collect();
        let mut items = vec![
            format!("cards:{}", cards.join("+")),
            format!("models:{}", models.join("+")),
            format!("shared:{}", self.shared),
            format!("harmless:{}", self.harmless),
            format!("pace:{}", self.pace.as_nanos()),
            format!("contents:{}", self.contents),
            format!("work:{work}"),
            format!("seed:{}", self.seed),
            format!("charges:{}", self.charges),
            format!("watch-blocks:{}", self.watch_blocks),
        ];
        items.extend(self.capability.map(|number| format!("capability:{number}")));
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
            ("models", keys) => {
                let find = |key| {
                    (key == "none")
                        .then_some(None)
                        .or(Model::find(key).map(Some))
                };
                self.models(
                    keys.split_terminator('+')
                        .map(find)
                        .collect::<Option<Vec<_>>>()?,
                )
            }
            ("capability", number) => self.capability(number.parse().ok()?),
            ("shared", on) => self.shared(on.parse().ok()?),
            ("harmless", on) => self.harmless(on.parse().ok()?),
            ("pace", nanoseconds) => self.pace(Duration::from_nanos(nanoseconds.parse().ok()?)),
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
            .models([None, Model::find("t4")])
            .capability(86)
            .shared(true)
            .harmless(true)
            .pace(Duration::from_micros(5))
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
