//! Several threads that serve one model at once, each on its per-thread stream.

use std::sync::mpsc::{self, Receiver, Sender};
use std::thread::{self, JoinHandle};

use candle_core::{Device, Error, Result};

use super::bert::Serving;
use super::{Step, Workload};

const THREADS: u64 = 8;
/// For each thread. With more than one, they do not keep in step.
const REQUESTS_PER_STEP: usize = 4;

pub struct Threads(Vec<Worker>);

struct Worker {
    requests: Sender<()>,
    answers: Receiver<Result<Step>>,
    thread: JoinHandle<()>,
}

impl Threads {
    pub fn new(device: &Device) -> Result<Self> {
        let serving = Serving::mini_lm(device)?;
        // Nothing else orders the workers' streams behind the one that makes the weights.
        device.synchronize()?;
        let start = |seed| Worker::start(serving.sibling(seed));
        Ok(Self((0..THREADS).map(start).collect()))
    }

    fn turns(&self) -> impl Iterator<Item = &Worker> {
        (0..REQUESTS_PER_STEP).flat_map(|_| &self.0)
    }
}

impl Worker {
    fn start(mut serving: Serving) -> Self {
        let ((requests, inbox), (outbox, answers)) = (mpsc::channel(), mpsc::channel());
        let serve = move || while inbox.recv().is_ok() && outbox.send(serving.step()).is_ok() {};
        Self {
            requests,
            answers,
            thread: thread::spawn(serve),
        }
    }
}

impl Workload for Threads {
    fn step(&mut self) -> Result<Step> {
        for worker in self.turns() {
            worker.requests.send(()).map_err(Error::wrap)?;
        }
        let (mut tokens, mut output) = (0, Vec::new());
        for worker in self.turns() {
            let answer = worker.answers.recv().map_err(Error::wrap)??;
            tokens += answer.tokens;
            output.extend(answer.output);
        }
        Ok(Step { tokens, output })
    }
}

impl Drop for Threads {
    fn drop(&mut self) {
        for worker in self.0.drain(..) {
            drop(worker.requests);
            // A worker that has panicked has failed its step already.
            let _ = worker.thread.join();
        }
    }
}
