//! `make bench`: real controllers and two real proxies, among simulated ones, in a mesh that grows tenfold.
//!
//! `CAUSEWAY` names the binary to measure, and `BENCH_NODES` is the larger size, a multiple of 100.
//! With `BENCH_SOURCE=kubernetes` the first cluster has a real API server, and no real pods.

mod churn;
mod far_ends;
mod fleet;
mod kubernetes;
mod node;
mod world;

use std::collections::{BTreeSet, HashMap};
use std::fmt::Display;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, bail, ensure};
use causeway_lab::bench;
use causeway_lab::{Daemon, Lab, Plan, path, usage};
use causeway_wire::control::Hello;

use crate::churn::STEADY;
use crate::fleet::Fleet;
use crate::kubernetes::ApiServer;
use crate::world::{CLUSTERS, NAMESPACES, NODES, POD_RANGE, REPLICAS, SERVICES, WIDE, World};

/// A cost that is at most so many times the usual one has not grown. One in step with the mesh would be tenfold.
const FLAT: f64 = 1.5;
/// The same where the namespace grows tenfold too, since a proxy saves a namespace, and routes a Service, whole.
const FLAT_IN_WIDE: f64 = 3.0;
const PATIENCE: Duration = Duration::from_secs(120);

#[derive(Default)]
struct Table {
    /// Each has a cell for each size.
    rows: Vec<(&'static str, Vec<String>)>,
    missed: BTreeSet<&'static str>,
    usual_costs: HashMap<&'static str, Duration>,
}

struct Mesh {
    world: World,
    fleet: Arc<Fleet>,
    blocks: usize,
    pods: usize,
    changes: usize,
}

fn main() -> anyhow::Result<()> {
    bench::main(&[("nginx", "nginx-light")], || {
        let mut lab = Lab::start(&Plan {
            binary: bench::binary(env!("CARGO_BIN_EXE_causeway"))?,
            clusters: CLUSTERS.map(|name| (name, if name == CLUSTERS[0] { 2 } else { 0 })).into(),
            control_args: vec!["--pod-range", POD_RANGE],
            ..Plan::default()
        })?;
        let runtime = tokio::runtime::Runtime::new()?;
        let (_inside, mut table) = (runtime.enter(), Table::default());
        let mut mesh =
            Mesh { world: World::new(&lab), fleet: Arc::default(), blocks: 0, pods: 0, changes: 0 };
        let home = &mut lab.clusters[0];
        match std::env::var("BENCH_SOURCE").as_deref().unwrap_or("folder") {
            "folder" => node::hold_connections(home)?,
            "kubernetes" => {
                home.nodes[0].proxy.kill();
                mesh.world.api_server = Some(ApiServer::start(&mut home.controller)?);
                mesh.world.admit(&home.nodes[1].name)?;
                home.nodes[1].proxy.start()?;
            }
            other => bail!("BENCH_SOURCE is {other:?}; use folder or kubernetes"),
        }
        far_ends::start((0..node::CALLERS * node::SERVICES_EACH).chain([WIDE]))?;
        for nodes in BTreeSet::from([NODES, bench::setting("BENCH_NODES", 10 * NODES)?]) {
            let services = nodes / NODES * NAMESPACES * SERVICES;
            table.put(
                "Nodes, Services, endpoints",
                format!("{nodes}, {services}, {}", 2 * REPLICAS * services + nodes),
            );
            let new = mesh.blocks..nodes / NODES;
            new.clone().try_for_each(|block| mesh.world.add(block))?;
            mesh.blocks = new.end;
            mesh.connect(new.clone().filter(|block| *block == 0))?;
            mesh.cost_of_size(home, &mut table)?;
            mesh.connect(new.filter(|block| *block != 0))?;
            mesh.cost_of_sending(home, &mut table)?;
            load(&mut home.nodes[1].proxy, &mut table)?;
            mesh.renew(&mut table)?;
            mesh.reconnect(&mut home.controller, &mut table)?;
            if mesh.world.api_server.is_none() {
                node::fill(home, &mut table)?;
            }
        }
        println!("| | Usual | Large |\n|---|---|---|");
        table.rows.iter().for_each(|(name, cells)| println!("| {name} | {} |", cells.join(" | ")));
        ensure!(table.missed.is_empty(), "goals missed: {:?}", table.missed);
        Ok(())
    })
}

impl Table {
    fn expect(&mut self, goal: &'static str, is_met: bool) {
        self.missed.extend((!is_met).then_some(goal));
    }

    fn put_flat(&mut self, name: &'static str, cost: Duration) {
        self.put_within(FLAT, name, cost);
    }

    fn put_within(&mut self, growth: f64, name: &'static str, cost: Duration) {
        let usual = *self.usual_costs.entry(name).or_insert(cost);
        self.expect(name, cost <= usual.mul_f64(growth));
        self.put(name, format!("{cost:.2?}"));
    }

    fn put(&mut self, name: &'static str, cell: impl Display) {
        eprintln!("{name}: {cell}");
        match self.rows.iter_mut().find(|(row, _)| *row == name) {
            Some((_, cells)) => cells.push(cell.to_string()),
            None => self.rows.push((name, vec![cell.to_string()])),
        }
    }
}

fn id(daemon: &Daemon) -> anyhow::Result<u32> {
    daemon.id().context("it is not running")
}

fn megabytes(daemon: &Daemon, field: &str) -> anyhow::Result<String> {
    Ok(format!("{} MB", usage::memory(id(daemon)?, field)? / 1_000_000))
}

/// Returns how long it took.
fn wait(what: &str, mut is_done: impl FnMut() -> bool) -> anyhow::Result<Duration> {
    let started = Instant::now();
    while !is_done() {
        ensure!(started.elapsed() < PATIENCE, "gave up waiting for {what}");
        sleep(Duration::from_millis(5));
    }
    Ok(started.elapsed())
}

/// The proxy starts with nothing, and then again with what it has saved, which the controller's snapshot replaces.
fn load(proxy: &mut Daemon, table: &mut Table) -> anyhow::Result<()> {
    proxy.kill();
    std::fs::remove_dir_all(causeway_cni::StateDir::new(path("c0/node-2")).model_dir())?;
    for (row, line) in [
        ("A new proxy is in step after, and then holds", "in step with the controller"),
        ("A restarted one has its saved model after, and then holds", "restored the last good state"),
    ] {
        proxy.start()?;
        let time = wait(line, || proxy.log().contains(line))?;
        sleep(Duration::from_secs(8));
        table.expect("the model loaded in under 1 s", time < Duration::from_secs(1));
        table.expect("the model in under 100 MB", usage::memory(id(proxy)?, "VmRSS")? < 100_000_000);
        table.put(
            row,
            format!(
                "{}ms, {} ({} at the peak)",
                time.as_millis(),
                megabytes(proxy, "VmRSS")?,
                megabytes(proxy, "VmHWM")?
            ),
        );
    }
    Ok(())
}

impl Mesh {
    /// Starts the simulated proxies of these blocks.
    fn connect(&mut self, blocks: impl Iterator<Item = usize>) -> anyhow::Result<()> {
        for block in blocks {
            let (nodes, services) = (block * NODES..(block + 1) * NODES, NAMESPACES * SERVICES);
            // The first pod of each namespace comes and goes, so it asks for no certificate.
            let lasting =
                |service| world::pods(0, service).into_iter().skip(usize::from(service % SERVICES == 0));
            let pods: Vec<_> = (block * services..(block + 1) * services)
                .flat_map(lasting)
                .chain(world::wide_pods(nodes.clone()))
                .collect();
            self.pods += pods.len() + NAMESPACES;
            for node in nodes {
                let name = world::node_name(node);
                let hello = Hello { node: name.parse()?, token: self.world.admit(&name)? };
                self.fleet.add(hello, pods.iter().filter(|pod| pod.node == node).cloned().collect())?;
            }
        }
        self.settle()
    }

    /// Until every proxy is in step, and has been sent all that there is.
    fn settle(&mut self) -> anyhow::Result<()> {
        wait("every proxy", || self.fleet.in_step() == self.fleet.size.load(SeqCst))?;
        sleep(Duration::from_secs(5));
        self.change_while(STEADY, |count| count < 1).map(drop)
    }

    fn renew(&mut self, table: &mut Table) -> anyhow::Result<()> {
        let (fleet, wanted, started) =
            (self.fleet.clone(), self.pods - self.blocks * NAMESPACES, Instant::now());
        let ended = fleet.ended.load(SeqCst);
        fleet.certificates.store(0, SeqCst);
        fleet.renew.send_replace(());
        let delays = self.change_while(STEADY, |_| fleet.certificates.load(SeqCst) < wanted)?;
        ensure!(fleet.ended.load(SeqCst) == ended, "sessions ended during the renewals");
        let cell = format!("{wanted} in {:.1?}; {}", started.elapsed(), delays.judge(table));
        table.put("All renew at once: certificates; a change meanwhile", cell);
        Ok(())
    }

    fn reconnect(&mut self, controller: &mut Daemon, table: &mut Table) -> anyhow::Result<()> {
        let (fleet, size) = (self.fleet.clone(), self.fleet.size.load(SeqCst));
        let before = fleet.snapshots.load(SeqCst);
        controller.start()?;
        let ready = wait("the controller", || controller.log().contains("controller ready"))?;
        let back = wait("every proxy to come back", || fleet.snapshots.load(SeqCst) >= before + size)?;
        self.settle()?;
        ensure!(fleet.snapshots.load(SeqCst) == before + size, "some proxies had to connect twice");
        table.put(
            "A killed controller is ready after, and all are in step after a further",
            format!("{ready:.1?}, {back:.1?}"),
        );
        table.put(
            "The controller then holds",
            format!("{} ({} at the peak)", megabytes(controller, "VmRSS")?, megabytes(controller, "VmHWM")?),
        );
        Ok(())
    }
}
