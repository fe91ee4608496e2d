//! The node proxy, and the [`gateway`]. The proxy knows nothing of Kubernetes: the controller gives it a model, and the CNI plugin pods.
//!
//! A connection leaves through [`outbound`] and arrives through [`inbound`], both on worker threads. The main
//! thread follows the controller and the plugin, and publishes what it learns in [`node::Node`].

#![deny(clippy::unwrap_used, clippy::panic)]

mod admin;
mod buffer;
mod checks;
mod clamps;
mod controller;
mod credentials;
mod denials;
mod dns;
mod drill;
mod edge;
mod fair;
mod flows;
pub mod gateway;
mod handover;
mod host;
mod http;
mod inbound;
mod linger;
mod memory;
mod meters;
mod metrics;
mod node;
mod notices;
mod outbound;
mod paths;
mod plugin;
mod pods;
mod quota;
mod rate;
mod readiness;
mod relay;
mod saved;
mod stamp;
mod testimony;
mod trust;
mod tunnel;
mod worker;

use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::time::Duration;

use causeway_cni::{Installer, StateDir};
use causeway_model::{NodeName, ServiceName};
use futures_util::FutureExt;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use tokio::sync::{mpsc, oneshot, watch};

pub use controller::Access;
pub use host::clean;
pub use rate::Redis;

/// The log target of one line for each connection, at each end.
pub const ACCESS_LOG: &str = "access";

pub struct Config {
    pub access: Access,
    pub node: NodeName,
    pub state_dir: StateDir,
    /// Keys are kept in it only if it is on a tmpfs.
    pub key_dir: PathBuf,
    /// Without one, putting the plugin on the node is someone else's job.
    pub installer: Option<Installer>,
    /// Created once new pods will be captured. Only this container can see it, unlike a port on the node.
    pub ready_file: Option<PathBuf>,
    pub workers: NonZeroUsize,
    /// The longest that a worker looks for work before it sleeps.
    pub busy_wait: Duration,
    /// In bytes, for data that applications have not read yet.
    pub buffer_budget: usize,
    /// How many connections one pod may make.
    pub connections_per_pod: usize,
    /// How many streams one other node may open here.
    pub streams_per_peer: usize,
    /// For rate limits that nodes share.
    pub redis: Option<Redis>,
    /// The Services that decide whether the region is healthy. With none, nobody is told.
    pub region_health: Vec<ServiceName>,
    pub retune_log: causeway_wire::admin::Retune,
}

pub async fn run(config: Config, stop: impl Future<Output = ()>) -> anyhow::Result<()> {
    config.state_dir.create()?;
    let (news_sender, news) = std::sync::mpsc::channel();
    let node = node::Node::start(config, raise_descriptor_limit()?, news_sender)?;
    tokio::select! {
        ended = serve(node, news) => ended,
        reason = node.succession.dismissed.wait() => anyhow::bail!("cannot take over from the running proxy: {reason}"),
        () = stop.then(|()| handover::wind_down(node)) => Ok(()),
    }
}

async fn serve(
    node: &'static node::Node,
    news: std::sync::mpsc::Receiver<saved::News>,
) -> anyhow::Result<()> {
    let ((local_sender, local), (report_sender, report)) =
        (watch::channel(controller::Local::default()), watch::channel(None));
    let saved = saved::load(node);
    let credentials = controller::restore(node, &local_sender, &saved);
    saved::keep(node, saved.model, news)?;
    paths::start(node)?;
    tokio::spawn(clamps::keep(node, local_sender.clone()));
    let (testimony_sender, testimony) = watch::channel(Default::default());
    tokio::spawn(testimony::keep(node, local.clone(), testimony_sender));
    tokio::spawn(controller::follow(node, credentials, local_sender, report.clone(), testimony));
    tokio::spawn(memory::give_back_when_quiet());
    tokio::spawn(notices::keep(node));
    tokio::spawn(flows::review(node));
    tokio::spawn(rate::keep(node));

    let estate = handover::arrive(node, &local).await?;
    let ports = &*Box::leak(Box::new(estate.ports));
    inbound::listen(node, ports)?;
    edge::start(node, local.clone())?;
    let ((request_sender, requests), (failing_sender, failing)) =
        (mpsc::channel(64), watch::channel(Default::default()));
    let host = host::keep(node, request_sender.clone())?;
    tokio::spawn(checks::keep(node, local.clone(), failing_sender));
    if let Some(listener) = &ports.metrics {
        tokio::spawn(metrics::serve(
            node,
            report,
            tokio::net::TcpListener::from_std(listener.try_clone()?.into())?,
        ));
    }
    tokio::spawn(plugin::serve(
        node,
        tokio::net::UnixListener::from_std(ports.plugin.try_clone()?.into())?,
        request_sender,
    ));
    tracing::info!(node = %node.config.node, "proxy started");

    let (taken, pods_taken) = oneshot::channel();
    let in_charge = async {
        let predecessor = estate.offer.accept(node, ports, async { pods_taken.await? }).await?;
        handover::offer(node, ports, predecessor).await
    };
    let inputs = pods::Inputs { local, host, failing, requests };
    tokio::select! {
        ended = in_charge => ended,
        ended = pods::manage(node, inputs, (estate.intakes, taken), report_sender) => ended,
    }
}

/// Every connection takes a descriptor, and the usual soft limit is 1,024. Returns the new one.
fn raise_descriptor_limit() -> anyhow::Result<usize> {
    let (_, most) = getrlimit(Resource::RLIMIT_NOFILE)?;
    setrlimit(Resource::RLIMIT_NOFILE, most, most)?;
    Ok(most.try_into()?)
}
