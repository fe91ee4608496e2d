//! `make bench`: what the features that no peer is set up for cost, each beside the same load without it.
//!
//! `CAUSEWAY` names the binary to measure. `BENCH_ROUNDS` and `BENCH_SECONDS` set the effort.

mod commands;
mod names;
mod requests;

use causeway_lab::bench::{self, Summary, setting};
use causeway_lab::{Cluster, Families, Host, Lab, Plan, PodSpec, usage};

const PORT: u16 = 80;

#[derive(Clone, Copy)]
struct Effort {
    rounds: usize,
    seconds: usize,
}

fn main() -> anyhow::Result<()> {
    let programs = [
        ("wrk", "wrk"),
        ("nginx", "nginx-light"),
        ("curl", "curl"),
        ("redis-server", "redis-server"),
        ("dnsperf", "dnsperf"),
        ("dnsmasq", "dnsmasq-base"),
    ];
    bench::main(&programs, || {
        let effort = Effort { rounds: setting("BENCH_ROUNDS", 5)?, seconds: setting("BENCH_SECONDS", 3)? };
        let mut lab = Lab::start(&Plan {
            binary: bench::binary(env!("CARGO_BIN_EXE_causeway"))?,
            clusters: vec![("uksouth", 2)],
            families: Families::Both,
            proxy_args: vec!["--redis=redis://10.10.1.1:6379"],
            ..Plan::default()
        })?;
        let _redis = Host::router().spawn("redis-server", ["--save", "", "--protected-mode", "no"])?;
        let home = &mut lab.clusters[0];
        home.nodes[0].proxy.await_log("connected to Redis", 1)?;
        bench::enforce_policies(home, &[PORT])?;
        let web = home.add_pod(PodSpec::new("web", 0))?;
        requests::compare(home, &web, effort)?;
        names::compare(home, &web, effort)?;
        commands::time(home, effort)
    })
}

/// Interleaves the rounds. `run` returns how many things it did, and how many a second.
fn print_rates<T>(
    title: &str,
    home: &Cluster,
    rows: &[(&str, T)],
    effort: Effort,
    run: impl Fn(&T) -> anyhow::Result<(f64, f64)>,
) -> anyhow::Result<()> {
    let cpu = || -> anyhow::Result<std::time::Duration> {
        home.nodes.iter().filter_map(|node| node.proxy.id()).map(usage::cpu).sum()
    };
    let mut samples = vec![(Vec::new(), Vec::new()); rows.len()];
    for _ in 0..effort.rounds {
        for ((_, row), samples) in rows.iter().zip(&mut samples) {
            let (before, (count, rate)) = (cpu()?, run(row)?);
            samples.extend([(rate, (cpu()? - before).as_secs_f64() * 1e6 / count)]);
        }
    }
    println!("\n| {title} | A second | Proxies' CPU µs for each |\n|---|---|---|");
    for ((name, _), (rates, costs)) in rows.iter().zip(samples) {
        println!("| {name} | {} | {} |", Summary::of(&rates), Summary::of(&costs));
    }
    Ok(())
}
