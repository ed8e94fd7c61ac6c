//! This user's other processes on a card, as the one that asks them sees them.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::fmt;
use std::time::{Duration, Instant};

use crate::backend::cuda::Driver;
use crate::card::Neighbours;
use crate::channel::{Address, Call, CallError, Request};
use crate::policy::tuning::{PATIENCE, PATIENCE_WITH_THE_SILENT};
use crate::sync::{Mutex, Rank};

/// After this long, one that did not answer gets its full time again.
const SILENCE_REMEMBERED: Duration = Duration::from_secs(60);

/// Those that were there at the last look, each with the time at which it fell silent. The kernel's
/// list can skip a socket while others come and go.
static KNOWN: Mutex<BTreeMap<Address, Option<Instant>>> = Mutex::new(Rank::Leaf, BTreeMap::new());

#[derive(Clone, Copy)]
pub(crate) struct Neighbourhood {
    driver: &'static Driver,
    device: i32,
    own: Address,
}

pub(crate) struct Resident {
    address: Address,
    pub(crate) pid: u32,
    /// `None` if it did not answer, and so may be on another card.
    pub(crate) holding: Option<Holding>,
}

/// The answer to [`Request::Holding`].
pub(crate) struct Holding {
    pub(crate) bytes: u64,
    /// Those of them that it might release.
    pub(crate) spare: u64,
    pub(crate) program: String,
}

impl Neighbourhood {
    pub(super) fn new(driver: &'static Driver, device: i32, own: Address) -> Self {
        Self {
            driver,
            device,
            own,
        }
    }

    /// Those that hold some of the card, and those that do not say. All are asked at once.
    pub(crate) fn residents(&self) -> Vec<Resident> {
        let (others, start) = (self.others(), Instant::now());
        let card = (!others.is_empty()).then(|| self.driver.device_id(self.device));
        let Some(Ok(card)) = card else {
            return Vec::new();
        };
        let request = Request::Holding { card };
        let call = |address| Call::to(address)?.ask(&request);
        let calls: Vec<_> = others.keys().map(call).collect();
        let hear = |((&address, silent_since), call): ((_, &Option<_>), Result<Call, _>)| {
            let patience = silent_since.map_or(PATIENCE, |_| PATIENCE_WITH_THE_SILENT);
            let pid = call.as_ref().map(Call::pid).ok();
            let answer = call.and_then(|call| call.answer(start + patience));
            remember(address, &answer);
            let holding = match answer {
                Err(CallError::Silent) => None,
                answer => Some(Holding::parse(&answer.ok()?).filter(|held| held.bytes > 0)?),
            };
            Some(Resident {
                address,
                pid: pid?,
                holding,
            })
        };
        others.iter().zip(calls).filter_map(hear).collect()
    }

    fn others(&self) -> BTreeMap<Address, Option<Instant>> {
        let mut listed = Address::all().unwrap_or_default();
        listed.retain(|other| other.machine() == self.own.machine() && *other != self.own);
        let mut known = KNOWN.lock();
        for address in listed {
            known.entry(address).or_default();
        }
        for since in known.values_mut() {
            since.take_if(|since| since.elapsed() >= SILENCE_REMEMBERED);
        }
        known.clone()
    }

    fn make_room(&self, address: Address, bytes: u64, deadline: Instant) -> Option<u64> {
        let card = self.driver.device_id(self.device).ok()?;
        let call = Call::to(&address).and_then(|call| call.ask(&Request::MakeRoom { card, bytes }));
        let answer = call.and_then(|call| call.answer(deadline.min(Instant::now() + PATIENCE)));
        remember(address, &answer);
        answer.ok()?.parse().ok()
    }
}

impl Neighbours for Neighbourhood {
    fn ask(&self, needed: u64, wanted: u64, deadline: Instant) -> Option<u64> {
        let is_in_time = || Instant::now() < deadline;
        let spare = |one: Resident| Some((one.holding?.spare, one.address));
        let residents = is_in_time().then(|| self.residents())?;
        let mut spares: Vec<_> = residents.into_iter().filter_map(spare).collect();
        // A request that is doomed must not cost them their caches.
        let all = (spares.iter().map(|&(bytes, _)| bytes)).reduce(u64::saturating_add)?;
        if all < needed {
            return Some(0);
        }
        spares.sort_by_key(|&(bytes, _)| Reverse(bytes));
        let mut released = 0;
        for (spare, address) in spares {
            let bytes = spare.min(wanted - released);
            if bytes > 0 && is_in_time() {
                released += bytes.min(self.make_room(address, bytes, deadline).unwrap_or(0));
            }
        }
        Some(released)
    }
}

fn remember(address: Address, answer: &Result<String, CallError>) {
    let mut known = KNOWN.lock();
    match answer {
        Err(CallError::Gone) => _ = known.remove(&address),
        Err(CallError::Silent) => {
            _ = known
                .entry(address)
                .or_default()
                .get_or_insert(Instant::now())
        }
        _ => _ = known.insert(address, None),
    }
}

impl Holding {
    fn parse(text: &str) -> Option<Self> {
        let mut words = text.splitn(3, ' ');
        Some(Self {
            bytes: words.next()?.parse().ok()?,
            spare: words.next()?.parse().ok()?,
            program: words.next()?.to_owned(),
        })
    }
}

impl fmt::Display for Holding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {} {}", self.bytes, self.spare, self.program)
    }
}
