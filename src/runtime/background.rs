//! tallow's own threads: they release idle memory, and answer other processes.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::{Duration, Instant};
use std::{io, thread};

use super::is_forked;
use crate::channel::{Address, Answer, Request, Visit, keep_door};
use crate::shim;
use crate::sync::Inside;

/// How long the exit waits for work. That may be stuck behind the exiting thread, if a signal has
/// interrupted it in the driver.
const LONGEST_WAIT: Duration = Duration::from_secs(1);

// No work may be under way while the driver shuts down. Each side writes its own value before it
// reads the other's, so at least one of them sees both.
static WORKING: AtomicUsize = AtomicUsize::new(0);
static IS_EXITING: AtomicBool = AtomicBool::new(false);

pub(crate) type Answerer = fn(Request) -> Answer;

enum News {
    Visit(Visit),
    /// The door's own thread cannot log.
    NoDoor(io::Error),
}

/// Calls `sweep` once every `period`, and answers at the `door` if there is one.
///
/// To be called once the driver has started: exit handlers run in the reverse order of their
/// registration, and ours must come before the driver's. Starting a thread takes the loader's
/// lock, so the caller must hold none.
pub(super) fn start(
    period: Duration,
    sweep: impl Fn() + Send + 'static,
    door: Option<(Address, Answerer)>,
) {
    static IS_STARTED: AtomicBool = AtomicBool::new(false);
    if (period == Duration::MAX && door.is_none()) || IS_STARTED.swap(true, SeqCst) {
        return;
    }
    shim::on_exit(stop);
    let run = move || {
        let (sender, news) = mpsc::channel();
        door.inspect(|&(address, _)| open_door(address, sender.clone()));
        run(period, sweep, &news, door.map(|(_, answer)| answer));
    };
    // The program's signals are for its own threads. The others start from this one.
    shim::without_signals(|| spawn("tallow", run));
}

fn open_door(address: Address, news: Sender<News>) {
    spawn("tallow-door", move || {
        let visits = news.clone();
        let Err(error) = keep_door(address, move |visit| _ = visits.send(News::Visit(visit)));
        let _ = news.send(News::NoDoor(error));
    });
}

fn run(period: Duration, sweep: impl Fn(), news: &Receiver<News>, answer: Option<Answerer>) {
    let mut swept = Instant::now();
    while !IS_EXITING.load(SeqCst) {
        match (
            news.recv_timeout(period.saturating_sub(swept.elapsed())),
            answer,
        ) {
            // On a thread of its own, so that a neighbour does not wait behind a slow request.
            (Ok(News::Visit(visit)), Some(answer)) => spawn("tallow-answer", move || {
                unless_exiting(|| visit.answer_with(answer));
            }),
            (Ok(News::NoDoor(error)), _) => {
                log::info!("`tallow top` and other programs cannot reach this process: {error}");
            }
            _ => {}
        }
        if swept.elapsed() >= period {
            unless_exiting(&sweep);
            swept = Instant::now();
        }
    }
}

fn spawn(name: &str, run: impl FnOnce() + Send + 'static) {
    if let Err(error) = thread::Builder::new().name(name.to_owned()).spawn(run) {
        log::warn!("tallow goes without its thread {name:?}: {error}");
    }
}

fn unless_exiting(work: impl FnOnce()) {
    struct Working;

    impl Drop for Working {
        fn drop(&mut self) {
            WORKING.fetch_sub(1, SeqCst);
        }
    }

    WORKING.fetch_add(1, SeqCst);
    let _working = Working;
    if !IS_EXITING.load(SeqCst) {
        work();
    }
}

extern "C" fn stop() {
    IS_EXITING.store(true, SeqCst);
    // In a forked child the threads are gone. And they may need a lock that this one holds.
    if is_forked() || Inside::enter_first().is_none() {
        return;
    }
    let start = Instant::now();
    while WORKING.load(SeqCst) > 0 && start.elapsed() < LONGEST_WAIT {
        thread::sleep(Duration::from_millis(1));
    }
}
