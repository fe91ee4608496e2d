//! `make bench`: no mesh, Causeway and its peers, side by side in one lab: between two nodes of a cluster, and
//! between two regions.
//!
//! `CAUSEWAY` names the binary to measure, and `ZTUNNEL` and `ENVOY` those of the peers. `BENCH_ROUNDS` and
//! `BENCH_SECONDS` set the effort, and `BENCH_ONLY` keeps the loads whose name contains any of its parts, between `|`.
//! `BENCH_TRANSPORT` sets the transport between regions.

mod callers;
mod contenders;
mod envoy;
mod loads;
mod long_link;
mod report;
mod requests;
mod ztunnel;

use std::collections::BTreeMap;

use anyhow::Context;
use causeway_lab::bench::{self, setting};
use causeway_lab::{Conditions, Lab, Plan};

use crate::contenders::Contender;
use crate::loads::{LOADS, Load, MANY_PAIRS, MEMORY, SAME_NODE};

fn main() -> anyhow::Result<()> {
    let programs = [
        ("wrk", "wrk"),
        ("h2load", "nghttp2-client"),
        ("iperf3", "iperf3"),
        ("nginx", "nginx-light"),
        ("haproxy", "haproxy"),
        ("openssl", "openssl"),
        ("curl", "curl"),
    ];
    bench::main(&programs, run)
}

fn run() -> anyhow::Result<()> {
    let (rounds, seconds) = (setting("BENCH_ROUNDS", 5)?, setting("BENCH_SECONDS", 3)?);
    let only = std::env::var("BENCH_ONLY").unwrap_or_default();
    let binary = bench::binary(env!("CARGO_BIN_EXE_causeway"))?;
    let transport = std::env::var("BENCH_TRANSPORT").unwrap_or("auto".into());
    let mut lab = Lab::start(&Plan {
        binary,
        clusters: vec![("uksouth", 2), ("eastus2", 3)],
        peer_options: format!(",transport={transport}"),
        link: Some(long_link::LINK),
        ..Plan::default()
    })?;
    let ports = [contenders::HTTP, contenders::GRPC, contenders::IPERF];
    lab.clusters.iter().try_for_each(|cluster| bench::enforce_policies(cluster, &ports))?;
    let wanted = |loads: &'static [Load]| {
        loads.iter().filter(|load| only.split('|').any(|part| load.name.contains(part))).collect::<Vec<_>>()
    };

    type SetUp = fn(&mut Lab) -> anyhow::Result<Vec<Contender>>;
    for (loads, set_up) in [
        (wanted(&LOADS), contenders::near as SetUp),
        (wanted(&SAME_NODE), contenders::same_node),
        (wanted(&MANY_PAIRS), contenders::many_pairs),
        (wanted(&requests::LOADS), contenders::http),
    ] {
        if loads.is_empty() {
            continue;
        }
        let contenders = set_up(&mut lab)?;
        let runs = (0..rounds).flat_map(|round| (0..loads.len()).map(move |row| (round, row)));
        let runs = runs.filter(|(round, row)| *round == 0 || loads[*row].name != MEMORY);
        compare(&mut lab, &contenders, &loads, runs, seconds)?;
    }
    let loads = wanted(&long_link::LOADS);
    if !loads.is_empty() {
        let contenders = contenders::far(&mut lab)?;
        // One load at a time, since what a proxy learns of a lossy link outlasts the loss.
        let runs = (0..loads.len()).flat_map(|row| (0..rounds).map(move |round| (round, row)));
        compare(&mut lab, &contenders, &loads, runs, 2 * seconds)?;
    }
    println!("CPU is that of both proxies. Each ratio is against the peer's better setting for that row.");
    println!(
        "Medians of {rounds} interleaved runs, with half their range, on {} cores.",
        std::thread::available_parallelism()?
    );
    Ok(())
}

/// Each of `runs` is a round and the index of a load.
fn compare(
    lab: &mut Lab,
    contenders: &[Contender],
    loads: &[&Load],
    runs: impl Iterator<Item = (usize, usize)>,
    seconds: usize,
) -> anyhow::Result<()> {
    let mut samples = BTreeMap::<_, Vec<f64>>::new();
    for (round, row) in runs {
        let load = loads[row];
        eprintln!("{}, round {}", load.name, round + 1);
        lab.shape(0, 1, Conditions { loss: load.loss, ..long_link::LINK })?;
        // A different contender goes first in each round.
        for column in (0..contenders.len()).map(|turn| (turn + round) % contenders.len()) {
            let contender = &contenders[column];
            let figures = (load.measure)(contender, seconds)
                .with_context(|| format!("{} through {}", load.name, contender.name))?;
            for (figure, value) in figures.into_iter().enumerate() {
                samples.entry((row, figure, column)).or_default().push(value);
            }
        }
    }
    report::print(contenders, loads, &samples);
    Ok(())
}
