//! The models, their pools, and the requests.

use std::collections::BTreeMap;

use anyhow::{Context, Result, anyhow, bail};
use clap::ValueEnum;
use tallow_candle::Device;
use tallow_candle::tallow::{Bytes, Pool};

use crate::workloads::{Model, Workload};

pub struct Server {
    device: Device,
    models: BTreeMap<String, Loaded>,
}

struct Loaded {
    workload: Box<dyn Workload>,
    /// Has the model's weights, its cache and its scratch.
    pool: Pool,
}

impl Server {
    pub fn new(device: Device) -> Self {
        let models = BTreeMap::new();
        Self { device, models }
    }

    pub fn serve(&mut self, request: &str) -> Result<String> {
        match request.split_whitespace().collect::<Vec<_>>()[..] {
            ["load", name] => self.load(name),
            ["ask", name] => self.ask(name),
            ["unload", name] => self.unload(name),
            _ => bail!("a request is `load MODEL`, `ask MODEL` or `unload MODEL`"),
        }
    }

    /// What the driver has free, and what each pool has taken from it.
    pub fn memory(&self) -> Result<String> {
        let free = Bytes(self.device.memory_info()?.free);
        let pools = self.models.iter().map(|(name, model)| {
            format!(
                ", {name} holds {}",
                Bytes(model.pool.stats().reserved.current)
            )
        });
        Ok(format!(
            "the driver has {free} free{}",
            String::from_iter(pools)
        ))
    }

    fn load(&mut self, name: &str) -> Result<String> {
        let model =
            Model::from_str(name, false).map_err(|_| anyhow!("no model is called {name}"))?;
        if self.models.contains_key(name) {
            bail!("{name} is loaded already");
        }
        // If the model does not fit, dropping the pool gives back the part that did.
        let pool = self.device.create_pool(name);
        let workload = self
            .device
            .with_pool(&pool, || model.load(&self.device))??;
        self.models
            .insert(name.to_owned(), Loaded { workload, pool });
        Ok(format!("loaded {name}"))
    }

    fn ask(&mut self, name: &str) -> Result<String> {
        let Loaded { workload, pool } = self.models.get_mut(name).with_context(|| absent(name))?;
        let step = self.device.with_pool(pool, || workload.step())??;
        let (tokens, values) = (step.tokens, step.output.len());
        Ok(format!("{name}: {tokens} tokens in, {values} values out"))
    }

    fn unload(&mut self, name: &str) -> Result<String> {
        let Loaded { workload, pool } = self.models.remove(name).with_context(|| absent(name))?;
        drop(workload);
        // Dropping the pool would do as well, but would not wait for work that is still queued.
        let released = Bytes(pool.empty_cache()?);
        Ok(format!("unloaded {name}, and gave back {released}"))
    }
}

fn absent(name: &str) -> String {
    format!("{name} is not loaded")
}
