//! Each thread's memory of which lane serves which stream, so that a hit takes no shared lock.
//!
//! A hit still asks the driver whether its stream is capturing, and for one id.
//! A route is drawn from state that is [watched](super::watched), so any change there voids it.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::sync::{Arc, Weak};

use super::gpus::Gpus;
use super::scopes::{self, OpenPool};
use super::{Runtime, serving};
use crate::backend::cuda::{Driver, NamedStream, capture};
use crate::card::Card;
use crate::heap::Request;
use crate::lanes::Lane;
use crate::{Backtraces, stacks};

thread_local! {
    static ROUTES: RefCell<Routes> = const {
        RefCell::new(Routes {
            runtime: None,
            generation: 0,
            may_be_capturing: true,
            routes: Vec::new(),
            pools: BTreeMap::new(),
        })
    };
}

struct Routes {
    runtime: Option<&'static Runtime>,
    /// The runtime's, when the routes were made.
    generation: u64,
    /// Streams must be asked whether they are capturing.
    may_be_capturing: bool,
    /// Those that serve new blocks come first.
    routes: Vec<Route>,
    /// The pool that the thread has chosen for each device.
    pools: BTreeMap<usize, Arc<OpenPool>>,
}

#[derive(Clone)]
pub(crate) struct Route {
    key: Key,
    card: &'static Card,
    lane: Arc<Lane>,
    /// The id of the pool that the thread had chosen when it was made.
    choice: Option<u64>,
    /// That is still the thread's choice. If not, the route serves only frees.
    is_chosen: bool,
    /// The debug mode has to see every call, so there no route makes hits.
    allows_hits: bool,
    /// It allows hits, and no stacks are sampled.
    is_plain: bool,
    /// The label of the device-wide scope, or 0.
    device_label: u32,
    /// Weak, or an idle thread would keep the pool open. `None` for the default pool.
    pool: Option<Weak<OpenPool>>,
}

/// A route, and what keeps its pool open, so that the pool does not end in the middle of a miss.
pub(crate) type OpenRoute = (Route, Option<Arc<OpenPool>>);

impl Route {
    #[inline]
    pub(crate) fn card(&self) -> &'static Card {
        self.card
    }

    #[inline]
    pub(crate) fn lane(&self) -> &Arc<Lane> {
        &self.lane
    }

    /// What a new block is labelled with; 0 for nothing.
    #[inline]
    pub(crate) fn label(&self) -> u32 {
        scopes::label_or(self.device_label)
    }

    #[inline(always)]
    fn hit(&self, bytes: u64, tag: u32) -> Option<u64> {
        (self.card.lanes()).try_allocate(&self.lane, Request::new(bytes, tag)?)
    }

    #[cold]
    fn hit_with_stack(&self, bytes: u64) -> Option<u64> {
        let tag = || stacks::tag(self.label(), bytes);
        (self.is_chosen && self.allows_hits).then(|| self.hit(bytes, tag()))?
    }

    fn open(self) -> Option<OpenRoute> {
        let pool = match &self.pool {
            Some(pool) => Some(pool.upgrade()?),
            None => None,
        };
        Some((self, pool))
    }
}

/// A stream's handle, and what tells its meanings apart: the id of the current context for a default
/// stream, and its own for a created one, which may have been replaced out of tallow's sight.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Key {
    stream: usize,
    id: u64,
}

impl Key {
    /// `stream` must not be capturing.
    #[inline]
    fn new(driver: &Driver, stream: NamedStream) -> Option<Self> {
        let id = match stream.is_default() {
            true => driver.current_context_id(),
            false => stream.id(driver),
        };
        let (stream, id) = (stream.handle(), id.ok()?);
        Some(Self { stream, id })
    }
}

/// A hit on the thread's known route for new blocks on `stream`.
#[inline(always)]
pub(super) fn try_allocate(stream: NamedStream, bytes: u64) -> Option<u64> {
    with_known(stream, move |routes, key| {
        let route = routes.iter().find(|route| route.key == key)?;
        match route.is_chosen & route.is_plain {
            true => route.hit(bytes, route.label()),
            false => route.hit_with_stack(bytes),
        }
    })
}

/// Runs `hit` on each of the thread's known routes for `stream`, until it succeeds.
#[inline(always)]
pub(super) fn try_free(stream: NamedStream, hit: impl Fn(&Route) -> bool) -> bool {
    let freed = with_known(stream, move |routes, key| {
        let mut routes = routes.iter().filter(|route| route.key == key);
        let first = routes.next()?;
        (first.allows_hits && (hit(first) || routes.any(&hit))).then_some(())
    });
    freed.is_some()
}

/// Runs `call` on the thread's routes, unless they are void or `stream` is capturing.
#[inline(always)]
fn with_known<T>(stream: NamedStream, call: impl FnOnce(&[Route], Key) -> Option<T>) -> Option<T> {
    let result = ROUTES.try_with(
        #[inline(always)]
        move |known| {
            let known = known.try_borrow().ok()?;
            let runtime = known.runtime?;
            if known.generation != runtime.generation.now() {
                return None;
            }
            let driver = &runtime.driver;
            let must_ask = known.may_be_capturing & (stream != NamedStream::LEGACY);
            let is_known =
                || (known.routes.iter()).any(|route| route.key.stream == stream.handle());
            // A stream that tallow does not serve may be capturing whatever the settings say.
            if (must_ask && stream.is_capturing(driver)) || (!must_ask && !is_known()) {
                return None;
            }
            call(&known.routes, Key::new(driver, stream)?)
        },
    );
    result.ok()?
}

/// The route for new blocks on `stream`, unless the driver is to serve it.
pub(crate) fn find(stream: NamedStream) -> Option<OpenRoute> {
    let known = with_known(stream, |routes, key| {
        let is_it = |route: &&Route| route.key == key && route.is_chosen;
        routes.iter().find(is_it).cloned()
    });
    (known.and_then(Route::open)).or_else(|| make(Runtime::get().ok()?, serving()?, stream))
}

fn make(runtime: &'static Runtime, gpus: &'static Gpus, stream: NamedStream) -> Option<OpenRoute> {
    // The first lookup registers a default stream and advances the generation, so it comes first.
    runtime.stream(stream).ok()??;
    // Whatever changes from here on voids the route.
    let generation = runtime.generation.now();
    let may_be_capturing = capture::may_be_under_way();
    let known = runtime.stream(stream).ok()??;
    let key = Key {
        stream: stream.handle(),
        id: known.id.unwrap_or(known.context.id()),
    };
    let device = known.context.device();
    runtime.driver_pools.uses_default(device).then_some(())?;
    let gpu = gpus.open(device).ok()?;
    let (card, chosen) = (gpu.card(), chosen_pool(gpu.card().ordinal()));
    let choice = chosen.as_ref().map(|open| open.pool().id());
    let (device_pool, device_label) = gpu.scopes().in_force();
    let open = chosen.or(device_pool);
    let pool = (open.as_ref()).map_or(card.default_pool(), |open| open.pool());
    let allows_hits = !gpus.config().is_debugging();
    let route = Route {
        key,
        card,
        lane: card.lanes().open(pool, &known.timeline),
        choice,
        is_chosen: true,
        allows_hits,
        is_plain: allows_hits && stacks::backtraces() == Backtraces::Off,
        device_label,
        pool: open.as_ref().map(Arc::downgrade),
    };
    update(|known| {
        if std::mem::replace(&mut known.generation, generation) != generation {
            known.routes.clear();
        }
        (known.runtime, known.may_be_capturing) = (Some(runtime), may_be_capturing);
        let is_replaced = |old: &Route| (old.key, old.choice) == (key, choice);
        (known.routes).retain(|old| !is_replaced(old) && !old.lane.pool().is_retired());
        known.routes.insert(0, route.clone());
    });
    Some((route, open))
}

/// The pool that this thread has chosen for `device`.
pub(crate) fn chosen_pool(device: usize) -> Option<Arc<OpenPool>> {
    let chosen = ROUTES.try_with(|known| known.try_borrow().ok()?.pools.get(&device).cloned());
    chosen.ok()?
}

/// Each device for which this thread has chosen a pool, with the pool's id.
pub(super) fn chosen_pools() -> Vec<(usize, u64)> {
    let ids = |known: &mut Routes| {
        let pools = known.pools.iter();
        pools
            .map(|(&device, open)| (device, open.pool().id()))
            .collect()
    };
    update(ids).unwrap_or_default()
}

/// Chooses this thread's pool for `device`, and returns the earlier choice.
pub(crate) fn choose_pool(device: usize, pool: Option<Arc<OpenPool>>) -> Option<Arc<OpenPool>> {
    update(|known| {
        let choice = pool.as_ref().map(|open| open.pool().id());
        for route in (known.routes.iter_mut()).filter(|route| route.card.ordinal() == device) {
            route.is_chosen = route.choice == choice;
        }
        known.routes.sort_unstable_by_key(|route| !route.is_chosen);
        match pool {
            Some(pool) => known.pools.insert(device, pool),
            None => known.pools.remove(&device),
        }
    })?
}

/// Does nothing while the thread is exiting.
fn update<T>(change: impl FnOnce(&mut Routes) -> T) -> Option<T> {
    let result = ROUTES.try_with(|known| Some(change(&mut *known.try_borrow_mut().ok()?)));
    result.ok()?
}
