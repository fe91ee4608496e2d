//! `make bench`: what one namespace feels of another's flood, and what a table of tenants costs.
//!
//! `CAUSEWAY` names the binary to measure. `BENCH_ROUNDS` and `BENCH_SECONDS` set the effort.

use std::net::Ipv4Addr;
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use causeway_lab::bench::{self, Summary, setting};
use causeway_lab::programs::{nginx, wrk};
use causeway_lab::{
    Cluster, ENROLLED, Lab, Plan, Pod, PodSpec, Process, UNENROLLED, eventually, output, path, usage,
};
use serde_json::json;

const NOISY: &str = "noisy";
const PORT: u16 = 80;

fn main() -> anyhow::Result<()> {
    bench::main(&[("wrk", "wrk"), ("nginx", "nginx-light"), ("curl", "curl")], || {
        let (rounds, seconds) = (setting("BENCH_ROUNDS", 5)?, setting("BENCH_SECONDS", 3)?);
        let binary = bench::binary(env!("CARGO_BIN_EXE_causeway"))?;
        let mut lab =
            Lab::start(&Plan { binary, clusters: vec![("uksouth", 2), ("eastus2", 2)], ..Plan::default() })?;
        tenants(&mut lab, rounds, seconds)?;
        lab.clusters.truncate(1);
        lab.clusters[0].enrol(NOISY, true)?;
        flood(&mut lab.clusters[0], Layout::Crowded, rounds, seconds)?;
        let proxy = &mut lab.clusters[0].nodes[0].proxy;
        proxy.args.push("--workers=1".into());
        proxy.start()?;
        proxy.await_log("in step with the controller", 1)?;
        let (home, worker) = (
            &lab.clusters[0],
            format!("/proc/{}/task/*/comm", lab.clusters[0].nodes[0].proxy.id().unwrap_or_default()),
        );
        for id in home
            .nodes
            .iter()
            .map(|node| &node.proxy)
            .chain([&home.controller])
            .filter_map(|daemon| daemon.id())
        {
            run(&format!("taskset --all-tasks --pid 2 {id}"))?;
        }
        run(&format!("taskset --pid 1 $(grep -l worker-0 {worker} | cut -d/ -f5)"))?;
        let worst = flood(&mut lab.clusters[0], Layout::OwnCore, rounds, seconds)?;
        ensure!(worst <= 2.0, "a quiet pod's p99 should at most double");
        Ok(())
    })
}

#[derive(Debug, Clone, Copy, PartialEq)]
enum Layout {
    /// Clients on one node and servers on the other, with everything on any core.
    Crowded,
    /// All on one node, whose only worker has the first core. All else shares the second, where the quiet
    /// applications come first.
    OwnCore,
}

struct Pair {
    client: Pod,
    url: String,
    server: Process,
}

fn run(line: &str) -> anyhow::Result<String> {
    output(Command::new("sh").args(["-c", line]))
}

fn pair(
    home: &mut Cluster,
    layout: Layout,
    namespace: &'static str,
    app: &str,
    protocol: Option<&str>,
) -> anyhow::Result<Pair> {
    let app = &format!("{app}{}", layout as u8);
    let client = home.add_pod(PodSpec { namespace, ..PodSpec::new(&format!("{app}er"), 0) })?;
    let pod =
        home.add_pod(PodSpec { namespace, ..PodSpec::new(app, usize::from(layout == Layout::Crowded)) })?;
    let service: Ipv4Addr = home.add_service(namespace, app, &[(PORT, PORT)], false)?;
    home.amend(
        "Service",
        app,
        json!({"spec": {"ports": [{"name": "p80", "port": PORT, "appProtocol": protocol}]}}),
    )?;
    let server = nginx(&pod, PORT, r#"location / { return 200 "hello"; }"#)?;
    let url = format!("http://{}/", if namespace == UNENROLLED { pod.ip } else { service });
    eventually("an answer", || output(client.command("curl").args(["-sSf", "--noproxy", "*", &url])))?;
    Ok(Pair { client, url, server })
}

impl Pair {
    /// With one connection it is quiet. The client inherits the scheduling of the thread that starts it.
    fn call(
        &self,
        layout: Layout,
        seconds: usize,
        connections: u32,
        rests: bool,
    ) -> anyhow::Result<[f64; 4]> {
        let policy = if connections == 1 { "--fifo --pid 1" } else { "--other --pid 0" };
        let ids = [self.server.id().to_string(), nix::unistd::gettid().to_string()];
        for id in ids.iter().filter(|_| layout == Layout::OwnCore) {
            run(&format!("taskset --pid 2 {id} && chrt {policy} {id}"))?;
        }
        let paced = path(format!("paced-{connections}.lua"));
        std::fs::write(
            &paced,
            format!("delay = function() return 1 end; dofile('{}')", path("summary.lua").display()),
        )?;
        let options = ["-s", &paced.to_string_lossy()];
        wrk(&self.client, seconds, connections, &self.url, if rests { &options } else { &[] })
    }
}

/// Returns how many times its own the quiet pod's p99 is beside the worse of the other namespace's floods.
fn flood(home: &mut Cluster, layout: Layout, rounds: usize, seconds: usize) -> anyhow::Result<f64> {
    let quiet = pair(home, layout, ENROLLED, "quiet", None)?;
    let floods = [
        ("None", None),
        ("Outside the mesh", Some(pair(home, layout, UNENROLLED, "plain", None)?)),
        ("In its own namespace", Some(pair(home, layout, ENROLLED, "own", None)?)),
        ("In another, TCP", Some(pair(home, layout, NOISY, "tcp", None)?)),
        ("In another, HTTP", Some(pair(home, layout, NOISY, "http", Some("http"))?)),
    ];
    let mut samples = vec![[const { Vec::new() }; 3]; floods.len()];
    for (row, (_, flood)) in (0..rounds).flat_map(|_| floods.iter().enumerate()) {
        let (calm, loud) = std::thread::scope(|scope| {
            let loud =
                flood.as_ref().map(|flood| scope.spawn(|| flood.call(layout, 2 * seconds + 1, 256, false)));
            std::thread::sleep(Duration::from_millis(500));
            let p99 = |rests| quiet.call(layout, seconds, 1, rests).map(|[.., p99]| p99);
            let calm = scope.spawn(move || anyhow::Ok([p99(true)?, p99(false)?]));
            (calm.join(), loud.map(|loud| loud.join()))
        });
        let [resting, restless] = calm.expect("it does not panic")?;
        let rate = loud
            .map(|loud| loud.expect("it does not panic"))
            .transpose()?
            .map_or(0.0, |[requests, time, ..]| requests * 1e6 / time);
        samples[row].iter_mut().zip([resting, restless, rate]).for_each(|(all, sample)| all.push(sample));
    }
    println!(
        "\n| {layout:?}: flood | Quiet p99, µs, resting 1 ms | Never resting | Flood's requests/s |\n|---|---|---|---|"
    );
    let ratio = |row: usize, column: usize| {
        Summary::of(&samples[row][column]).median / Summary::of(&samples[0][column]).median
    };
    for (row, (name, _)) in floods.iter().enumerate() {
        let [resting, restless, rate] = samples[row].each_ref().map(|figure| Summary::of(figure));
        println!(
            "| {name} | {resting} ({:.2}x) | {restless} ({:.2}x) | {rate} |",
            ratio(row, 0),
            ratio(row, 1)
        );
    }
    Ok(ratio(3, 0).max(ratio(4, 0)))
}

/// The two clusters stop being peers, so that each has its own table.
fn tenants(lab: &mut Lab, rounds: usize, seconds: usize) -> anyhow::Result<()> {
    let mut rows = Vec::new();
    for (home, count) in lab.clusters.iter_mut().zip([10, 100_000]) {
        let args = &mut home.controller.args;
        let peer = args.iter().position(|arg| arg == "--peer").context("a peer")?;
        args.drain(peer..peer + 2);
        home.controller.start()?;
        home.nodes.iter().try_for_each(|node| node.proxy.await_log("in step with the controller", 2))?;
        let proxies: Vec<_> = home.nodes.iter().filter_map(|node| node.proxy.id()).collect();
        for app in ["till", "cart"] {
            let label = if app == "cart" { "`tenantRouting`" } else { "No `tenantRouting`" };
            let pair = pair(home, Layout::Crowded, ENROLLED, app, Some("http"))?;
            rows.push((
                format!("{label}, {count} tenants"),
                count,
                pair,
                proxies.clone(),
                [Vec::new(), Vec::new()],
            ));
        }
        add_tenants(home, count)?;
    }
    for (round, turn) in (0..3 * rounds).flat_map(|round| (0..4).map(move |turn| (round, turn))) {
        let (_, count, pair, proxies, [rates, costs]) = &mut rows[(round + turn) % 4];
        // Each write is for a tenant drawn at random. The client draws from as many requests however few the tenants.
        let script = format!(
            "local all = {{}}; init = function() for i = 1, 100000 do all[i] = wrk.format('POST', '/', {{['x-tenant'] = string.format('t%06d', i % {count} + 1), n = i}}, '') end end; request = function() return all[math.random(100000)] end; dofile('{}')",
            path("summary.lua").display()
        );
        std::fs::write(path("writes.lua"), script)?;
        let cpu = || proxies.iter().map(|id| usage::cpu(*id)).sum::<anyhow::Result<Duration>>();
        let (before, [requests, time, ..]) = (
            cpu()?,
            wrk(&pair.client, seconds, 64, &pair.url, &["-s", &path("writes.lua").to_string_lossy()])?,
        );
        rates.push(requests * 1e6 / time);
        costs.push((cpu()? - before).as_secs_f64() * 1e6 / requests);
    }
    println!("\n| Writes on 64 connections | Requests/s | CPU µs/request |\n|---|---|---|");
    for (label, .., [rates, costs]) in rows {
        println!("| {label} | {} | {} |", Summary::of(&rates), Summary::of(&costs));
    }
    Ok(())
}

fn add_tenants(home: &Cluster, count: usize) -> anyhow::Result<()> {
    let object = |kind, name: &str, spec| json!({"apiVersion": "causeway.mesh/v1alpha1", "kind": kind, "metadata": {"name": name, "namespace": ENROLLED}, "spec": spec});
    let policy = json!({"targetRefs": [{"kind": "Service", "name": "cart0"}], "tenantRouting": {"header": "x-tenant"}});
    let names = (1..=count).map(|number| format!("t{number:06}"));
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
