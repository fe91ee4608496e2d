//! The loads within a cluster, and the figures that each gives.

use std::io::Write;
use std::net::TcpStream;
use std::time::Duration;

use anyhow::{Context, ensure};
use causeway_lab::{Host, eventually, output, programs, usage};

use crate::callers;
use crate::contenders::{Contender, HTTP, IPERF};

pub struct Figure {
    pub unit: &'static str,
    pub higher_is_better: bool,
    /// What it is with no mesh is taken off.
    pub is_added: bool,
}

pub struct Load {
    pub name: &'static str,
    pub figures: &'static [Figure],
    /// The share of packets lost between the regions.
    pub loss: f64,
    /// Given the seconds to spend.
    pub measure: Measure,
}

pub const fn more(unit: &'static str) -> Figure {
    Figure { unit, higher_is_better: true, is_added: false }
}

pub const fn less(unit: &'static str) -> Figure {
    Figure { higher_is_better: false, ..more(unit) }
}

const fn added(unit: &'static str) -> Figure {
    Figure { is_added: true, ..less(unit) }
}

pub const KEEP_ALIVE: &str = "Connection: keep-alive";

pub const RATE: &[Figure] = &[more("requests/s"), less("CPU µs/request")];
const LATENCY: &[Figure] = &[added("added p50 µs"), added("added p99 µs")];
pub const PACED: &[Figure] = &[added("added p50 µs"), added("added p99 µs"), less("CPU µs/request")];
const NEW: &[Figure] = &[more("connections/s"), less("CPU µs/connection")];
const BULK: &[Figure] = &[more("Gbit/s"), less("CPU ms/GB")];
/// The load that is measured only once.
pub const MEMORY: &str = "memory";

type Measure = fn(&Contender, usize) -> anyhow::Result<Vec<f64>>;

pub const fn load(name: &'static str, figures: &'static [Figure], measure: Measure) -> Load {
    Load { name, figures, loss: 0.0, measure }
}

pub static LOADS: [Load; 10] = [
    load(
        MEMORY,
        &[
            less("MB at rest"),
            less("of that, MB of data"),
            less("KB/idle connection"),
            less("MB after a burst"),
        ],
        callers::memory,
    ),
    load("1 connection", RATE, small::<1>),
    load("64 connections", RATE, small::<64>),
    load("1,000 connections", RATE, small::<1000>),
    load("100 KB replies", RATE, large),
    load("2,000 requests/s", PACED, callers::fixed_rate),
    load("1 beside 100 stalled", LATENCY, |through, seconds| latency(through, seconds, 100)),
    load("new connections", NEW, new_connections),
    load("bulk, 1 stream", BULK, bulk::<1>),
    load("bulk, 16 streams", BULK, bulk::<16>),
];

pub static SAME_NODE: [Load; 4] = [
    load("same node: 64 connections", RATE, small::<64>),
    load("same node: 2,000 requests/s", PACED, callers::fixed_rate),
    load("same node: new connections", NEW, new_connections),
    load("same node: bulk", BULK, bulk::<1>),
];

pub static MANY_PAIRS: [Load; 2] = [
    load("50 pairs, warm", RATE, callers::warm_pairs),
    load("50 pairs, cold", &[less("ms to the last reply"), less("CPU µs/pair")], callers::cold_pairs),
];

pub fn small<const CONNECTIONS: u32>(contender: &Contender, seconds: usize) -> anyhow::Result<Vec<f64>> {
    rate(contender, seconds, CONNECTIONS, "/", KEEP_ALIVE)
}

pub fn large(contender: &Contender, seconds: usize) -> anyhow::Result<Vec<f64>> {
    rate(contender, seconds, 16, "/100000", KEEP_ALIVE)
}

fn new_connections(contender: &Contender, seconds: usize) -> anyhow::Result<Vec<f64>> {
    rate(contender, seconds, 32, "/", "Connection: close")
}

fn rate(
    contender: &Contender,
    seconds: usize,
    connections: u32,
    page: &str,
    header: &str,
) -> anyhow::Result<Vec<f64>> {
    let before = cpu_seconds(contender)?;
    let [requests, microseconds, ..] = wrk(contender, seconds, connections, page, header)?;
    Ok(vec![requests * 1e6 / microseconds, (cpu_seconds(contender)? - before) * 1e6 / requests])
}

fn latency(contender: &Contender, seconds: usize, stalled_readers: usize) -> anyhow::Result<Vec<f64>> {
    let _stalled = stall(contender, stalled_readers)?;
    Ok(wrk(contender, seconds, 1, "/", KEEP_ALIVE)?[2..].into())
}

fn bulk<const STREAMS: u32>(contender: &Contender, seconds: usize) -> anyhow::Result<Vec<f64>> {
    let before = cpu_seconds(contender)?;
    let (rate, bytes) = iperf(contender, seconds, 0, STREAMS)?;
    Ok(vec![rate / 1e9, (cpu_seconds(contender)? - before) * 1e12 / bytes])
}

/// The bits a second, and the bytes, that arrived once `warm_up` seconds had passed.
pub fn iperf(
    contender: &Contender,
    seconds: usize,
    warm_up: usize,
    streams: u32,
) -> anyhow::Result<(f64, f64)> {
    let line = format!(
        "--json --client {} --port {IPERF} --time {seconds} --omit {warm_up} --parallel {streams}",
        contender.address
    );
    // Its server takes a moment between one test and the next.
    eventually("iperf3", || {
        let report: serde_json::Value =
            serde_json::from_str(&output(contender.client.command("iperf3").args(line.split(' ')))?)?;
        let sum = &report["end"]["sum_received"];
        sum["bits_per_second"].as_f64().zip(sum["bytes"].as_f64()).context(report["error"].to_string())
    })
}

/// Requests, microseconds taken, p50 and p99. A failed request fails the benchmark.
pub fn wrk(
    contender: &Contender,
    seconds: usize,
    connections: u32,
    page: &str,
    header: &str,
) -> anyhow::Result<[f64; 4]> {
    let url = format!("http://{}:{HTTP}{page}", contender.address);
    programs::wrk(&contender.client, seconds, connections, &url, &["-H", header])
}

/// Connections that each ask for 20 MB and read none of it.
fn stall(contender: &Contender, count: usize) -> anyhow::Result<Vec<TcpStream>> {
    let requests = "GET /100000 HTTP/1.1\r\nHost: bench\r\n\r\n".repeat(200);
    let open = |_| {
        let mut stream = TcpStream::connect((contender.address, HTTP))?;
        stream.write_all(requests.as_bytes()).map(|()| stream)
    };
    let streams = contender.client.run(|| (0..count).map(open).collect::<Result<_, _>>())?;
    eventually("every buffer on the way to fill", || {
        let before = bytes_received(&contender.server)? + bytes_received(&contender.client)?;
        std::thread::sleep(Duration::from_millis(200));
        let after = bytes_received(&contender.server)? + bytes_received(&contender.client)?;
        ensure!(after - before < 100_000, "data still flows");
        Ok(())
    })?;
    Ok(streams)
}

fn bytes_received(host: &Host) -> anyhow::Result<u64> {
    let devices = host.run(|| std::fs::read_to_string("/proc/thread-self/net/dev"))?;
    Ok(devices.lines().filter_map(|line| line.split_whitespace().nth(1)?.parse::<u64>().ok()).sum())
}

/// User and system time of the contender's proxies.
pub fn cpu_seconds(contender: &Contender) -> anyhow::Result<f64> {
    contender.proxies.iter().map(|id| usage::cpu(*id).map(|time| time.as_secs_f64())).sum()
}
