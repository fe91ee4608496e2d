//! What a controller tells proxies and peers. Readers ignore fields they do not know.

use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv4Addr};
use std::sync::Arc;

use ipnet::{IpNet, Ipv4Net};
use serde::{Deserialize, Serialize};

use crate::http::Protocol;
use crate::http::tenancy::TenantRouting;
use crate::{
    ClusterName, Evacuation, HealthCheck, Identity, Labels, Name, Namespace, NodeName, Place, PlaintextRule,
    PodUid, ServiceName, Traffic, compact,
};

/// Applications see remote callers at addresses from this range. AKS bars it from pod, Service and VNet
/// ranges, and it avoids the link-local addresses that Azure, Cilium and node-local DNS use.
pub const REMOTE_CALLERS: Ipv4Net = Ipv4Net::new_assert(Ipv4Addr::new(169, 254, 64, 0), 18);

/// What holds for a whole cluster.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Settings {
    /// The only other clusters that this one talks to.
    pub peers: Vec<Peer>,
    /// Enrolled pods' TCP to these addresses goes through the proxy.
    pub captured: Vec<IpNet>,
    /// The part of `captured` that only pods use, so an unknown address in it may be a new, enrolled one.
    pub pod_ranges: Vec<IpNet>,
    pub enrolled_namespaces: BTreeSet<Namespace>,
    /// The target of each of this cluster's Evacuations, and its Service if it has one.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub evacuated: Vec<(Place, Option<ServiceName>)>,
}

impl Settings {
    pub fn peer(&self, cluster: &ClusterName) -> Option<&Peer> {
        self.peers.iter().find(|peer| peer.name == *cluster)
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Peer {
    pub name: ClusterName,
    /// Where applications see this cluster's callers come from.
    pub source: Ipv4Addr,
    #[serde(default)]
    pub transport: Transport,
    #[serde(default)]
    pub max_mtu: Option<u16>,
    /// One or more of `host[:port]`, with spaces between them.
    #[serde(default)]
    pub gateway: Option<Arc<str>>,
    /// Its networks, beside those that its nodes are seen to be on.
    #[serde(default)]
    pub ranges: Vec<IpNet>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub enum Transport {
    Tcp,
    Quic,
    #[default]
    #[serde(other)]
    Auto,
}

impl Peer {
    /// The source address follows from the name alone, by FNV-1a. Users write it into allow-lists, so this
    /// must never change.
    pub fn named(name: ClusterName) -> Self {
        let hash = name
            .as_str()
            .bytes()
            .fold(0x811c_9dc5_u32, |hash, byte| (hash ^ u32::from(byte)).wrapping_mul(0x0100_0193));
        let hosts = REMOTE_CALLERS.hostmask().to_bits() - 1;
        let source = Ipv4Addr::from_bits(REMOTE_CALLERS.network().to_bits() + 1 + hash % hosts);
        Self { name, source, transport: Transport::Auto, max_mtu: None, gateway: None, ranges: Vec::new() }
    }

    pub fn largest_mtu(&self) -> u16 {
        self.max_mtu.unwrap_or(u16::MAX).min(crate::tuning::USUAL_MTU)
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Node {
    pub name: NodeName,
    /// Where its proxy takes tunnels. Without one, its enrolled pods are unreachable from other nodes.
    pub address: Option<IpAddr>,
    /// If it has both kinds, for callers with no IPv4.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ipv6: Option<IpAddr>,
}

/// A node of this cluster.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct NodeInfo {
    pub name: NodeName,
    pub zone: Option<String>,
    #[serde(default)]
    pub region: Option<Place>,
    pub addresses: Vec<IpAddr>,
    /// Whether a tenant's move waits for it. Until then it takes no writes.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub on_roll: bool,
}

/// All that a caller needs in order to reach a pod.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Pod {
    pub uid: PodUid,
    pub identity: Identity,
    #[serde(deserialize_with = "compact::node")]
    pub node: Arc<Node>,
}

/// A scheduled pod of this cluster that has its own network and has not finished. Every node holds them all, so it is kept small.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Workload {
    pub pod: Pod,
    pub name: Name,
    #[serde(deserialize_with = "compact::list")]
    pub ips: Box<[IpAddr]>,
    pub enrolled: bool,
    pub terminating: bool,
    #[serde(deserialize_with = "compact::labels")]
    pub labels: Arc<Labels>,
    /// TCP ports only.
    #[serde(deserialize_with = "compact::list")]
    pub named_ports: Box<[(String, u16)]>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub plaintext: Option<Box<PlaintextRule>>,
    /// A policy that the mesh cannot evaluate, and that could restrict this pod. That has kept it out of the
    /// mesh or, if it is enrolled, cuts it off there.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub foreign_policy: Option<Box<str>>,
    #[serde(default, skip_serializing_if = "<[_]>::is_empty")]
    pub checks: Box<[HealthCheck]>,
    /// Its ports that serve a Service with `tenantRouting`.
    #[serde(default, skip_serializing_if = "<[_]>::is_empty")]
    pub fences: Box<[(u16, Arc<TenantRouting>)]>,
}

impl Workload {
    pub fn fence(&self, port: u16) -> Option<&TenantRouting> {
        self.fences.iter().find(|(fenced, _)| *fenced == port).map(|(_, routing)| &**routing)
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Service {
    pub name: ServiceName,
    #[serde(deserialize_with = "compact::list")]
    pub cluster_ips: Vec<IpAddr>,
    /// External and load balancer addresses, whose other ports may belong to something else.
    pub shared_ips: Vec<IpAddr>,
    /// TCP ports only.
    pub ports: Vec<u16>,
    /// Those of them whose requests are balanced one by one.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub http_ports: Vec<(u16, Protocol)>,
    /// Whether callers may fail over to other clusters.
    pub global: bool,
    pub balancing: Balancing,
    #[serde(deserialize_with = "compact::labels")]
    pub selector: Arc<Labels>,
    /// Each `targetPort` that is a name, with the Service's own port.
    pub target_port_names: Vec<(String, u16)>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub traffic: Option<Arc<Traffic>>,
}

/// What a Service says about choosing among its endpoints.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct Balancing {
    /// `sessionAffinity: ClientIP`, with its timeout.
    pub affinity_seconds: Option<u32>,
    /// `internalTrafficPolicy: Local`.
    pub node_local: bool,
}

/// Some of the endpoints that one cluster has for one service.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Slice {
    pub key: SliceKey,
    pub ports: Vec<PortMapping>,
    #[serde(deserialize_with = "compact::list")]
    pub endpoints: Vec<Endpoint>,
    pub audience: Audience,
    /// Whether it also stands behind the Service's ordinary address in other clusters.
    pub global: bool,
    /// Whether its pods serve over IPv6. A dual-stack Service has slices of both kinds.
    #[serde(default)]
    pub ipv6: bool,
    /// Pods that the Service selects and that have no address yet, so that no slice lists them.
    #[serde(default)]
    pub pending: u32,
    /// Whether its pods' nodes check each write against its tenant's home.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub fenced: bool,
    /// Those of its own cluster, which apply to its endpoints wherever the callers are.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub evacuations: Vec<Evacuation>,
}

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct SliceKey {
    pub service: ServiceName,
    pub cluster: ClusterName,
    pub name: Name,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct PortMapping {
    pub service: u16,
    pub target: u16,
}

/// The other clusters that may call a slice's endpoints.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Audience {
    Nobody,
    Only(BTreeSet<ClusterName>),
    AllPeers,
}

impl Audience {
    pub fn includes(&self, cluster: &ClusterName) -> bool {
        match self {
            Self::Nobody => false,
            Self::Only(clusters) => clusters.contains(cluster),
            Self::AllPeers => true,
        }
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Endpoint {
    pub backend: Backend,
    pub readiness: Readiness,
    /// Its name under a headless Service.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub hostname: Option<Name>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub topology: Option<Box<Topology>>,
    /// Without one, its cluster's name.
    #[serde(default, skip_serializing_if = "Option::is_none", deserialize_with = "compact::place")]
    pub region: Option<Place>,
    #[serde(default, skip_serializing_if = "Option::is_none", deserialize_with = "compact::place")]
    pub zone: Option<Place>,
    /// Its ports that fail their health check.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub failing: Vec<u16>,
}

/// Given only for Services that route by it.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Topology {
    pub node: Option<NodeName>,
    /// The EndpointSlice's hints, which is how Kubernetes expresses `trafficDistribution`.
    pub for_nodes: Vec<NodeName>,
    pub for_zones: Vec<String>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Backend {
    Enrolled(Pod),
    /// Outside the mesh, so reachable only from its own cluster.
    Address(IpAddr),
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Readiness {
    Ready,
    /// Terminating but still serving: a last resort.
    Draining,
    #[serde(other)]
    Unready,
}

impl Slice {
    pub fn target_port(&self, service_port: u16) -> Option<u16> {
        self.ports.iter().find(|mapping| mapping.service == service_port).map(|mapping| mapping.target)
    }

    /// What `peer` may know of this slice: its enrolled pods, and nothing of who else may call them.
    pub fn exported_to(&self, peer: &ClusterName) -> Option<Arc<Slice>> {
        let enrolled =
            self.endpoints.iter().filter(|endpoint| matches!(endpoint.backend, Backend::Enrolled(_)));
        self.audience.includes(peer).then(|| {
            Arc::new(Slice {
                key: self.key.clone(),
                ports: self.ports.clone(),
                endpoints: enrolled.cloned().collect(),
                audience: Audience::Nobody,
                global: self.global,
                pending: self.pending,
                fenced: self.fenced,
                ipv6: self.ipv6,
                evacuations: self.evacuations.clone(),
            })
        })
    }
}
