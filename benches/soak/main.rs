//! `make soak`: checked streams under pod churn, link faults, rotations and upgrades, watching for leaks.
//!
//! `CAUSEWAY` names the binary, and `SOAK_MINUTES` says how long. An upgrade would hide a leak, so after the first
//! third the two busiest proxies are upgraded no more. They and the controllers are measured after each round.

#[path = "../../tests/lab/streams.rs"]
#[expect(dead_code, reason = "here a partition may reset new connections")]
mod streams;

use std::net::Ipv4Addr;
use std::process::Command;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use causeway_lab::bench::{self, Summary};
use causeway_lab::{
    Conditions, DIR, Daemon, Lab, Plan, PodSpec, eventually, output, programs, upgrade, usage,
};

use crate::streams::Streams;

const LINK: Conditions = Conditions::delayed(Duration::from_millis(82));
const FAULTS: [(Conditions, Duration); 3] = [
    (Conditions { loss: 0.03, ..LINK }, Duration::from_secs(8)),
    (Conditions { partitioned: true, ..LINK }, Duration::from_secs(3)),
    (Conditions { bits_per_second: Some(10_000_000), ..LINK }, Duration::from_secs(8)),
];
const CHURNED_SERVICES: u8 = 8;
/// Each with the growth that is put down to chance. One descriptor or series left by each round is more.
const WATCHED: [(&str, f64); 3] = [("MB", 4.0), ("descriptors", 8.0), ("metric series", 8.0)];

fn main() -> anyhow::Result<()> {
    bench::main(&[("python3", "python3"), ("nginx", "nginx-light"), ("curl", "curl")], || {
        let length = Duration::from_secs(60 * bench::setting("SOAK_MINUTES", 30)? as u64);
        let mut lab = Lab::start(&Plan {
            binary: bench::binary(env!("CARGO_BIN_EXE_causeway"))?,
            clusters: vec![("uksouth", 2), ("eastus2", 1)],
            link: Some(LINK),
            ..Plan::default()
        })?;
        let (mut streams, started) = (Streams::serve(&mut lab)?, Instant::now());
        let (mut samples, mut calls, mut resets, mut round) = (Vec::new(), 0, 0, 0);
        while started.elapsed() < length {
            let is_watched = started.elapsed() > length / 3;
            round += 1;
            streams.open()?;
            disturb(&mut lab, round, is_watched)?;
            let outcomes = streams.finish_with_resets()?;
            calls += outcomes.iter().map(|outcome| outcome.calls).sum::<usize>();
            let lost = outcomes.iter().map(|outcome| outcome.resets).sum::<usize>();
            ensure!(
                lost == 0 || FAULTS[round % FAULTS.len()].0.partitioned,
                "{lost} new connections were reset"
            );
            // The first two routes cross the link.
            ensure!(
                outcomes[2..].iter().all(|outcome| outcome.resets == 0),
                "connections within a cluster were reset"
            );
            resets += lost;
            sleep(Duration::from_secs(5));
            let sample = watched(&lab).map(measure).collect::<anyhow::Result<Vec<_>>>()?;
            eprintln!("round {round}, after {:.0?}: {sample:.0?}", started.elapsed());
            samples.extend(is_watched.then_some(sample));
        }
        println!("{round} rounds of 1,000 streams: no wrong byte, and no stream broken.");
        println!("{calls} new connections, and {resets} more reset by partitions.\n");
        compare(&lab, &samples)
    })
}

fn disturb(lab: &mut Lab, round: usize, is_watched: bool) -> anyhow::Result<()> {
    (0..CHURNED_SERVICES).try_for_each(|number| churn(lab, round, number))?;
    let (fault, time) = FAULTS[round % FAULTS.len()];
    for (conditions, time) in [(fault, time), (LINK, Duration::from_secs(5))] {
        lab.shape(0, 1, conditions)?;
        sleep(time);
    }
    let folders = lab.clusters.iter().map(|cluster| format!("--cluster-dir={}/ca", cluster.name));
    output(
        Command::new(&lab.clusters[0].controller.binary)
            .current_dir(DIR)
            .args(["ca", "rotate"])
            .args(folders),
    )?;
    let nodes =
        lab.clusters.iter_mut().flat_map(|cluster| cluster.nodes.iter_mut().skip(usize::from(is_watched)));
    upgrade(nodes.map(|node| &mut node.proxy))
}

/// An HTTP Service and its caller come, talk and go, under names that are never used again.
fn churn(lab: &mut Lab, round: usize, number: u8) -> anyhow::Result<()> {
    let (home, name) = (&mut lab.clusters[0], format!("brief{round}x{number}"));
    let mut add = |name: &str, node: usize, last: u8| {
        let ip = Some(Ipv4Addr::new(10, 244, node as u8 + 1, last + number));
        home.add_pod(PodSpec { ip, ..PodSpec::new(name, node) })
    };
    let (server, client) = (add(&name, usize::from(number % 2), 100)?, add(&format!("{name}er"), 0, 200)?);
    let nginx = programs::nginx(&server, 80, "return 200;")?;
    let url = format!("http://{}/", home.add_http_service(&name, &[(80, "http")])?);
    eventually(&name, || output(client.command("curl").args(["-sSf", "--noproxy", "*", &url])))?;
    drop(nginx);
    home.remove_last_service()?;
    [server, client].iter().try_for_each(|pod| home.remove_pod(pod))
}

/// With the port of its metrics.
fn watched(lab: &Lab) -> impl Iterator<Item = (&Daemon, u16)> {
    lab.clusters.iter().flat_map(|cluster| [(&cluster.nodes[0].proxy, 15020), (&cluster.controller, 15014)])
}

fn measure((daemon, port): (&Daemon, u16)) -> anyhow::Result<[f64; 3]> {
    let id = daemon.id().context("it is not running")?;
    let series = programs::scrape(&daemon.host, port)?.lines().filter(|line| !line.starts_with('#')).count();
    Ok([usage::memory(id, "VmRSS")? as f64 / 1e6, usage::descriptors(id)? as f64, series as f64])
}

/// The medians of the second and the last quarter of the samples. In the first, caches are still filling.
fn compare(lab: &Lab, samples: &[Vec<[f64; 3]>]) -> anyhow::Result<()> {
    let (quarter, mut leaks) = (samples.len() / 4, Vec::new());
    ensure!(quarter > 0, "it was too short to show a leak");
    println!("| Process | {} |\n|---|---|---|---|", WATCHED.map(|(name, _)| name).join(" | "));
    for (process, (daemon, _)) in watched(lab).enumerate() {
        print!("| {} |", daemon.host.name);
        for (figure, (name, allowed)) in WATCHED.into_iter().enumerate() {
            let [early, late] = [quarter, samples.len() - quarter].map(|from| {
                Summary::of(&Vec::from_iter(
                    samples[from..][..quarter].iter().map(|all| all[process][figure]),
                ))
                .median
            });
            print!(" {early:.0} to {late:.0} |");
            leaks.extend((late > early + allowed).then(|| format!("{name} in {}", daemon.host.name)));
        }
        println!();
    }
    ensure!(leaks.is_empty(), "these grew: {}", leaks.join(", "));
    Ok(())
}
