//! Each thread's memory of which lane serves which stream, so that a hit shares nothing.

#![allow(unsafe_code)]

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Weak};

use super::choice::Lease;
use super::runtime::{self, Runtime};
use super::{driver_pools, streams};
use crate::backend::Outcome;
use crate::backend::cuda::{Driver, LEGACY_STREAM, PER_THREAD_STREAM, capture};
use crate::pool::{Card, Lane, Stretch};

/// Routes that were made under another value are void.
static GENERATION: AtomicU64 = AtomicU64::new(1);

thread_local! {
    static ROUTES: RefCell<Routes> = const {
        RefCell::new(Routes {
            generation: 0,
            driver: None,
            routes: Vec::new(),
            scopes: BTreeMap::new(),
        })
    };
    static LABEL: Cell<u32> = const { Cell::new(0) };
}

struct Routes {
    generation: u64,
    driver: Option<&'static Driver>,
    /// Those that are in scope come first.
    routes: Vec<Route>,
    /// The pool that the thread has chosen for each device.
    scopes: BTreeMap<usize, Arc<Lease>>,
}

#[derive(Clone)]
pub(super) struct Route {
    key: Key,
    pub(super) card: &'static Card,
    pub(super) lane: Arc<Lane>,
    /// The id of the thread's chosen pool when it was made.
    scope: Option<u64>,
    /// It serves new blocks. The others only take theirs back.
    is_in_scope: bool,
    /// The stream must be asked whether it is capturing.
    may_be_capturing: bool,
    /// The debug mode does not keep it off the hit path.
    is_direct: bool,
    /// That of a device-wide scope.
    device_label: u32,
    /// Weak, or an idle thread would keep the pool open. `None` for the default pool.
    lease: Option<Weak<Lease>>,
}

/// A route whose pool stays open, so that its lane is not dropped in the middle of a miss.
pub(super) struct OpenRoute {
    route: Route,
    _lease: Option<Arc<Lease>>,
}

impl Route {
    /// What a new block is labelled with; 0 for nothing.
    #[inline]
    pub(super) fn label(&self) -> u32 {
        match label() {
            0 => self.device_label,
            own => own,
        }
    }

    #[inline]
    pub(super) fn is_capturing(&self, driver: &Driver) -> bool {
        // SAFETY: a route is found only for a stream that the caller has named.
        self.may_be_capturing && unsafe { capture::is_capturing(driver, self.key.stream) }
    }

    fn open(self) -> Option<OpenRoute> {
        let _lease = match &self.lease {
            Some(lease) => Some(lease.upgrade()?),
            None => None,
        };
        Some(OpenRoute {
            route: self,
            _lease,
        })
    }
}

impl std::ops::Deref for OpenRoute {
    type Target = Route;

    fn deref(&self) -> &Route {
        &self.route
    }
}

/// A stream handle, and the id of the current context. A default stream's handle means nothing
/// without that, and any other may mean a new stream after a reset that tallow has not seen.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Key {
    stream: usize,
    context: u64,
}

impl Key {
    #[inline]
    fn new(driver: &Driver, stream: usize) -> Option<Self> {
        let context = match driver.current_context_id() {
            Err(_) if stream > PER_THREAD_STREAM => u64::MAX,
            id => id.ok()?,
        };
        Some(Self { stream, context })
    }
}

/// Voids every thread's routes. To be called after anything that they depend on has changed.
pub(crate) fn invalidate() {
    GENERATION.fetch_add(1, Ordering::AcqRel);
}

/// Runs `hit` on the thread's known route for new blocks on `stream`.
#[inline(always)]
pub(super) fn to_allocate<T>(stream: usize, hit: impl FnOnce(&Route) -> Option<T>) -> Option<T> {
    with_known(stream, |driver, routes, key| {
        let route = routes.iter().find(|route| route.key == key)?;
        (route.is_in_scope & route.is_direct && !route.is_capturing(driver)).then(|| hit(route))?
    })
}

/// Runs `hit` on each of the thread's known routes for `stream`, until it succeeds.
#[inline(always)]
pub(super) fn to_free(stream: usize, hit: impl Fn(&Route) -> bool) -> bool {
    let freed = with_known(stream, |driver, routes, key| {
        let mut routes = routes.iter().filter(|route| route.key == key);
        let first = routes
            .next()
            .filter(|route| route.is_direct && !route.is_capturing(driver))?;
        (hit(first) || routes.any(&hit)).then_some(())
    });
    freed.is_some()
}

#[inline(always)]
fn with_known<T>(
    stream: usize,
    call: impl FnOnce(&Driver, &[Route], Key) -> Option<T>,
) -> Option<T> {
    let result = ROUTES.try_with(
        #[inline(always)]
        |known| {
            let known = known.try_borrow().ok()?;
            if known.generation != GENERATION.load(Ordering::Acquire) {
                return None;
            }
            let driver = known.driver?;
            call(driver, &known.routes, Key::new(driver, stream)?)
        },
    );
    result.ok()?
}

/// The route for new blocks on `stream`, unless the driver is to serve it.
pub(super) fn find(runtime: &'static Runtime, stream: usize) -> Option<OpenRoute> {
    let known = with_known(stream, |_, routes, key| {
        routes
            .iter()
            .find(|route| route.key == key && route.is_in_scope)
            .cloned()
    });
    known
        .and_then(Route::open)
        .or_else(|| make(runtime, stream))
}

fn make(runtime: &'static Runtime, stream: usize) -> Option<OpenRoute> {
    // Read first: whatever changes from here on voids the route.
    let generation = GENERATION.load(Ordering::Acquire);
    let key = Key::new(runtime.driver, stream)?;
    let known = streams::find(runtime.driver, stream).ok()??;
    let device = known.context.device();
    if driver_pools::has_own_pool(device) {
        return None;
    }
    let gpu = runtime.gpu(device).ok()?;
    let chosen = scope(gpu.card.ordinal());
    let scope = chosen.as_ref().map(|pool| pool.account.id());
    let (device_pool, device_label) = gpu.choices.in_force();
    let lease = chosen.or(device_pool);
    let pool = (lease.as_ref()).map_or(gpu.card.default_pool(), |lease| &lease.account);
    let route = Route {
        key,
        card: &gpu.card,
        lane: gpu.card.lane(pool, &known.timeline),
        scope,
        is_in_scope: true,
        may_be_capturing: stream != LEGACY_STREAM && capture::may_be_under_way(),
        is_direct: !runtime.config.is_debugging(),
        device_label,
        lease: lease.as_ref().map(Arc::downgrade),
    };
    update(|known| {
        if std::mem::replace(&mut known.generation, generation) != generation {
            known.routes.clear();
        }
        known.driver = Some(runtime.driver);
        // A route outlasts a handle of the default pool, and is then made anew.
        (known.routes).retain(|old| (old.key, old.scope) != (key, scope));
        known.routes.insert(0, route.clone());
    });
    route.open()
}

/// A block on `stream` that can grow in place, unless tallow maps no pages for that stream.
pub(crate) fn stretch(stream: usize, bytes: usize, max_bytes: usize) -> Option<Outcome<Stretch>> {
    let to = find(runtime::active()?, stream.max(LEGACY_STREAM))?;
    let new = || {
        Stretch::new(
            to.card,
            &to.lane,
            bytes as u64,
            max_bytes as u64,
            to.label(),
        )
    };
    to.card.abilities().addresses.is_some().then(new)
}

/// The pool that this thread has chosen for `device`.
pub(crate) fn scope(device: usize) -> Option<Arc<Lease>> {
    ROUTES
        .try_with(|known| known.try_borrow().ok()?.scopes.get(&device).cloned())
        .ok()?
}

/// Chooses this thread's pool for `device`, and returns the earlier choice.
pub(crate) fn swap_scope(device: usize, pool: Option<Arc<Lease>>) -> Option<Arc<Lease>> {
    update(|known| {
        let scope = pool.as_ref().map(|pool| pool.account.id());
        for route in known
            .routes
            .iter_mut()
            .filter(|route| route.card.ordinal() == device)
        {
            route.is_in_scope = route.scope == scope;
        }
        known
            .routes
            .sort_unstable_by_key(|route| !route.is_in_scope);
        match pool {
            Some(pool) => known.scopes.insert(device, pool),
            None => known.scopes.remove(&device),
        }
    })?
}

/// What this thread's new blocks are labelled with; 0 for nothing.
#[inline]
pub(crate) fn label() -> u32 {
    LABEL.get()
}

pub(crate) fn swap_label(label: u32) -> u32 {
    LABEL.replace(label)
}

/// Does nothing while the thread is exiting.
fn update<T>(change: impl FnOnce(&mut Routes) -> T) -> Option<T> {
    ROUTES
        .try_with(|known| Some(change(&mut *known.try_borrow_mut().ok()?)))
        .ok()?
}

/// Voids this thread's routes.
pub(super) fn forget() {
    update(|known| {
        known.generation = 0;
        known.routes.clear();
    });
}
