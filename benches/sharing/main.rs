//! `make bench`: what one namespace feels of another's flood, and what a table of tenants costs.
//!
//! `CAUSEWAY` names the binary to measure. `BENCH_ROUNDS` and `BENCH_SECONDS` set the effort, and
//! `BENCH_ONLY` may be `tenants` or `flood`.

mod tenants;

use std::net::Ipv4Addr;
use std::process::Command;
use std::time::Duration;

use anyhow::ensure;
use causeway_lab::bench::{self, Summary, setting};
use causeway_lab::programs::{nginx, wrk};
use causeway_lab::{
    Cluster, Daemon, ENROLLED, Lab, Plan, Pod, PodSpec, Process, UNENROLLED, eventually, output, path,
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
        let only = std::env::var("BENCH_ONLY").unwrap_or_default();
        if "tenants".contains(&only) {
            tenants::compare(&mut lab, rounds, seconds)?;
        }
        if !"flood".contains(&only) {
            return Ok(());
        }
        lab.clusters.truncate(1);
        lab.clusters[0].nodes.iter_mut().try_for_each(|node| restart(&mut node.proxy, None))?;
        lab.clusters[0].enrol(NOISY, true)?;
        flood(&mut lab.clusters[0], Layout::Crowded, rounds, seconds)?;
        restart(&mut lab.clusters[0].nodes[0].proxy, Some(1))?;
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

/// It may then run on any core.
fn restart(proxy: &mut Daemon, workers: Option<usize>) -> anyhow::Result<()> {
    proxy.args.retain(|arg| !arg.to_string_lossy().starts_with("--workers"));
    proxy.args.extend(workers.map(|count| format!("--workers={count}").into()));
    proxy.start()?;
    proxy.await_log("in step with the controller", 1)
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
    let [plain, tcp, http] = [1, 3, 4].map(|row| Summary::of(&samples[row][2]).median);
    ensure!(tcp.min(http) > plain / 5.0, "the floods should not be starved");
    Ok([ratio(3, 0), ratio(3, 1), ratio(4, 0), ratio(4, 1)].into_iter().fold(0.0, f64::max))
}
