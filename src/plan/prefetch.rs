//! Brings a run's data back before it is asked for.

use std::sync::mpsc::{self, Sender};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use crate::{Pool, SleepError};

/// Before each try. The program allocates meanwhile, and may take the room that a try has made.
const PAUSES_MS: [u64; 6] = [0, 1, 2, 5, 20, 50];

/// Wakes pools in order, on a thread that starts with the first request.
///
/// It reports nothing: a pool that it fails to wake sleeps on, for [`Run::take`] to try again.
#[derive(Default)]
pub(super) struct Prefetcher(Option<(Sender<Pool>, JoinHandle<()>)>);

impl Prefetcher {
    pub(super) fn request(&mut self, pool: &Pool) {
        if self.0.is_none() {
            let (requests, queue) = mpsc::channel::<Pool>();
            let builder = thread::Builder::new().name("tallow-prefetch".into());
            let worker = builder.spawn(move || queue.iter().for_each(|pool| wake(&pool)));
            self.0 = worker.ok().map(|worker| (requests, worker));
        }
        if let Some((requests, _)) = &self.0 {
            let _ = requests.send(pool.clone());
        }
    }
}

impl Drop for Prefetcher {
    fn drop(&mut self) {
        if let Some((requests, worker)) = self.0.take() {
            drop(requests);
            let _ = worker.join();
        }
    }
}

fn wake(pool: &Pool) {
    for pause in PAUSES_MS {
        thread::sleep(Duration::from_millis(pause));
        let outcome = pool.card().map(|card| card.try_to_wake(pool.inner()));
        if !matches!(outcome, Ok(Err(SleepError::CardFull { .. }))) {
            return;
        }
    }
}
