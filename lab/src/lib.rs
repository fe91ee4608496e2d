//! Whole clusters as network namespaces, running the real controller, plugin and proxy.
//!
//! A lab lives in a [`sandbox`], whose own network is the router between the clusters and has no way out.
//! Cluster `c` is `10.10.c.0/24` and its node `n` is `10.10.c.1n`. Every cluster uses the same pod and Service
//! ranges, and no cluster can reach another's pods.

pub mod bench;
mod cluster;
mod families;
mod host;
mod link;
pub mod load;
mod manifests;
mod packet;
pub mod programs;
pub mod sandbox;
mod tun;
pub mod usage;

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, bail};

pub use cluster::{Cluster, Node, Pod, PodSpec};
pub use families::Families;
pub use host::{Daemon, Host, Process, output, upgrade};
pub use link::{Conditions, Traffic};
pub use manifests::put;

pub const TRUST_DOMAIN: &str = "corp.example";
/// Its pods are in the mesh.
pub const ENROLLED: &str = "shop";
/// Its pods are not.
pub const UNENROLLED: &str = "legacy";
/// Private to the sandbox, and gone with it.
pub const DIR: &str = "/run/lab";

#[derive(Debug, Clone, Default)]
pub struct Plan {
    /// The `causeway` binary.
    pub binary: PathBuf,
    /// Names and node counts. Each cluster is a peer of every other.
    pub clusters: Vec<(&'static str, u8)>,
    pub proxy_args: Vec<&'static str>,
    pub control_args: Vec<&'static str>,
    /// With none, a change of routing reaches every node at once.
    pub canary_time: Duration,
    /// For every `--peer`, such as `,transport=quic`.
    pub peer_options: String,
    pub gateways: bool,
    pub families: Families,
    /// Between the first two clusters, from the start.
    pub link: Option<Conditions>,
}

pub struct Lab {
    pub clusters: Vec<Cluster>,
    lines: HashMap<(usize, usize), link::Line>,
}

impl Lab {
    /// Returns once every proxy and peer is in step. Call it inside the sandbox, once.
    pub fn start(plan: &Plan) -> anyhow::Result<Self> {
        anyhow::ensure!(sandbox::is_inside(), "a lab must be started inside its sandbox");
        Host::router().prepare(plan.families)?;
        std::fs::create_dir_all(path("logs"))?;
        std::os::unix::fs::symlink(&plan.binary, path("causeway-cni"))?;
        output(
            Command::new(&plan.binary)
                .args(["ca", "init", "--trust-domain", TRUST_DOMAIN, "--dir"])
                .arg(path("pki")),
        )?;

        let clusters = (0..plan.clusters.len())
            .map(|index| Cluster::build(plan, index))
            .collect::<anyhow::Result<Vec<_>>>()?;
        let mut lab = Self { clusters, lines: HashMap::new() };
        plan.link.map_or(Ok(()), |link| lab.shape(0, 1, link))?;
        let clusters = &mut lab.clusters;
        clusters.iter_mut().try_for_each(|cluster| cluster.controller.start())?;
        for cluster in &mut *clusters {
            cluster.controller.await_log("controller ready", 1)?;
            cluster.nodes.iter_mut().try_for_each(|node| node.proxy.start())?;
            cluster.gateway.iter_mut().try_for_each(Daemon::start)?;
        }
        for cluster in &*clusters {
            cluster
                .nodes
                .iter()
                .try_for_each(|node| node.proxy.await_log("in step with the controller", 1))?;
            cluster.gateway.iter().try_for_each(|gateway| gateway.await_log("gateway ready", 1))?;
            cluster.controller.await_log("peer connected", clusters.len() - 1)?;
        }
        Ok(lab)
    }

    /// Sets what packets between two clusters meet, in each direction.
    pub fn shape(&mut self, one: usize, other: usize, conditions: Conditions) -> anyhow::Result<()> {
        for (from, to) in [(one, other), (other, one)] {
            match self.lines.get(&(from, to)) {
                Some(line) => line.set(conditions),
                None => drop(self.lines.insert(
                    (from, to),
                    link::Line::insert(from, to, conditions, self.clusters[from].families)?,
                )),
            }
        }
        Ok(())
    }

    /// Gives a shaped link a smaller MTU. The router fragments what it may, and its ICMP about the rest is lost.
    pub fn narrow(&self, one: usize, other: usize, mtu: u16) -> anyhow::Result<()> {
        Host::router().nft("table inet mute { chain out { type filter hook output priority 0; icmp type destination-unreachable drop; icmpv6 type packet-too-big drop; }; }")?;
        [(one, other), (other, one)].iter().try_for_each(|ends| self.lines[ends].set_mtu(mtu))
    }

    /// Both ways on a shaped link.
    pub fn traffic(&self, one: usize, other: usize) -> Traffic {
        let [out, back] = [(one, other), (other, one)].map(|ends| self.lines[&ends].traffic());
        Traffic {
            bytes: out.bytes + back.bytes,
            fragments: out.fragments + back.fragments,
            largest: out.largest.max(back.largest),
        }
    }
}

pub fn path(name: impl AsRef<Path>) -> PathBuf {
    Path::new(DIR).join(name)
}

/// Tries until `attempt` succeeds. The limit is only there to turn a hang into a failure.
pub fn eventually<T>(what: &str, mut attempt: impl FnMut() -> anyhow::Result<T>) -> anyhow::Result<T> {
    let deadline = Instant::now() + Duration::from_secs(30);
    loop {
        match attempt() {
            Err(_) if Instant::now() < deadline => std::thread::sleep(Duration::from_millis(20)),
            result => return result.with_context(|| format!("gave up waiting for {what}")),
        }
    }
}

/// The end of every log in the lab, to show with a failure.
pub fn recent_logs() -> String {
    let mut logs: Vec<_> =
        std::fs::read_dir(path("logs")).into_iter().flatten().flatten().map(|entry| entry.path()).collect();
    logs.sort();
    let tail = |log: &PathBuf| {
        let text = std::fs::read_to_string(log).ok().filter(|text| !text.is_empty())?;
        let lines: Vec<_> = text.lines().collect();
        Some(format!("--- {}\n{}\n", log.display(), lines[lines.len().saturating_sub(15)..].join("\n")))
    };
    logs.iter().filter_map(tail).collect()
}

/// Fails, naming the Debian packages to install, unless each `(program, package)` is on the path.
pub fn require(programs: &[(&str, &str)]) -> anyhow::Result<()> {
    let search = sandbox::search_path();
    let present = |program: &str| std::env::split_paths(&search).any(|dir| dir.join(program).is_file());
    let missing: Vec<_> =
        programs.iter().filter(|(program, _)| !present(program)).map(|(_, package)| *package).collect();
    if !missing.is_empty() {
        bail!("the lab needs more programs; on Debian or Ubuntu: sudo apt-get install {}", missing.join(" "));
    }
    Ok(())
}
