//! `causeway control`, `causeway proxy` and `causeway gateway`.

use std::net::SocketAddr;
use std::num::{NonZeroU32, NonZeroUsize};
use std::path::PathBuf;

use causeway_cni::{Installer, StateDir};
use causeway_control::{PeerConfig, Ranges, Source};
use causeway_model::{ClusterName, Namespace, NodeName, ServiceName};
use causeway_wire::dial::Address;
use clap::Args;
use futures_util::future::LocalBoxFuture;
use ipnet::IpNet;
use tokio::runtime::Builder;
use tokio::signal::unix::{SignalKind, signal};

use crate::logging::Logging;

const MOST_DEFAULT_WORKERS: NonZeroUsize = NonZeroUsize::new(8).unwrap();

#[derive(Args)]
pub struct Control {
    /// This cluster's name, as given to `ca issue`
    #[arg(long)]
    cluster: ClusterName,
    /// The folder with this cluster's CA: tls.crt, tls.key and ca.crt
    #[arg(long, value_name = "DIR", requires = "manifests")]
    ca: Option<PathBuf>,
    /// The Secret with this cluster's CA
    #[arg(long, value_name = "NAME", default_value = crate::ca::SECRET, conflicts_with = "manifests")]
    ca_secret: String,
    /// Follow this folder of manifests instead of the Kubernetes API
    #[arg(long, value_name = "DIR", requires_all = ["ca", "node_tokens", "pod_range", "service_range"])]
    manifests: Option<PathBuf>,
    /// A folder with a file for each node, named after it, that holds its proxy's token
    #[arg(long, value_name = "DIR", requires = "manifests")]
    node_tokens: Option<PathBuf>,
    /// The namespace that Causeway is installed in
    #[arg(long, default_value = "causeway-system")]
    namespace: Namespace,
    /// Remove the taint causeway.mesh/not-ready from each node once its proxy is ready
    #[arg(long, conflicts_with = "manifests")]
    remove_startup_taint: bool,
    /// A range that pods get addresses from; repeatable [default: learned from Kubernetes]
    #[arg(long, value_name = "CIDR")]
    pod_range: Vec<IpNet>,
    /// A range that Services get addresses from; repeatable [default: learned from Kubernetes]
    #[arg(long, value_name = "CIDR")]
    service_range: Vec<IpNet>,
    /// Another cluster and its controller; repeatable. The options are source=IP, transport=auto|tcp|quic,
    /// max-mtu=BYTES, gateway=HOST[:PORT] and range=CIDR
    #[arg(long, value_name = "NAME=HOST[:PORT][,OPTION=VALUE]...")]
    peer: Vec<PeerConfig>,
    /// Where to serve proxies and peers
    #[arg(long, default_value_t = ([0, 0, 0, 0], causeway_wire::CONTROL_PORT).into())]
    listen: SocketAddr,
    /// Enrol pods though Cilium's, Calico's or admin policies could restrict them. The mesh then bypasses those
    #[arg(long)]
    ignore_foreign_policies: bool,
    /// How long pods' certificates last. They are renewed at half of it
    #[arg(long, default_value = "48h")]
    certificate_lifetime: humantime::Duration,
    /// How long canary nodes try a change of routing before the rest get it. With 0s all get it at once
    #[arg(long, default_value = "10s")]
    canary_time: humantime::Duration,
    #[command(flatten)]
    logging: Logging,
}

#[derive(Args)]
pub struct Gateway {
    #[command(flatten)]
    access: Access,
    #[command(flatten)]
    logging: Logging,
}

#[derive(Args)]
struct Access {
    /// This cluster's name
    #[arg(long)]
    cluster: ClusterName,
    /// This cluster's controller
    #[arg(long, value_name = "HOST[:PORT]")]
    controller: Address,
    /// The trusted roots: ca.crt of the cluster's CA
    #[arg(long, value_name = "FILE")]
    roots: PathBuf,
    /// The token that proves it to the controller
    #[arg(long, value_name = "FILE")]
    token_file: PathBuf,
}

#[derive(Args)]
pub struct Proxy {
    #[command(flatten)]
    access: Access,
    /// This node's name
    #[arg(long)]
    node: NodeName,
    /// The folder shared with the CNI plugin
    #[arg(long, value_name = "DIR", default_value = StateDir::DEFAULT)]
    state_dir: PathBuf,
    /// A folder on a tmpfs, where keys are kept so that a restart needs no controller
    #[arg(long, value_name = "DIR", default_value = "/run/causeway")]
    key_dir: PathBuf,
    /// Keep the plugin chained into the network configuration in this folder
    #[arg(long, value_name = "DIR")]
    cni_conf_dir: Option<PathBuf>,
    /// Where the plugin is installed
    #[arg(long, value_name = "DIR", default_value = "/opt/cni/bin")]
    cni_bin_dir: PathBuf,
    /// Where the container runtime records each pod's network
    #[arg(long, value_name = "DIR", default_value = "/var/lib/cni/results")]
    cni_cache_dir: PathBuf,
    /// A namespace whose pods the plugin never holds up; repeatable
    #[arg(long, value_name = "NAMESPACE")]
    exempt_namespace: Vec<Namespace>,
    /// A file to create once new pods will be captured
    #[arg(long, value_name = "FILE")]
    ready_file: Option<PathBuf>,
    /// Instead of serving, remove everything that the mesh put on this node
    #[arg(long, env = "CAUSEWAY_CLEAN_NODE")]
    clean_node: bool,
    /// Threads that carry traffic [default: one for each core, up to 8]
    #[arg(long)]
    workers: Option<NonZeroUsize>,
    /// The longest that a thread polls for a message that it expects soon, instead of sleeping. 0 turns that off
    #[arg(long, value_name = "MICROSECONDS", default_value_t = 50, value_parser = clap::value_parser!(u16).range(..=1000))]
    busy_wait: u16,
    /// Memory for data that applications have not read yet, in MiB
    #[arg(long, value_name = "MIB", default_value_t = 256, value_parser = clap::value_parser!(u16).range(1..))]
    buffer_budget: u16,
    /// How many connections one pod may have open through the mesh
    #[arg(long, value_name = "COUNT", default_value = "50000")]
    connections_per_pod: NonZeroU32,
    /// How many streams one other node may have open to this one. Another cluster may have four times as many
    #[arg(long, value_name = "COUNT", default_value = "100000")]
    streams_per_peer: NonZeroU32,
    /// The Redis that nodes share rate limits through: redis://[USER@]HOST[:PORT][/DB], or rediss:// for TLS
    #[arg(long, value_name = "URL")]
    redis: Option<String>,
    /// A folder with Redis's `password`, and a `ca.crt` to trust instead of the public roots. Each is optional
    #[arg(long, value_name = "DIR", requires = "redis")]
    redis_secret: Option<PathBuf>,
    /// Say on port 15021 whether this region can serve this Service; repeatable
    #[arg(long, value_name = "NAMESPACE/NAME")]
    region_health: Vec<ServiceName>,
    /// Log a line for each connection
    #[arg(long)]
    access_log: bool,
    #[command(flatten)]
    logging: Logging,
}

impl Control {
    pub fn run(self) -> anyhow::Result<()> {
        let config = causeway_control::Config {
            retune_log: self.logging.start(false),
            cluster: self.cluster,
            listen: self.listen,
            source: match self.manifests.zip(self.node_tokens).zip(self.ca) {
                Some(((manifests, node_tokens), ca)) => Source::Folder { manifests, ca, node_tokens },
                None => Source::Kubernetes {
                    namespace: self.namespace,
                    ca_secret: self.ca_secret,
                    remove_startup_taint: self.remove_startup_taint,
                },
            },
            ranges: Ranges { pods: self.pod_range, services: self.service_range },
            peers: self.peer,
            certificate_lifetime: *self.certificate_lifetime,
            canary_time: (*self.canary_time).min(std::time::Duration::from_secs(24 * 3600)),
            ignore_foreign_policies: self.ignore_foreign_policies,
        };
        until_stopped(&mut Builder::new_multi_thread(), async |stop| {
            or_stop(causeway_control::run(config), stop).await
        })
    }
}

impl Proxy {
    pub fn run(self) -> anyhow::Result<()> {
        let retune_log = self.logging.start(self.access_log);
        // One from before a restart would vouch for a proxy that is not ready.
        let _ = self.ready_file.as_ref().map(std::fs::remove_file);
        let state_dir = StateDir::new(self.state_dir);
        let installer = self.cni_conf_dir.map(|conf_dir| Installer {
            conf_dir,
            bin_dir: self.cni_bin_dir,
            cache_dir: self.cni_cache_dir,
            exempt_namespaces: self.exempt_namespace.iter().map(ToString::to_string).collect(),
        });
        if self.clean_node {
            causeway_proxy::clean(&state_dir, &self.key_dir, installer.as_ref())?;
            tracing::info!("the node is clean");
            let Some(ready_file) = self.ready_file else { return Ok(()) };
            // A DaemonSet shows that it has finished by being ready. Its liveness probe still wants the port.
            return until_stopped(&mut Builder::new_current_thread(), async |stop| {
                let _port = causeway_wire::dial::listen_on_all(causeway_wire::TUNNEL_PORT)?;
                std::fs::write(ready_file, "")?;
                or_stop(std::future::pending(), stop).await
            });
        }
        let config = causeway_proxy::Config {
            access: self.access.into(),
            node: self.node,
            state_dir,
            key_dir: self.key_dir,
            installer,
            ready_file: self.ready_file,
            workers: self.workers.unwrap_or(std::thread::available_parallelism()?.min(MOST_DEFAULT_WORKERS)),
            busy_wait: std::time::Duration::from_micros(self.busy_wait.into()),
            buffer_budget: usize::from(self.buffer_budget) << 20,
            connections_per_pod: self.connections_per_pod.get().try_into()?,
            redis: self.redis.map(|url| causeway_proxy::Redis::new(&url, self.redis_secret)).transpose()?,
            region_health: self.region_health,
            retune_log,
            streams_per_peer: self.streams_per_peer.get().try_into()?,
        };
        // Each blocking thread runs `nft` for one pod.
        until_stopped(Builder::new_current_thread().max_blocking_threads(8), |stop| {
            causeway_proxy::run(config, stop)
        })
    }
}

impl Gateway {
    pub fn run(self) -> anyhow::Result<()> {
        drop(self.logging.start(false));
        until_stopped(&mut Builder::new_multi_thread(), |stop| {
            causeway_proxy::gateway::run(self.access.into(), stop)
        })
    }
}

impl From<Access> for causeway_proxy::Access {
    fn from(Access { cluster, controller, roots, token_file }: Access) -> Self {
        Self { cluster, controller, roots, token_file }
    }
}

type Stop = LocalBoxFuture<'static, ()>;

/// Process 1 of a container gets no signal that it has not asked for.
fn until_stopped<F: Future<Output = anyhow::Result<()>>>(
    runtime: &mut Builder,
    daemon: impl FnOnce(Stop) -> F,
) -> anyhow::Result<()> {
    let runtime = runtime.enable_all().build()?;
    let result = runtime.block_on(async {
        let (mut terminate, mut interrupt) =
            (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
        let stop = async move {
            tokio::select! {
                _ = terminate.recv() => {}
                _ = interrupt.recv() => {}
            }
        };
        daemon(Box::pin(stop)).await
    });
    runtime.shutdown_background();
    result
}

async fn or_stop(daemon: impl Future<Output = anyhow::Result<()>>, stop: Stop) -> anyhow::Result<()> {
    tokio::select! {
        result = daemon => result,
        () = stop => Ok(()),
    }
}
