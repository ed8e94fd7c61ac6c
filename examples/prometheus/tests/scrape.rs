//! Runs the example on a simulated card and scrapes it.

use std::io::{self, BufRead, BufReader, Write};
use std::net::TcpStream;
use std::process::{Command, Stdio};

use tallow_sim::{GIB, Settings, Simulation};

#[test]
fn a_scrape_has_the_cards_figures() {
    let simulation = Simulation::new(&Settings::new().cards([GIB])).unwrap();
    let mut command = Command::new(env!("CARGO_BIN_EXE_prometheus-example"));
    command
        .arg("0")
        .env_remove("TALLOW_CONF")
        .stdout(Stdio::piped());
    let mut server = simulation.apply(&mut command).spawn().unwrap();
    let mut scrape = || {
        let mut banner = String::new();
        BufReader::new(server.stdout.as_mut().unwrap()).read_line(&mut banner)?;
        let mut connection = TcpStream::connect(banner.split('/').nth(2).unwrap_or_default())?;
        connection.write_all(b"GET /metrics HTTP/1.1\r\n\r\n")?;
        io::read_to_string(connection)
    };
    let response = scrape();
    server.kill().unwrap();
    server.wait().unwrap();

    let response = response.unwrap();
    let value = |series: &str| -> u64 {
        let line = response.lines().find_map(|line| line.strip_prefix(series));
        line.unwrap_or_else(|| panic!("no {series} in {response}"))
            .trim()
            .parse()
            .unwrap()
    };
    assert_eq!(value("tallow_capacity_bytes{device=\"0\"}"), GIB);
    assert!(value("tallow_allocated_bytes{device=\"0\"}") >= 64 << 20);
    assert_eq!(value("tallow_out_of_memory_total{device=\"0\"}"), 0);
    assert!(response.contains("# TYPE tallow_allocations_total counter"));
}
