//! The loads between regions.

use std::io::Write;
use std::net::TcpStream;
use std::time::{Duration, Instant};

use anyhow::ensure;
use causeway_lab::Conditions;

use crate::contenders::{Contender, HTTP};
use crate::loads::{Figure, KEEP_ALIVE, Load, iperf, less, more, wrk};

pub const LINK: Conditions =
    Conditions { bits_per_second: Some(1_000_000_000), ..Conditions::delayed(Duration::from_millis(82)) };
/// Seconds of each run that are left out, while windows open and the transport is chosen.
const WARM_UP: usize = 2;
/// BBR pauses once in this many seconds, so a shorter run would depend on where the pause fell.
const PROBE_CYCLE: usize = 10;

const RATE: &[Figure] = &[more("Mbit/s")];
const LATENCY: &[Figure] = &[less("p50 ms"), less("p99 ms")];

pub static LOADS: [Load; 6] = [
    Load {
        name: "far: first reply",
        figures: &[less("round trips, warm"), less("round trips, cold")],
        loss: 0.0,
        measure: first_reply,
    },
    Load {
        name: "far: download",
        figures: &[less("ms for 100 KB"), less("ms for 1 MB"), less("ms for 10 MB")],
        loss: 0.0,
        measure: downloads,
    },
    Load { name: "far: 1 stream", figures: RATE, loss: 0.0, measure: bulk },
    Load { name: "far: 64 callers beside bulk", figures: LATENCY, loss: 0.0, measure: calls_beside_bulk },
    Load { name: "far: 1 stream, 0.1% loss", figures: RATE, loss: 0.001, measure: bulk },
    Load { name: "far: 64 callers, 1% loss", figures: LATENCY, loss: 0.01, measure: calls },
];

fn first_reply(contender: &Contender, _: usize) -> anyhow::Result<Vec<f64>> {
    let round_trips = || anyhow::Ok(fetch(contender, 0)?.div_duration_f64(LINK.round_trip));
    let warm = round_trips()?;
    contender.kill_tunnels()?;
    let cold = round_trips()?;
    ensure!(contender.tunnel_ends.is_empty() || cold > warm + 0.5, "`ss --kill` left its tunnel open");
    Ok(vec![warm, cold])
}

/// Each on a new connection, after a pause in which TCP forgets its window.
fn downloads(contender: &Contender, _: usize) -> anyhow::Result<Vec<f64>> {
    let download = |size| {
        std::thread::sleep(Duration::from_secs(1));
        Ok(fetch(contender, size)?.as_secs_f64() * 1e3)
    };
    [100_000, 1_000_000, 10_000_000].into_iter().map(download).collect()
}

fn bulk(contender: &Contender, seconds: usize) -> anyhow::Result<Vec<f64>> {
    Ok(vec![iperf(contender, seconds.max(PROBE_CYCLE), WARM_UP, 1)?.0 / 1e6])
}

fn calls(contender: &Contender, seconds: usize) -> anyhow::Result<Vec<f64>> {
    wrk(contender, WARM_UP, 64, "/", KEEP_ALIVE)?;
    Ok(wrk(contender, seconds, 64, "/", KEEP_ALIVE)?[2..].iter().map(|time| time / 1e3).collect())
}

fn calls_beside_bulk(contender: &Contender, seconds: usize) -> anyhow::Result<Vec<f64>> {
    std::thread::scope(|scope| {
        let bulk = scope.spawn(|| iperf(contender, seconds, WARM_UP, 1));
        let times = calls(contender, seconds);
        bulk.join().expect("iperf does not panic").and(times)
    })
}

/// From `connect` to the last byte of the file of this size.
fn fetch(contender: &Contender, size: u64) -> anyhow::Result<Duration> {
    let name = if size > 0 { size.to_string() } else { String::new() };
    contender.client.run(|| {
        let started = Instant::now();
        let mut stream = TcpStream::connect((contender.address, HTTP))?;
        stream.write_all(format!("GET /{name} HTTP/1.0\r\n\r\n").as_bytes())?;
        ensure!(std::io::copy(&mut stream, &mut std::io::sink())? > size, "the reply was cut short");
        Ok(started.elapsed())
    })
}
