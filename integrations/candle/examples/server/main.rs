//! A server that keeps each model in a pool of its own, so that unloading one gives its memory
//! back to the driver while the others go on. It reads one request a line from standard input.
//!
//! ```text
//! printf 'load llama\nload bert\nask llama\nask bert\nunload llama\nask bert\n' |
//!     cargo run --release -p tallow-candle --features cuda --example server
//! ```
//!
//! On a machine with no card, put `tallow sim --` in front of `cargo` and leave out `--release`.

mod server;
#[path = "../models/workloads/mod.rs"]
mod workloads;

use server::Server;

fn main() -> anyhow::Result<()> {
    env_logger::init();
    let mut server = Server::new(tallow_candle::Device::new_cuda(0)?);
    for line in std::io::stdin().lines() {
        let line = line?;
        if line.trim().is_empty() {
            continue;
        }
        match server.serve(&line) {
            Ok(answer) => println!("{answer}"),
            Err(error) => println!("error: {error}"),
        }
        println!("  {}", server.memory()?);
    }
    Ok(())
}
