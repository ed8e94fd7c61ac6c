//! How much of each tier a job may use: given by the user, or found on the machine.

use std::io;
use std::num::NonZeroU32;
use std::path::PathBuf;

use crate::Size;
use crate::machine::{self, Machine, ThisMachine};

const HOST_SHARE: Size = Size::percent(90.0);
const DISK_SHARE: Size = Size::percent(95.0);
const MARGIN_SHARE: Size = Size::percent(10.0);
const LEAST_MARGIN: u64 = 1 << 30;

/// The bytes that a plan may use on each tier.
#[derive(Clone, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct Budgets {
    /// On each device.
    pub device: u64,
    /// A hard limit to suit the budget: it leaves the margin for what a plan does not count.
    /// `None` with unified memory, or when no card was looked at.
    pub device_cap: Option<u64>,
    /// On the host, for all devices together.
    pub host: u64,
    /// On the disk, for all devices together.
    pub disk: u64,
    /// How many devices share the job.
    pub devices: NonZeroU32,
    /// Whether the devices' memory is the host's, so that `host` has to cover both.
    pub unified: bool,
    /// The folder for spill files.
    #[cfg_attr(feature = "serde", serde(serialize_with = "serialize_lossily"))]
    pub scratch: PathBuf,
}

impl Budgets {
    /// Exactly these budgets, for one device with memory of its own. [`Resources`] finds them.
    pub fn new(device: u64, host: u64, disk: u64) -> Self {
        Self {
            device,
            device_cap: None,
            host,
            disk,
            devices: NonZeroU32::MIN,
            unified: false,
            scratch: machine::default_scratch(),
        }
    }
}

#[cfg(feature = "serde")]
fn serialize_lossily<S: serde::Serializer>(
    path: &std::path::Path,
    to: S,
) -> Result<S::Ok, S::Error> {
    to.collect_str(&path.display())
}

/// What budgets need to know about a card.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Card {
    /// The bytes that can be had now.
    pub free: u64,
    /// The card's size.
    pub total: u64,
    /// Whether its memory is the host's.
    pub integrated: bool,
}

impl Card {
    /// A card with memory of its own. [`Device::as_card`](crate::Device::as_card) measures one.
    pub fn new(free: u64, total: u64) -> Self {
        Self {
            free,
            total,
            integrated: false,
        }
    }

    /// Room for the context, library workspaces and the allocator's rounding.
    fn margin(&self) -> u64 {
        MARGIN_SHARE.of(self.total).max(LEAST_MARGIN)
    }
}

/// The budgets that the user gives. The rest are found on the machine.
///
/// ```
/// use tallow::plan::{Card, Resources};
///
/// let card = Card::new(30 << 30, 40 << 30);
/// let budgets = Resources::new().host(tallow::parse_size("8GiB")?).disk(0).budgets(&[card])?;
/// assert_eq!((budgets.device, budgets.device_cap), (26 << 30, Some(30 << 30)));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[must_use]
pub struct Resources {
    device: Option<Size>,
    host: Option<Size>,
    disk: Option<Size>,
    devices: Option<NonZeroU32>,
    unified: Option<bool>,
    scratch: Option<PathBuf>,
}

/// A budget that was not given and could not be found.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum BudgetError {
    /// There is no card to measure.
    #[error("there is no card to measure: give the device budget in bytes")]
    NoCard,
    /// The job is for more devices than there are cards to measure.
    #[error("the job is for {wanted} devices, but there are {found}: give their budget in bytes")]
    #[non_exhaustive]
    TooFewCards {
        /// The number of devices asked for.
        wanted: u32,
        /// The number of cards.
        found: usize,
    },
    /// The available host memory is unknown.
    #[error("cannot find the available host memory: give the host budget in bytes")]
    Host(#[source] io::Error),
    /// The free space in the scratch folder is unknown.
    #[error("cannot find the free space in the scratch folder {folder:?}")]
    #[non_exhaustive]
    Disk {
        /// The scratch folder.
        folder: PathBuf,
        /// What the operating system said.
        source: io::Error,
    },
}

impl Resources {
    /// Leaves every budget to be found.
    pub fn new() -> Self {
        Self::default()
    }

    /// The budget of each device; a percentage is of the card's size.
    ///
    /// Default: its free memory, less the larger of 10% of the card and 1 GiB. Of several cards,
    /// the smallest decides.
    pub fn device(mut self, size: impl Into<Size>) -> Self {
        self.device = Some(size.into());
        self
    }

    /// The host budget; a percentage is of the memory available within the process's cgroups.
    /// Default: 90%.
    pub fn host(mut self, size: impl Into<Size>) -> Self {
        self.host = Some(size.into());
        self
    }

    /// The disk budget; a percentage is of the scratch folder's free space. Default: 95%.
    pub fn disk(mut self, size: impl Into<Size>) -> Self {
        self.disk = Some(size.into());
        self
    }

    /// How many devices share the job. Default: as many as there are cards, and at least one.
    pub fn devices(mut self, devices: NonZeroU32) -> Self {
        self.devices = Some(devices);
        self
    }

    /// Whether the devices' memory is the host's. Default: whether a card is integrated.
    pub fn unified(mut self, unified: bool) -> Self {
        self.unified = Some(unified);
        self
    }

    /// The folder for spill files, which need not exist yet. Default: `TMPDIR`, or `/var/tmp`.
    pub fn scratch(mut self, folder: impl Into<PathBuf>) -> Self {
        self.scratch = Some(folder.into());
        self
    }

    /// Completes the budgets for a job on `cards`.
    ///
    /// A budget given in bytes is taken as it is, so one machine can plan for another, and
    /// `cards` may then be empty.
    ///
    /// # Errors
    ///
    /// If a budget is missing or a percentage, and there is no measuring what it depends on.
    pub fn budgets(&self, cards: &[Card]) -> Result<Budgets, BudgetError> {
        self.budgets_on(&ThisMachine, cards)
    }

    fn budgets_on(&self, machine: &impl Machine, cards: &[Card]) -> Result<Budgets, BudgetError> {
        let found = u32::try_from(cards.len()).ok().and_then(NonZeroU32::new);
        let devices = self.devices.or(found).unwrap_or(NonZeroU32::MIN);
        let cards = &cards[..cards.len().min(devices.get() as usize)];
        let integrated = cards.iter().any(|card| card.integrated);
        let unified = self.unified.unwrap_or(integrated);

        let scratch = self.scratch.clone();
        let scratch = scratch.unwrap_or_else(machine::default_scratch);
        let disk = bytes_of(self.disk.unwrap_or(DISK_SHARE), || {
            machine.disk_free(&scratch)
        });
        let disk = disk.map_err(|source| BudgetError::Disk {
            folder: scratch.clone(),
            source,
        })?;

        let (device, device_cap, host) = if unified {
            let (device, host) = self.unified_budgets(machine, devices.get().into())?;
            (device, None, host)
        } else {
            let device = self.device_budget(cards, devices.get())?;
            let caps = cards.iter();
            let cap = caps.map(|card| device.saturating_add(card.margin()).min(card.free));
            let cap = cap.min().map(|cap| cap.max(device));
            (device, cap, self.host_budget(machine)?)
        };
        Ok(Budgets {
            device,
            device_cap,
            host,
            disk,
            devices,
            unified,
            scratch,
        })
    }

    fn device_budget(&self, cards: &[Card], wanted: u32) -> Result<u64, BudgetError> {
        if let Some(bytes) = self.device.and_then(Size::as_bytes) {
            return Ok(bytes);
        }
        let budget = |card: &Card| match self.device {
            Some(share) => share.of(card.total),
            None => card.free.saturating_sub(card.margin()),
        };
        let smallest = cards.iter().map(budget).min().ok_or(BudgetError::NoCard)?;
        match cards.len() {
            found if found < wanted as usize => Err(BudgetError::TooFewCards { wanted, found }),
            _ => Ok(smallest),
        }
    }

    fn host_budget(&self, machine: &impl Machine) -> Result<u64, BudgetError> {
        let size = self.host.unwrap_or(HOST_SHARE);
        bytes_of(size, || machine.host_available()).map_err(BudgetError::Host)
    }

    /// Splits one budget among the devices. An integrated card's own figure is of no use here:
    /// it counts the host's file cache as taken.
    fn unified_budgets(
        &self,
        machine: &impl Machine,
        devices: u64,
    ) -> Result<(u64, u64), BudgetError> {
        let host = match (self.device.and_then(Size::as_bytes), self.host) {
            (Some(each), None) => each.saturating_mul(devices),
            _ => self.host_budget(machine)?,
        };
        let share = host / devices;
        let device = self.device.map_or(share, |size| size.of(host).min(share));
        Ok((device, host))
    }
}

/// Measures the total only if `size` is a share of it.
fn bytes_of(size: Size, total: impl FnOnce() -> io::Result<u64>) -> io::Result<u64> {
    size.as_bytes().map_or_else(|| Ok(size.of(total()?)), Ok)
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use super::*;

    const GB: u64 = 1_000_000_000;

    /// 20 GB of host memory and 200 GB of disk, or nothing that can be measured.
    struct Measurable(bool);

    impl Machine for Measurable {
        fn host_available(&self) -> io::Result<u64> {
            let available = self.0.then_some(20 * GB);
            available.ok_or(io::ErrorKind::Unsupported.into())
        }

        fn disk_free(&self, _: &Path) -> io::Result<u64> {
            Ok(10 * self.host_available()?)
        }
    }

    fn card(free: u64, total: u64) -> Card {
        Card::new(free * GB, total * GB)
    }

    fn found(resources: Resources, cards: &[Card]) -> Budgets {
        resources.budgets_on(&Measurable(true), cards).unwrap()
    }

    fn device_and_cap(resources: Resources, cards: &[Card]) -> (u64, u64) {
        let budgets = found(resources, cards);
        assert!(!budgets.unified);
        (budgets.device, budgets.device_cap.unwrap())
    }

    fn count(devices: u32) -> NonZeroU32 {
        devices.try_into().unwrap()
    }

    #[test]
    fn the_host_gives_90_percent_and_the_disk_95() {
        let budgets = found(Resources::new().scratch("spill"), &[card(70, 80)]);
        assert_eq!((budgets.host, budgets.disk), (18 * GB, 190 * GB));
        assert_eq!(budgets.scratch, Path::new("spill"));
    }

    #[test]
    fn a_card_keeps_a_margin_that_its_cap_may_use() {
        let of = |card| device_and_cap(Resources::new(), &[card]);
        assert_eq!(of(card(70, 80)), (62 * GB, 70 * GB));
        assert_eq!(of(card(5, 6)), (5 * GB - (1 << 30), 5 * GB));
        assert_eq!(of(card(1, 80)), (0, GB));
    }

    #[test]
    fn a_given_device_budget_gets_what_there_is_of_the_margin() {
        let given = |bytes| device_and_cap(Resources::new().device(bytes), &[card(70, 80)]);
        assert_eq!(given(20 * GB), (20 * GB, 28 * GB));
        assert_eq!(given(68 * GB), (68 * GB, 70 * GB));
        assert_eq!(given(90 * GB), (90 * GB, 90 * GB));
    }

    #[test]
    fn the_smallest_of_the_cards_in_use_decides() {
        let cards = [card(70, 80), card(22, 24), card(3, 80)];
        let two = Resources::new().devices(count(2));
        assert_eq!(device_and_cap(two, &cards), (19_600_000_000, 22 * GB));
        assert_eq!(found(Resources::new(), &cards).devices, count(3));
    }

    #[test]
    fn percentages_are_of_the_card_the_available_memory_and_the_free_space() {
        let half = Size::percent(50.0);
        let halves = Resources::new().device(half).host(half).disk(half);
        let budgets = found(halves, &[card(70, 80)]);
        let found = [budgets.device, budgets.host, budgets.disk];
        assert_eq!(found, [40 * GB, 10 * GB, 100 * GB]);
    }

    #[test]
    fn unified_memory_is_one_budget_with_no_cap() {
        let integrated = Card {
            integrated: true,
            ..card(2, 32)
        };
        for (resources, bytes) in [
            (Resources::new(), 18 * GB),
            (Resources::new().host(3 * GB), 3 * GB),
            (Resources::new().device(64 * GB), 64 * GB),
        ] {
            let budgets = found(resources, &[integrated]);
            assert!(budgets.unified);
            assert_eq!((budgets.device, budgets.host), (bytes, bytes));
            assert_eq!(budgets.device_cap, None);
        }
    }

    #[test]
    fn devices_on_unified_memory_split_it() {
        let three = Resources::new().unified(true).devices(count(3));
        let budgets = found(three.host(12 * GB), &[]);
        assert_eq!((budgets.device, budgets.host), (4 * GB, 12 * GB));
    }

    #[test]
    fn given_budgets_need_no_measuring_and_missing_ones_are_named() {
        let blind = |resources: &Resources| resources.budgets_on(&Measurable(false), &[]);
        let given = Resources::new();
        assert!(matches!(blind(&given), Err(BudgetError::Disk { .. })));
        let given = given.disk(3);
        assert!(matches!(blind(&given), Err(BudgetError::NoCard)));
        let given = given.device(1);
        assert!(matches!(blind(&given), Err(BudgetError::Host(_))));
        assert_eq!(blind(&given.host(2)).unwrap(), Budgets::new(1, 2, 3));

        let four = Resources::new().devices(count(4));
        let error = four.budgets_on(&Measurable(true), &[card(70, 80)]);
        assert!(error.unwrap_err().to_string().contains("for 4 devices"));
    }
}
