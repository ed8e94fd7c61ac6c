//! This library's own logger, which obeys `RUST_LOG` whatever logger the program has.
//!
//! `env_logger` keeps a buffer for each thread. Making that takes the dynamic loader's lock, which
//! must not happen under a lock of the allocator's.

use std::io::Write;
use std::sync::LazyLock;

use env_filter::Filter;
use log::{Log, Metadata, Record};

struct Logger(Filter);

pub fn start() {
    static LOGGER: LazyLock<Logger> = LazyLock::new(|| {
        let levels = std::env::var("RUST_LOG").unwrap_or_else(|_| "warn".into());
        Logger(env_filter::Builder::new().parse(&levels).build())
    });
    let _ = log::set_logger(&*LOGGER);
    log::set_max_level(LOGGER.0.filter());
}

impl Log for Logger {
    fn enabled(&self, metadata: &Metadata) -> bool {
        self.0.enabled(metadata)
    }

    fn log(&self, record: &Record) {
        if self.0.matches(record) {
            let (level, target) = (record.level(), record.target());
            let line = format!("[{level:5} {target}] {}\n", record.args());
            let _ = std::io::stderr().write_all(line.as_bytes());
        }
    }

    fn flush(&self) {}
}
