//! This user's running processes that use tallow, and how to ask them.

mod state;

use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tallow::__private::{Address, Call, CallError, Request, printable};

pub use state::{Device, Process, Recording, named_owners, stacks_text};

/// A first look at stacks reads the program's debug information, and a trim waits for its streams.
const PATIENCE: Duration = Duration::from_secs(20);
/// For a process to show that it is running at all.
const FIRST_PATIENCE: Duration = Duration::from_secs(2);

/// The argument that names a process.
#[derive(clap::Args)]
pub struct Pid {
    /// The process, as `tallow top` shows it
    pid: u32,
}

/// A process that has just answered.
pub struct Target {
    pid: u32,
    address: Address,
}

/// One look at all processes.
#[derive(Default, Serialize)]
pub struct Sample {
    pub processes: Vec<Process>,
    pub unreachable: Vec<Unreachable>,
}

#[derive(Serialize)]
pub struct Unreachable {
    pub pid: u32,
    pub reason: String,
}

impl Pid {
    pub fn find(&self) -> Result<Target> {
        let (pid, mut failure) = (self.pid, None);
        for Ringing { address, call, .. } in ring(&[pid], &Request::Ping)? {
            match call.and_then(|call| call.answer(Instant::now() + FIRST_PATIENCE)) {
                Ok(_) => return Ok(Target { pid, address }),
                Err(CallError::Gone) => {}
                Err(error) => failure = Some(explain(pid, error)),
            }
        }
        Err(failure.unwrap_or_else(|| {
            anyhow!(
                "this user has no process {pid} that answers for tallow. `tallow top` lists those \
                 that do: they have used a GPU, and do not have TALLOW_CONF=background:false"
            )
        }))
    }
}

impl Target {
    pub fn pid(&self) -> u32 {
        self.pid
    }

    pub fn ask<T: DeserializeOwned>(&self, request: &Request) -> Result<T> {
        let call = Call::to(&self.address).and_then(|call| call.ask(request));
        let answer = call.and_then(|call| read(call, Instant::now() + PATIENCE));
        answer.map_err(|error| explain(self.pid, error))
    }

    pub fn snapshot(&self) -> Result<Process> {
        Ok(self.ask::<Process>(&Request::Snapshot)?.with_pid(self.pid))
    }
}

impl Sample {
    /// Of the processes with these ids, or of all. Those that do not answer share one wait.
    pub fn take(pids: &[u32]) -> Result<Self> {
        let mut calls = ring(pids, &Request::Status)?;
        calls.sort_by_key(|ringing| ringing.pid);
        let (deadline, mut sample) = (Instant::now() + FIRST_PATIENCE, Self::default());
        for Ringing { pid, call, .. } in calls {
            match call.and_then(|call| read::<Process>(call, deadline)) {
                Ok(process) => sample.processes.push(process.with_pid(pid)),
                Err(CallError::Gone) => {}
                Err(error) => sample.unreachable.push(Unreachable {
                    pid,
                    reason: printable(&error.to_string()).into(),
                }),
            }
        }
        Ok(sample)
    }
}

struct Ringing {
    pid: u32,
    address: Address,
    call: Result<Call, CallError>,
}

/// Sends `request` to the processes with these ids, or to all.
fn ring(pids: &[u32], request: &Request) -> Result<Vec<Ringing>> {
    let mut addresses = Address::all().context("cannot read the list of sockets in /proc")?;
    let is_wanted = |pid| pids.is_empty() || pids.contains(&pid);
    // A process in a container names itself by another id, so otherwise the kernel is asked of each.
    if (pids.iter()).all(|&pid| addresses.iter().any(|address| address.pid() == pid)) {
        addresses.retain(|address| is_wanted(address.pid()));
    }
    let ring = |address| {
        let call = Call::to(&address);
        let pid = call.as_ref().map_or(address.pid(), Call::pid);
        is_wanted(pid).then(|| Ringing {
            pid,
            address,
            call: call.and_then(|call| call.ask(request)),
        })
    };
    Ok(addresses.into_iter().filter_map(ring).collect())
}

fn read<T: DeserializeOwned>(call: Call, deadline: Instant) -> Result<T, CallError> {
    serde_json::from_str(&call.answer(deadline)?).or(Err(CallError::Nonsense))
}

/// The [`CallError`] stays inside, unless the request was at fault.
fn explain(pid: u32, error: CallError) -> anyhow::Error {
    match error {
        CallError::Refused(reason) => anyhow!("process {pid}: {}", printable(&reason)),
        error => anyhow::Error::new(error).context(format!("process {pid}")),
    }
}
