//! What a large table of tenants costs a write, against a small one.

use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use causeway_lab::bench::Summary;
use causeway_lab::programs::wrk;
use causeway_lab::{Cluster, ENROLLED, Lab, eventually, output, path, usage};
use serde_json::json;

use crate::{Layout, Pair, pair, restart, run};

const FEW: usize = 10;
const MANY: usize = 100_000;
/// With a number after it, a name is as long as a UUID.
const NAME: &str = "7c9e6679-7425-40de-944b-e07fc1";
/// What the benchmark can tell apart.
const NOISE: f64 = 1.03;

struct Writer {
    pair: Pair,
    proxies: Vec<u32>,
}

/// The two clusters stop being peers, so that each has its own table. The second's then grows. The first is the
/// yardstick: it is loaded at the same moments, so whatever slows the machine slows both.
pub fn compare(lab: &mut Lab, rounds: usize, seconds: usize) -> anyhow::Result<()> {
    let (mut plain, mut routed) = (Vec::new(), Vec::new());
    for home in &mut lab.clusters {
        let args = &mut home.controller.args;
        let peer = args.iter().position(|arg| arg == "--peer").context("a peer")?;
        args.drain(peer..peer + 2);
        home.controller.start()?;
        home.nodes.iter_mut().try_for_each(|node| restart(&mut node.proxy, Some(1)))?;
        plain.push(Writer::new(home, "till")?);
        routed.push(Writer::new(home, "cart")?);
        add_tenants(home, FEW)?;
    }
    routed.iter().try_for_each(Writer::await_routing)?;
    println!("\n| Writes on 64 connections | CPU µs/request | In the yardstick | Ratio |\n|---|---|---|---|");
    let row = |label: &str, writers: &[Writer], count| {
        let round = |round: usize| {
            std::thread::scope(|scope| {
                let start = |index: usize| {
                    scope.spawn(move || writers[index].cost([FEW, count][index], index, seconds))
                };
                let mut runs = [round % 2, 1 - round % 2].map(start);
                runs.rotate_left(round % 2);
                let [yardstick, cost] = runs.map(|run| run.join().expect("it does not panic"));
                anyhow::Ok((yardstick?, cost?))
            })
        };
        let (yardsticks, costs): (Vec<_>, Vec<_>) =
            (0..6 * rounds).map(round).collect::<anyhow::Result<_>>()?;
        let ratios: Vec<_> =
            costs.iter().zip(&yardsticks).map(|(cost, yardstick)| cost / yardstick).collect();
        let Summary { median, spread } = Summary::of(&ratios);
        let (cost, yardstick, spread) =
            (Summary::of(&costs), Summary::of(&yardsticks), spread.unwrap_or_default());
        println!("| {label} | {cost} | {yardstick} | {median:.3} ±{spread:.0}% |");
        anyhow::Ok(median)
    };
    row("No `tenantRouting`", &plain, FEW)?;
    let few = row("10 tenants", &routed, FEW)?;
    add_tenants(&lab.clusters[1], MANY)?;
    ensure!(
        row("100,000 tenants", &routed, MANY)? / few <= NOISE,
        "100,000 tenants should cost no more than 10"
    );
    Ok(())
}

impl Writer {
    fn new(home: &mut Cluster, app: &str) -> anyhow::Result<Self> {
        let pair = pair(home, Layout::Crowded, ENROLLED, app, Some("http"))?;
        let proxies: Vec<_> = home.nodes.iter().filter_map(|node| node.proxy.id()).collect();
        // On two cores, the cost turns on which processes happen to share one.
        for id in proxies.iter().chain([&pair.server.id()]) {
            run(&format!("taskset --all-tasks --pid 1 {id}"))?;
        }
        Ok(Self { pair, proxies })
    }

    fn await_routing(&self) -> anyhow::Result<()> {
        eventually("a write for an unknown tenant to be refused", || {
            let line = format!("-s --noproxy * -d x -H x-tenant:nobody -w %{{http_code}} {}", self.pair.url);
            ensure!(output(self.pair.client.command("curl").args(line.split(' ')))?.ends_with("503"));
            Ok(())
        })
    }

    /// Microseconds of both proxies' CPU for each write. Each is for a tenant drawn at random, and the client draws
    /// from as many requests however few the tenants.
    fn cost(&self, tenants: usize, index: usize, seconds: usize) -> anyhow::Result<f64> {
        let (script, summary) = (path(format!("writes-{index}.lua")), path("summary.lua"));
        let text = format!(
            "local all = {{}}
             init = function() for i = 1, {MANY} do
               all[i] = wrk.format('POST', '/', {{['x-tenant'] = string.format('{NAME}%06d', i % {tenants}), n = i}}, '')
             end end
             request = function() return all[math.random({MANY})] end
             dofile('{}')",
            summary.display()
        );
        std::fs::write(&script, text)?;
        run(&format!("taskset --pid 1 {}", nix::unistd::gettid()))?;
        let cpu = || self.proxies.iter().map(|id| usage::cpu(*id)).sum::<anyhow::Result<Duration>>();
        let (before, options) = (cpu()?, ["-s", &script.to_string_lossy()]);
        let [requests, ..] = wrk(&self.pair.client, seconds, 64, &self.pair.url, &options)?;
        Ok((cpu()? - before).as_secs_f64() * 1e6 / requests)
    }
}

fn add_tenants(home: &Cluster, count: usize) -> anyhow::Result<()> {
    let object = |kind, name: &str, spec| json!({"apiVersion": "causeway.mesh/v1alpha1", "kind": kind, "metadata": {"name": name, "namespace": ENROLLED}, "spec": spec});
    let policy = json!({"targetRefs": [{"kind": "Service", "name": "cart0"}], "tenantRouting": {"header": "x-tenant"}});
    let names = (0..count).map(|number| format!("{NAME}{number:06}"));
    let homes = names.map(|name| object("TenantHome", &name, json!({"tenant": name, "cluster": home.name})));
    let objects =
        serde_json::to_vec(&Vec::from_iter(homes.chain([object("TrafficPolicy", "cart", policy)])))?;
    let started = Instant::now();
    std::fs::write(home.manifests().join("tenants.json"), objects)?;
    eventually("the table", || {
        let mut list = Command::new(&home.controller.binary);
        let listed = output(list.args(["tenant", "list", "--cluster-dir"]).arg(path(home.name).join("ca")))?;
        ensure!(listed.matches("Serving").count() == count);
        Ok(())
    })?;
    eprintln!("{count} tenants were taken up in {:.1?}", started.elapsed());
    std::thread::sleep(Duration::from_secs(2));
    Ok(())
}
