//! `make bench`: real controllers and two real proxies, among simulated ones, in a mesh that grows tenfold.
//!
//! `CAUSEWAY` names the binary to measure, and `BENCH_NODES` is the larger size, a multiple of 100.

mod far_ends;
mod fleet;
mod node;
mod world;

use std::collections::BTreeSet;
use std::fmt::Display;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use causeway_lab::bench::{self, percentile};
use causeway_lab::{Cluster, Daemon, Lab, Plan, path, usage};

use crate::fleet::{CHANGE, Fleet};
use crate::world::{CLUSTERS, NAMESPACES, NODES, POD_RANGE, SERVICES, WIDE, World};

const CHANGES: usize = 200;
const BETWEEN_CHANGES: Duration = Duration::from_millis(50);
const PATIENCE: Duration = Duration::from_secs(120);

#[derive(Default)]
struct Table {
    /// Each has a cell for each size.
    rows: Vec<(&'static str, Vec<String>)>,
    missed: BTreeSet<&'static str>,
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
        node::hold_connections(home)?;
        far_ends::start((0..node::CALLERS * node::SERVICES_EACH).chain([WIDE]))?;
        for nodes in BTreeSet::from([NODES, bench::setting("BENCH_NODES", 10 * NODES)?]) {
            mesh.grow_to(nodes / NODES)?;
            let (services, endpoints) = (mesh.blocks * NAMESPACES * SERVICES, 2 * mesh.pods - nodes);
            table.put("Nodes, Services, endpoints", format!("{nodes}, {services}, {endpoints}"));
            mesh.follow_changes(home, &mut table)?;
            load(&mut home.nodes[1].proxy, &mut table)?;
            mesh.renew(&mut table)?;
            mesh.reconnect(&mut home.controller, &mut table)?;
            home.nodes[0].proxy.start()?;
            home.nodes[0].proxy.await_log("in step with the controller", 1)?;
            let pods = node::start_pods(home, &mut table)?;
            node::count_tunnels(home, &pods, &mut table)?;
            pods.iter().try_for_each(|pod| home.remove_pod(pod))?;
            home.nodes[0].proxy.start()?;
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
                "{time:.0?}, {} ({} at the peak)",
                megabytes(proxy, "VmRSS")?,
                megabytes(proxy, "VmHWM")?
            ),
        );
    }
    Ok(())
}

impl Mesh {
    fn grow_to(&mut self, blocks: usize) -> anyhow::Result<()> {
        let new = std::mem::replace(&mut self.blocks, blocks)..blocks;
        new.clone().try_for_each(|block| self.world.add(block))?;
        for block in new {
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
                self.fleet.add(node, pods.iter().filter(|pod| pod.node == node).cloned().collect())?;
            }
        }
        self.settle()
    }

    /// Until every proxy is in step, and has been sent all that there is.
    fn settle(&mut self) -> anyhow::Result<()> {
        wait("every proxy", || self.fleet.in_step() == self.fleet.size.load(SeqCst))?;
        sleep(Duration::from_secs(5));
        self.change_while(|count| count < 1).map(drop)
    }

    /// Replaces pods at a steady rate. Returns how long the news of each took to reach the last proxy.
    fn change_while(&mut self, goes_on: impl Fn(usize) -> bool) -> anyhow::Result<Vec<Duration>> {
        let (mut made, started) = (Vec::new(), Instant::now());
        while goes_on(made.len()) {
            ensure!(started.elapsed() < PATIENCE, "it has gone on too long");
            self.changes += 1;
            made.push((self.changes, Instant::now()));
            self.world.replace_pod(
                self.changes % (self.blocks * NAMESPACES),
                format!("{CHANGE}{}", self.changes),
            )?;
            sleep((started + BETWEEN_CHANGES * made.len() as u32).saturating_duration_since(Instant::now()));
        }
        let delay = |(change, at): &(usize, Instant)| {
            let (count, last) = *self.fleet.heard.lock().ok()?.get(change)?;
            (count == self.fleet.size.load(SeqCst)).then(|| last - *at)
        };
        wait("every proxy to hear of every change", || made.iter().all(|each| delay(each).is_some()))?;
        Ok(made.iter().filter_map(delay).collect())
    }

    fn follow_changes(&mut self, home: &Cluster, table: &mut Table) -> anyhow::Result<()> {
        let used =
            || anyhow::Ok([usage::cpu(id(&home.controller)?)?, usage::cpu(id(&home.nodes[1].proxy)?)?]);
        let (before, delays) = (used()?, self.change_while(|count| count < CHANGES)?);
        table.expect("a change everywhere in under 1 s", percentile(&delays, 99) < Duration::from_secs(1));
        let [controller, proxy] =
            [0, 1].map(|which| used().map(|now| (now[which] - before[which]) / CHANGES as u32));
        table.put(
            "An endpoint's change reaches the last proxy, p50 and p99",
            format!("{:.0?}, {:.0?}", percentile(&delays, 50), percentile(&delays, 99)),
        );
        table
            .put("Its CPU in the controller, and in a proxy", format!("{:.1?}, {:.0?}", controller?, proxy?));
        Ok(())
    }

    fn renew(&mut self, table: &mut Table) -> anyhow::Result<()> {
        let (fleet, wanted, started) =
            (self.fleet.clone(), self.pods - self.blocks * NAMESPACES, Instant::now());
        let ended = fleet.ended.load(SeqCst);
        fleet.certificates.store(0, SeqCst);
        fleet.renew.send_replace(());
        let delays = self.change_while(|_| fleet.certificates.load(SeqCst) < wanted)?;
        ensure!(fleet.ended.load(SeqCst) == ended, "sessions ended during the renewals");
        let cell = format!("{wanted} in {:.1?}, {:.0?}", started.elapsed(), percentile(&delays, 99));
        table.put("All renew at once: certificates, and a change's p99 meanwhile", cell);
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
