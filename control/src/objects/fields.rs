//! The parts of Kubernetes objects that the mesh reads. Everything else in them is dropped on the way in.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::num::NonZeroU16;

use causeway_model::{Name, NodeName, PodUid, TOO_SLOW};
use ipnet::IpNet;
use serde::Deserialize;

use crate::mcs::api::{Condition, ExportSpec, ExportStatus, ImportSpec, ImportStatus, Routing};

#[derive(Debug, Clone, PartialEq, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Metadata<N = Name, A: Default = Annotations> {
    pub name: N,
    #[serde(default)]
    pub namespace: causeway_model::Namespace,
    pub uid: Option<PodUid>,
    #[serde(default)]
    pub labels: BTreeMap<String, String>,
    #[serde(default)]
    pub annotations: A,
    pub generation: Option<i64>,
    pub creation_timestamp: Option<String>,
    pub deletion_timestamp: Option<String>,
}

impl<N, A: Default> Metadata<N, A> {
    pub fn label(&self, name: &str) -> Option<&str> {
        self.labels.get(name).map(String::as_str)
    }
}

#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
pub struct Annotations {
    #[serde(rename = "causeway.mesh/export-to")]
    pub export_to: Option<String>,
    #[serde(rename = "causeway.mesh/plaintext-ports")]
    pub plaintext_ports: Option<String>,
    #[serde(rename = "causeway.mesh/rollout")]
    pub rollout: Option<String>,
    /// Marks a static pod, which a node may declare in any namespace without asking anyone.
    #[serde(rename = "kubernetes.io/config.mirror")]
    pub mirror: Option<String>,
}

#[derive(Debug, Clone, PartialEq, Deserialize)]
pub struct Namespace {
    pub metadata: Metadata<causeway_model::Namespace>,
}

#[derive(Debug, Clone, PartialEq, Deserialize)]
pub struct Node {
    pub metadata: Metadata,
    #[serde(default)]
    pub spec: NodeSpec,
    #[serde(default)]
    pub status: NodeStatus,
}

#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct NodeSpec {
    #[serde(rename = "podCIDRs")]
    pub pod_cidrs: Vec<IpNet>,
    pub taints: Vec<Taint>,
}

#[derive(Debug, Clone, PartialEq, Deserialize)]
pub struct Taint {
    pub key: String,
}

#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct NodeStatus {
    pub addresses: Vec<NodeAddress>,
    #[serde(rename = "nodeInfo")]
    pub node_info: NodeSoftware,
}

#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct NodeSoftware {
    pub kernel_version: String,
    pub container_runtime_version: String,
    pub kubelet_version: String,
}

impl Node {
    pub fn is_windows(&self) -> bool {
        self.metadata.label("kubernetes.io/os") == Some("windows")
    }
}

#[derive(Debug, Clone, PartialEq, Deserialize)]
#[serde(tag = "type")]
pub enum NodeAddress {
    InternalIP {
        address: IpAddr,
    },
    #[serde(other)]
    Other,
}

#[derive(Debug, Clone, PartialEq, Deserialize)]
pub struct Pod {
    pub metadata: Metadata,
    pub spec: PodSpec,
    #[serde(default)]
    pub status: PodStatus,
}

#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct PodSpec {
    pub node_name: Option<Name>,
    pub service_account_name: Option<Name>,
    /// The older spelling, which the API server still honours.
    pub service_account: Option<Name>,
    pub host_network: bool,
    pub containers: Vec<Container>,
    /// Sidecars are among these.
    pub init_containers: Vec<Container>,
}

#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Container {
    pub ports: Vec<ContainerPort>,
    pub startup_probe: Option<Handler>,
    pub readiness_probe: Option<Handler>,
    pub liveness_probe: Option<Handler>,
    pub lifecycle: Lifecycle,
}

impl Pod {
    pub fn uid(&self) -> PodUid {
        self.metadata
            .uid
            .clone()
            .unwrap_or_else(|| PodUid::from_name(&self.metadata.namespace, &self.metadata.name))
    }

    /// One may come twice.
    pub fn ips(&self) -> impl Iterator<Item = IpAddr> {
        self.status.pod_ips.iter().map(|entry| entry.ip).chain([self.status.pod_ip]).filter_map(|ip| ip.0)
    }

    /// A finished pod keeps its address in its status while a new pod has it.
    pub fn is_workload(&self) -> bool {
        let is_finished = matches!(self.status.phase.as_str(), "Succeeded" | "Failed");
        self.spec.node_name.is_some() && !self.spec.host_network && !is_finished
    }

    /// For an address.
    pub fn is_waiting(&self) -> bool {
        self.status.phase == "Pending"
            && self.status.pod_ip.0.is_none()
            && self.metadata.deletion_timestamp.is_none()
    }
}

impl PodSpec {
    pub fn all_containers(&self) -> impl Iterator<Item = &Container> {
        self.containers.iter().chain(&self.init_containers)
    }
}

impl Container {
    pub fn tcp_port(&self, name: &str) -> Option<u16> {
        let named = self
            .ports
            .iter()
            .find(|port| port.protocol == Protocol::Tcp && port.name.as_deref() == Some(name));
        named.map(|port| port.container_port)
    }
}

#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Lifecycle {
    pub post_start: Option<Handler>,
    pub pre_stop: Option<Handler>,
}

#[derive(Debug, Clone, PartialEq, Deserialize)]
pub struct Handler {
    /// If it uses the network.
    #[serde(rename = "httpGet", alias = "tcpSocket", alias = "grpc")]
    pub action: Option<Action>,
}

#[derive(Debug, Clone, PartialEq, Deserialize)]
pub struct Action {
    pub port: PortReference,
}

#[derive(Debug, Clone, PartialEq, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ContainerPort {
    pub name: Option<String>,
    #[serde(default)]
    pub protocol: Protocol,
    pub container_port: u16,
}

#[derive(Debug, Clone, PartialEq, Deserialize)]
#[serde(untagged, expecting = "expected a port's number or name")]
pub enum PortReference {
    Number(u16),
    Name(String),
}

#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct PodStatus {
    pub phase: String,
    #[serde(rename = "podIP")]
    pub pod_ip: MaybeIp,
    #[serde(rename = "podIPs")]
    pub pod_ips: Vec<IpEntry>,
    pub conditions: PodConditions,
}

/// The pod conditions that the mesh owns.
#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(from = "Vec<Condition>")]
pub struct PodConditions {
    /// True, or why not.
    pub captured: Option<Result<(), String>>,
    /// The ports that fail their health check, which are the numbers in that condition's message.
    pub failing: BTreeSet<u16>,
}

impl PodConditions {
    pub const CAPTURED: &str = "causeway.mesh/Captured";
    /// Present only while it is false.
    pub const HEALTHY: &str = "causeway.mesh/Healthy";
    pub const SLOW: &str = "(timeout)";
}

impl From<Vec<Condition>> for PodConditions {
    fn from(conditions: Vec<Condition>) -> Self {
        let find = |kind| conditions.iter().find(|condition| condition.kind == kind);
        let words = find(Self::HEALTHY).into_iter().flat_map(|condition| condition.message.split(' '));
        Self {
            captured: find(Self::CAPTURED)
                .map(|found| if found.status == "True" { Ok(()) } else { Err(found.message.clone()) }),
            failing: words
                .filter_map(|word| word.parse().ok().or((word == Self::SLOW).then_some(TOO_SLOW)))
                .collect(),
        }
    }
}

#[derive(Debug, Clone, PartialEq, Deserialize)]
pub struct IpEntry {
    #[serde(default)]
    pub ip: MaybeIp,
}

/// An address, or one of Kubernetes' ways of writing that there is none.
#[derive(Debug, Clone, Copy, Default, PartialEq, Deserialize)]
#[serde(try_from = "String")]
pub struct MaybeIp(pub Option<IpAddr>);

impl TryFrom<String> for MaybeIp {
    type Error = String;
    fn try_from(text: String) -> Result<Self, String> {
        match text.as_str() {
            "" | "None" => Ok(Self(None)),
            _ => text.parse().map(|ip| Self(Some(ip))).map_err(|_| format!("{text:?} is not an IP address")),
        }
    }
}

#[derive(Debug, Clone, PartialEq, Deserialize)]
pub struct Service {
    pub metadata: Metadata,
    pub spec: ServiceSpec,
    #[serde(default)]
    pub status: ServiceStatus,
}

#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct ServiceSpec {
    #[serde(rename = "clusterIP")]
    pub cluster_ip: MaybeIp,
    #[serde(rename = "clusterIPs")]
    pub cluster_ips: Vec<MaybeIp>,
    #[serde(rename = "externalIPs")]
    pub external_ips: Vec<MaybeIp>,
    pub ports: Vec<Port<NonZeroU16>>,
    pub selector: BTreeMap<String, String>,
    #[serde(rename = "type")]
    pub kind: String,
    #[serde(flatten)]
    pub routing: Routing,
}

#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ServiceStatus {
    pub load_balancer: LoadBalancer,
}

#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct LoadBalancer {
    pub ingress: Vec<Ingress>,
}

#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Ingress {
    pub ip: MaybeIp,
    pub ip_mode: String,
}

/// A Service's port must have a number; a slice's need not.
#[derive(Debug, Clone, PartialEq, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Port<N> {
    #[serde(default)]
    pub name: String,
    #[serde(default)]
    pub protocol: Protocol,
    pub app_protocol: Option<String>,
    pub target_port: Option<PortReference>,
    pub port: N,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Deserialize)]
#[serde(rename_all = "UPPERCASE")]
pub enum Protocol {
    #[default]
    Tcp,
    Udp,
    Sctp,
}

#[derive(Debug, Clone, PartialEq, Deserialize)]
pub struct EndpointSlice {
    pub metadata: Metadata,
    #[serde(default, rename = "addressType")]
    pub address_type: String,
    #[serde(default)]
    pub ports: Vec<Port<Option<u16>>>,
    #[serde(default)]
    pub endpoints: Vec<Endpoint>,
}

#[derive(Debug, Clone, PartialEq, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Endpoint {
    pub addresses: Vec<IpAddr>,
    #[serde(default)]
    pub conditions: Conditions,
    #[serde(default)]
    pub target_ref: Reference,
    pub hostname: Option<Name>,
    pub node_name: Option<NodeName>,
    #[serde(default)]
    pub hints: Hints,
}

#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Hints {
    pub for_nodes: Vec<Named<NodeName>>,
    pub for_zones: Vec<Named<String>>,
}

#[derive(Debug, Clone, PartialEq, Deserialize)]
pub struct Named<N> {
    pub name: N,
}

#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
pub struct Conditions {
    pub ready: Option<bool>,
    pub serving: Option<bool>,
    pub terminating: Option<bool>,
}

#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct Reference {
    pub kind: String,
    pub namespace: String,
    pub name: String,
    pub uid: String,
}

#[derive(Debug, Clone, PartialEq, Deserialize)]
pub struct Export {
    pub metadata: Metadata,
    #[serde(default)]
    pub spec: ExportSpec,
    #[serde(default)]
    pub status: ExportStatus,
}

#[derive(Debug, Clone, PartialEq, Deserialize)]
pub struct Import {
    pub metadata: Metadata<Name, BTreeMap<String, String>>,
    pub spec: ImportSpec,
    #[serde(default)]
    pub status: ImportStatus,
}

#[derive(Debug, Clone, PartialEq, Deserialize)]
pub struct ServiceCidr {
    pub metadata: Metadata,
    pub spec: Cidrs,
}

#[derive(Debug, Clone, PartialEq, Deserialize)]
pub struct Cidrs {
    pub cidrs: Vec<IpNet>,
}

#[derive(Debug, Clone, PartialEq, Deserialize)]
pub struct NodeNetworkConfig {
    pub metadata: Metadata,
    #[serde(default)]
    pub status: NetworkContainers,
}

#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct NetworkContainers {
    pub network_containers: Vec<NetworkContainer>,
}

#[derive(Debug, Clone, PartialEq, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct NetworkContainer {
    pub subnet_address_space: Option<IpNet>,
}
