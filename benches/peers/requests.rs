//! The loads whose requests are balanced one by one.

use anyhow::{Context, ensure};
use causeway_lab::{output, path};

use crate::contenders::{Contender, GRPC};
use crate::loads::{Load, PACED, RATE, cpu_seconds, large, load, small};

pub static LOADS: [Load; 8] = [
    load("HTTP/1.1, 1 connection", RATE, small::<1>),
    load("HTTP/1.1, 64 connections", RATE, small::<64>),
    load("HTTP/1.1, 1,000 connections", RATE, small::<1000>),
    load("HTTP/1.1, 100 KB replies", RATE, large),
    load("HTTP/1.1, 2,000 requests/s", PACED, crate::callers::fixed_rate),
    load("gRPC, 4 channels of 16 calls", RATE, |through, seconds| calls(through, seconds, (4, 16), 100)),
    load("gRPC, 64 channels", RATE, |through, seconds| calls(through, seconds, (64, 1), 100)),
    load("gRPC, 100 KB replies", RATE, |through, seconds| calls(through, seconds, (1, 16), 100_000)),
];

/// The sizes of reply that nginx has a method for.
pub const REPLIES: [usize; 2] = [100, 100_000];

/// A message of this size, as gRPC frames it.
pub fn message(size: usize) -> Vec<u8> {
    [&[0], &(size as u32).to_be_bytes()[..], &vec![b'x'; size]].concat()
}

/// Unary calls, by h2load. A failed one fails the benchmark.
fn calls(
    contender: &Contender,
    seconds: usize,
    (channels, each): (u32, u32),
    reply: usize,
) -> anyhow::Result<Vec<f64>> {
    std::fs::write(path("call"), message(100))?;
    let line = format!(
        "-t1 -c{channels} -m{each} -D{seconds} -d {} -H content-type:application/grpc -H te:trailers http://{}:{GRPC}/bench.App/Get{reply}",
        path("call").display(),
        contender.address
    );
    let before = cpu_seconds(contender)?;
    let text = output(contender.client.command("h2load").args(line.split(' ')))?;
    let cpu = cpu_seconds(contender)? - before;
    let before_word = |word: &str| {
        let words: Vec<_> = text.split([' ', ',', '(', ')', '\n']).filter(|each| !each.is_empty()).collect();
        words
            .windows(2)
            .find(|pair| pair[1] == word)
            .and_then(|pair| pair[0].parse::<f64>().ok())
            .context(text.clone())
    };
    let done = before_word("succeeded")?;
    // gRPC's errors have the status 200 too, but no message.
    ensure!(
        before_word("failed")? == 0.0 && before_word("data")? >= done * (reply + 5) as f64,
        "calls failed:\n{text}"
    );
    Ok(vec![done / seconds as f64, cpu * 1e6 / done])
}
