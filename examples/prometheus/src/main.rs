//! Serves tallow's figures to Prometheus, on loopback only, while a thread uses the card.
//!
//! ```sh
//! tallow sim -- cargo run -p prometheus-example    # or, with a GPU, plain `cargo run`
//! curl http://127.0.0.1:9464/metrics
//! ```
//!
//! The one argument is the port, and 0 picks a free one. A real server would add a route to its
//! own HTTP framework: all that it needs is in [`scrape`].

use std::error::Error;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::time::Duration;

use cudarc::driver::{CudaContext, DriverError};
use metrics_exporter_prometheus::{PrometheusBuilder, PrometheusHandle};

const DEFAULT_PORT: u16 = 9464;

tallow::link!();

fn scrape(device: &tallow::Device, recorder: &PrometheusHandle) -> String {
    device.publish_metrics();
    recorder.render()
}

fn main() -> Result<(), Box<dyn Error>> {
    let device = tallow::device(0)?;
    let recorder = PrometheusBuilder::new().install_recorder()?;

    let stream = CudaContext::new(0)?.new_stream()?;
    let _weights = stream.alloc_zeros::<u8>(64 << 20)?;
    let serve = move || -> Result<(), DriverError> {
        (1..=32).cycle().try_for_each(|batch| {
            let _activations = stream.alloc_zeros::<u8>(batch << 20)?;
            std::thread::sleep(Duration::from_millis(100));
            stream.synchronize()
        })
    };
    std::thread::spawn(move || serve().inspect_err(|error| eprintln!("the work ended: {error}")));

    let port = std::env::args()
        .nth(1)
        .map_or(Ok(DEFAULT_PORT), |port| port.parse())?;
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, port))?;
    println!("serving http://{}/metrics", listener.local_addr()?);
    for client in listener.incoming() {
        if let Err(error) = answer(client?, || scrape(&device, &recorder)) {
            eprintln!("a scrape failed: {error}");
        }
    }
    Ok(())
}

/// Gives every request the same answer.
fn answer(mut client: TcpStream, body: impl FnOnce() -> String) -> io::Result<()> {
    client.set_read_timeout(Some(Duration::from_secs(2)))?;
    for line in BufReader::new((&client).take(64 << 10)).lines() {
        if line?.is_empty() {
            break;
        }
    }
    let body = body();
    write!(
        client,
        "HTTP/1.1 200 OK\r\nContent-Type: text/plain; version=0.0.4\r\n\
         Content-Length: {}\r\nConnection: close\r\n\r\n{body}",
        body.len()
    )
}
