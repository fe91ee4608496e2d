//! What a large table of tenants costs a write, against a small one.

use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use causeway_lab::bench::Summary;
use causeway_lab::programs::wrk;
use causeway_lab::{Cluster, ENROLLED, Lab, eventually, output, path, usage};
use serde_json::json;

use crate::{Layout, Pair, pair, restart, run};

const TABLES: [usize; 2] = [10, 100_000];
/// With a number after it, a name is as long as a UUID.
const NAME: &str = "7c9e6679-7425-40de-944b-e07fc1";
/// What the benchmark can tell apart.
const NOISE: f64 = 1.03;

struct Writer {
    pair: Pair,
    script: String,
    proxies: Vec<u32>,
}

/// The two clusters stop being peers, so that each has its own table. They are loaded at the same moment, so that
/// whatever slows the machine slows both.
pub fn compare(lab: &mut Lab, rounds: usize, seconds: usize) -> anyhow::Result<()> {
    let mut rows = [("No `tenantRouting`", "till", Vec::new()), ("`tenantRouting`", "cart", Vec::new())];
    for (home, count) in lab.clusters.iter_mut().zip(TABLES) {
        let args = &mut home.controller.args;
        let peer = args.iter().position(|arg| arg == "--peer").context("a peer")?;
        args.drain(peer..peer + 2);
        home.controller.start()?;
        home.nodes.iter_mut().try_for_each(|node| restart(&mut node.proxy, Some(1)))?;
        for (_, app, writers) in &mut rows {
            writers.push(Writer::new(home, app, count)?);
        }
        add_tenants(home, count)?;
    }
    for Writer { pair, .. } in &rows[1].2 {
        eventually("a write for no tenant to be refused", || {
            let line = format!("-s --noproxy * -d x -H x-tenant:nobody -w %{{http_code}} {}", pair.url);
            ensure!(output(pair.client.command("curl").args(line.split(' ')))?.ends_with("503"));
            Ok(())
        })?;
    }
    // On two cores, the cost turns on which processes happen to share one.
    for Writer { pair, proxies, .. } in rows.iter().flat_map(|(.., writers)| writers) {
        for id in proxies.iter().chain([&pair.server.id()]) {
            run(&format!("taskset --all-tasks --pid 1 {id}"))?;
        }
    }
    println!(
        "\n| Writes on 64 connections | CPU µs/request, 10 tenants | 100,000 tenants | Ratio |\n|---|---|---|---|"
    );
    let mut medians = Vec::new();
    for (label, _, writers) in &rows {
        let round = |round: usize| {
            std::thread::scope(|scope| {
                let start = |index: usize| scope.spawn(move || writers[index].cost(seconds));
                let mut runs = [round % 2, 1 - round % 2].map(start);
                runs.rotate_left(round % 2);
                let [few, many] = runs.map(|run| run.join().expect("it does not panic"));
                anyhow::Ok((few?, many?))
            })
        };
        let (few, many): (Vec<_>, Vec<_>) = (0..6 * rounds).map(round).collect::<anyhow::Result<_>>()?;
        let ratios: Vec<_> = few.iter().zip(&many).map(|(few, many)| many / few).collect();
        let Summary { median, spread } = Summary::of(&ratios);
        let (few, many, spread) = (Summary::of(&few), Summary::of(&many), spread.unwrap_or_default());
        println!("| {label} | {few} | {many} | {median:.3} ±{spread:.0}% |");
        medians.push(median);
    }
    // The first row is how the clusters differ apart from their tables.
    ensure!(medians[1] / medians[0] <= NOISE, "100,000 tenants should cost no more than 10");
    Ok(())
}

impl Writer {
    /// Each write is for a tenant drawn at random. The client draws from as many requests however few the tenants.
    fn new(home: &mut Cluster, app: &str, count: usize) -> anyhow::Result<Self> {
        let script = path(format!("writes-{count}.lua")).display().to_string();
        std::fs::write(
            &script,
            format!(
                "local all = {{}}
                 init = function() for i = 1, 100000 do
                   all[i] = wrk.format('POST', '/', {{['x-tenant'] = string.format('{NAME}%06d', i % {count}), n = i}}, '')
                 end end
                 request = function() return all[math.random(100000)] end
                 dofile('{}')",
                path("summary.lua").display()
            ),
        )?;
        let proxies = home.nodes.iter().filter_map(|node| node.proxy.id()).collect();
        Ok(Self { pair: pair(home, Layout::Crowded, ENROLLED, app, Some("http"))?, script, proxies })
    }

    /// Microseconds of both proxies' CPU for each write.
    fn cost(&self, seconds: usize) -> anyhow::Result<f64> {
        let cpu = || self.proxies.iter().map(|id| usage::cpu(*id)).sum::<anyhow::Result<Duration>>();
        run(&format!("taskset --pid 1 {}", nix::unistd::gettid()))?;
        let before = cpu()?;
        let [requests, ..] = wrk(&self.pair.client, seconds, 64, &self.pair.url, &["-s", &self.script])?;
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
