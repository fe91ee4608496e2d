//! `make bench`: how soon a lost region is left, beside Envoy, and whether a bad one is left by mistake.
//!
//! `CAUSEWAY` names the binary to measure, and `ENVOY` an Envoy. `BENCH_ROUNDS` sets the effort. With
//! `SOAK_MINUTES`, it runs only the soak. The last round is drawn in the file that `CHART` names, if any.

mod chart;
mod envoy;

use std::net::{Ipv4Addr, SocketAddr};
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use causeway_lab::load::{Call, Load};
use causeway_lab::{
    Conditions, ENROLLED, Host, Lab, Plan, Pod, PodSpec, Process, bench, eventually, output, programs,
};
use serde_json::json;

const HTTP: u16 = 8080;
const IPERF: u16 = 5201;
const RATE: u32 = 200;
const FAR: Conditions = Conditions::delayed(Duration::from_millis(82));
const SERVING: &str = "eastus2";
const STANDBY: &str = "westus";

struct Regions {
    lab: Lab,
    web: Pod,
    cart: Ipv4Addr,
    processes: Vec<Process>,
}

fn main() -> anyhow::Result<()> {
    bench::main(&[("nginx", "nginx-light"), ("iperf3", "iperf3"), ("curl", "curl"), ("wrk", "wrk")], || {
        let mut regions = Regions::start()?;
        match bench::setting("SOAK_MINUTES", 0)? {
            0 => regions.probes().and_then(|()| regions.black_holes(bench::setting("BENCH_ROUNDS", 5)?)),
            minutes => regions.soak(minutes),
        }
    })
}

impl Regions {
    /// The caller's region has no pods of the service, so eastus2 serves it.
    fn start() -> anyhow::Result<Self> {
        let binary = bench::binary(env!("CARGO_BIN_EXE_causeway"))?;
        let mut lab = Lab::start(&Plan {
            binary,
            clusters: vec![("uksouth", 1), (SERVING, 2), (STANDBY, 2)],
            proxy_args: vec!["--region-health=shop/cart"],
            ..Plan::default()
        })?;
        let mut processes = Vec::new();
        for index in [1, 2] {
            lab.shape(0, index, FAR)?;
            let cluster = &mut lab.clusters[index];
            let site = format!("return 200 {};", cluster.name);
            for node in 0..2 {
                let pod = cluster.add_pod(PodSpec::new(&format!("cart-{node}"), node))?;
                processes.push(programs::nginx(&pod, HTTP, &site)?);
                // Envoy has no way to another cluster's pods, so it is given servers on the nodes.
                processes.push(programs::nginx(&cluster.nodes[node].proxy.host, HTTP, &site)?);
            }
            cluster.add_service(ENROLLED, "cart", &[(HTTP, HTTP)], true)?;
        }
        let (web, cart) = (
            lab.clusters[0].add_pod(PodSpec::new("web", 0))?,
            lab.clusters[0].add_service(ENROLLED, "cart", &[(HTTP, HTTP)], true)?,
        );
        Ok(Self { lab, web, cart, processes })
    }

    /// The region's health, asked for as fast as it is given.
    fn probes(&self) -> anyhow::Result<()> {
        let (node, url) = (&self.lab.clusters[1].nodes[0].proxy.host, "http://127.0.0.1:15021/healthz");
        eventually("a healthy region", || {
            output(node.command("curl").args(["-fsS", "--noproxy", "*", url]))
        })?;
        let report = output(node.command("wrk").args(["-t1", "-c8", "-d5s", "--latency", url]))?;
        ensure!(!report.contains("Non-2xx") && !report.contains("errors"), "{report}");
        let figure = |label| {
            report.lines().find_map(|line| line.trim().strip_prefix(label)).map(str::trim).context(label)
        };
        let (rate, median, tail) = (figure("Requests/sec:")?, figure("50%")?, figure("99%")?);
        println!("Region health, on 8 connections: {rate} probes a second, p50 {median}, p99 {tail}\n");
        ensure!(tail.ends_with("us"), "region health should be answered in under 1 ms");
        Ok(())
    }

    fn black_holes(&mut self, rounds: usize) -> anyhow::Result<()> {
        let envoy = std::env::var_os("ENVOY").context("ENVOY must name an Envoy binary")?;
        let contenders = [
            ("Causeway", None),
            ("Envoy, 5 s connect timeout (its default)", Some("5s")),
            ("Envoy, 250 ms connect timeout", Some("0.25s")),
        ];
        let mut samples = contenders.map(|_| [const { Vec::new() }; 3]);
        let mut panels = Vec::new();
        for round in 1..=rounds {
            panels.clear();
            eprintln!("round {round} of {rounds}");
            for ((name, connect_timeout), samples) in contenders.iter().zip(&mut samples) {
                // Each starts afresh, with no memory of the last round's outage.
                let node = &mut self.lab.clusters[0].nodes[0].proxy;
                let (from, to, _envoy) = match connect_timeout {
                    None => node.start().map(|()| (self.web.host.clone(), (self.cart, HTTP), None))?,
                    Some(timeout) => (
                        node.host.clone(),
                        (Ipv4Addr::LOCALHOST, HTTP),
                        Some(envoy::start(&node.host, &envoy, timeout)?),
                    ),
                };
                let (figures, cut, calls) = self.black_hole(&from, to.into())?;
                samples.iter_mut().zip(figures).for_each(|(all, figure)| all.push(figure));
                panels.push((*name, cut, calls));
            }
        }
        std::env::var_os("CHART").map_or(Ok(()), |file| std::fs::write(file, chart::draw(&panels)))?;
        println!(
            "| Region black-holed | First answer from elsewhere, ms | Then none fails, ms | Connections lost |\n|---|---|---|---|"
        );
        for ((name, _), samples) in contenders.iter().zip(&samples) {
            println!(
                "| {name} | {} |",
                samples.each_ref().map(|figures| bench::Summary::of(figures).to_string()).join(" | ")
            );
        }
        println!(
            "Medians of {rounds} interleaved runs, with half their range, at 82 ms and {RATE} new connections a second."
        );
        ensure!(
            samples[0][0].iter().all(|first| *first < 1000.0),
            "Causeway should fail over within a second"
        );
        Ok(())
    }

    /// Times from the cut to the first answer from the standby and to the start of the last lost connection,
    /// and how many were lost. One that waits out the whole outage is lost.
    fn black_hole(&mut self, from: &Host, to: SocketAddr) -> anyhow::Result<([f64; 3], Instant, Vec<Call>)> {
        const OUTAGE: Duration = Duration::from_secs(8);
        let load = steady_load(from, to)?;
        sleep(Duration::from_millis(fastrand::u64(..250)));
        self.lab.shape(0, 1, Conditions { partitioned: true, ..FAR })?;
        let cut = Instant::now();
        sleep(OUTAGE);
        self.lab.shape(0, 1, FAR)?;
        let all = load.finish();
        let calls: Vec<_> =
            all.iter().filter(|call| call.ended > cut && call.started < cut + OUTAGE / 4).collect();
        let first = calls
            .iter()
            .filter(|call| call.answer_has(STANDBY))
            .map(|call| call.ended)
            .min()
            .context("it never failed over")?;
        let lost: Vec<_> =
            calls.iter().filter(|call| call.answer.is_err() || call.ended > cut + OUTAGE).collect();
        let milliseconds = |at: Instant| at.saturating_duration_since(cut).as_secs_f64() * 1e3;
        let figures = [
            milliseconds(first),
            lost.iter().map(|call| milliseconds(call.started)).fold(0.0, f64::max),
            lost.len() as f64,
        ];
        Ok((figures, cut, all))
    }

    fn soak(&mut self, minutes: usize) -> anyhow::Result<()> {
        self.lab.shape(0, 1, Conditions { loss: 0.01, bits_per_second: Some(50_000_000), ..FAR })?;
        // Unmeshed, and too many to be held back by the loss, so that the link's queue stays full both ways.
        let (near, far) = (&self.lab.clusters[0].nodes[0].proxy.host, &self.lab.clusters[1].nodes[0]);
        self.processes.push(far.proxy.host.spawn("iperf3", ["--server"])?);
        sleep(Duration::from_millis(500));
        let bulk = format!(
            "--client {} --port {IPERF} --bidir --parallel 64 --time {}",
            far.address,
            minutes * 60 + 60
        );
        self.processes.push(near.spawn("iperf3", bulk.split(' '))?);
        for _ in 0..2 * std::thread::available_parallelism()?.get() {
            self.processes.push(near.spawn("sh", ["-c", "while :; do :; done"])?);
        }
        let policy = json!({
            "apiVersion": "causeway.mesh/v1alpha1", "kind": "TrafficPolicy", "metadata": {"name": "cart", "namespace": ENROLLED},
            "spec": {"targetRefs": [{"kind": "Service", "name": "cart"}], "failover": {"regions": [SERVING, STANDBY]}},
        });
        // The standby's link is idle, so it would rightly be found nearer.
        std::fs::write(self.lab.clusters[0].manifests().join("policy.json"), policy.to_string())?;

        let load = steady_load(&self.web, (self.cart, HTTP).into())?;
        let (started, sent_before) = (Instant::now(), self.lab.traffic(0, 1).bytes);
        sleep(Duration::from_secs(60 * minutes as u64));
        let megabits =
            (self.lab.traffic(0, 1).bytes - sent_before) as f64 * 4e-6 / started.elapsed().as_secs_f64();
        let calls: Vec<_> = load.finish().into_iter().filter(|call| call.started >= started).collect();
        let count = |is: fn(&Call) -> bool| calls.iter().filter(|call| is(call)).count();
        let (elsewhere, failed) =
            (count(|call| call.answer_has(STANDBY)), count(|call| call.answer.is_err()));
        let suspicions =
            self.lab.clusters[0].nodes[0].proxy.log().matches("new connections avoid it").count();
        println!(
            "{minutes} min at 1% loss, with {megabits:.0} Mbit/s each way offered to a link of 50 and every core busy:"
        );
        println!(
            "{} connections, {elsewhere} failed over, {failed} failed, {suspicions} paths suspected.",
            calls.len()
        );
        ensure!(elsewhere + failed == 0, "none should have failed or failed over");
        Ok(())
    }
}

/// Returns once the serving region has answered for two seconds on end.
fn steady_load(from: &Host, to: SocketAddr) -> anyhow::Result<Load> {
    eventually("a first answer", || {
        output(from.command("curl").args([
            "-fsS",
            "--noproxy",
            "*",
            "--max-time",
            "2",
            &format!("http://{to}"),
        ]))
    })?;
    let load = Load::start(from, to, RATE);
    eventually("steady answers", || {
        let began = Instant::now();
        sleep(Duration::from_secs(2));
        let calls = load.since(began);
        ensure!(!calls.is_empty() && calls.iter().all(|call| call.answer_has(SERVING)), "not yet");
        Ok(())
    })?;
    Ok(load)
}
