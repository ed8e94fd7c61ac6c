//! Shows that the simulated driver enforces each of its rules, and accepts what keeps to them.

mod allocation;
mod capture;
mod contexts;
mod copies;
mod faults;
mod graphs;
mod libraries;
mod memo;
mod races;
mod reports;
mod streams;
mod vmm;

use tallow_sim::cuda::{CaptureMode, Cuda, Page, Stream};
use tallow_sim::{Code, GIB, MIB, Quirk, Rule, Settings, Sim, Work, isolated};

const PAGE: u64 = 2 * MIB;
const OWN: Stream = Stream::PER_THREAD;

/// Two small cards, whose work finishes only when it is waited for.
fn settings() -> Settings {
    Settings::new().cards([GIB, GIB]).work(Work::UntilWaited)
}

/// Runs `body` with the first card's context current.
fn bound(settings: Settings, body: impl FnOnce(Sim, Cuda)) {
    isolated(settings, |sim| {
        let cuda = sim.cuda();
        cuda.bind(0).unwrap();
        body(sim, cuda);
    });
}

fn on_card(body: impl FnOnce(Sim, Cuda)) {
    bound(settings(), body);
}

/// Asserts that exactly these rules have been broken since the last check.
#[track_caller]
fn broke(sim: Sim, rules: &[Rule]) {
    let broken: Vec<_> = sim.take_violations().iter().map(|v| v.rule).collect();
    assert_eq!(broken, rules);
}

/// A new page on the first card, mapped and accessible.
fn mapped_page(cuda: Cuda) -> (u64, Page) {
    let page = cuda.create(PAGE, 0).unwrap();
    (alias(cuda, page), page)
}

/// Maps `page` at a new address.
fn alias(cuda: Cuda, page: Page) -> u64 {
    let address = cuda.reserve(PAGE).unwrap();
    cuda.map(address, PAGE, page).unwrap();
    cuda.set_access(address, PAGE, 0).unwrap();
    address
}

/// Orders `later` behind what `earlier` has queued.
fn fence(cuda: Cuda, earlier: Stream, later: Stream) {
    let event = cuda.create_event().unwrap();
    cuda.record(event, earlier).unwrap();
    cuda.wait_event(later, event).unwrap();
    cuda.destroy_event(event).unwrap();
}

/// Runs `body` on a new thread with this thread's context, and waits for it.
fn on_thread<T: Send>(cuda: Cuda, body: impl FnOnce() -> T + Send) -> T {
    let context = cuda.current().unwrap();
    std::thread::scope(|scope| {
        let thread = scope.spawn(|| {
            cuda.set_current(context).unwrap();
            body()
        });
        thread.join().unwrap()
    })
}

/// Runs `body` on a thread of its own, checks that it blocks in the driver, and calls `unblock`.
fn blocks<T: Send>(sim: Sim, body: impl FnOnce() -> T + Send, unblock: impl FnOnce()) -> T {
    let cuda = sim.cuda();
    let context = cuda.current().unwrap();
    std::thread::scope(|scope| {
        let thread = scope.spawn(|| {
            cuda.set_current(context).unwrap();
            body()
        });
        while sim.blocked_threads() == 0 {
            assert!(!thread.is_finished(), "it did not block");
            std::thread::yield_now();
        }
        unblock();
        thread.join().unwrap()
    })
}
