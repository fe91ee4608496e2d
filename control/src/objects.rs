//! The parts of Kubernetes objects that the mesh reads. Everything else in them is dropped on the way in.

use std::collections::BTreeMap;
use std::fmt;
use std::net::{IpAddr, Ipv4Addr};
use std::num::NonZeroU16;

use causeway_model::{Name, PodUid};
use serde::Deserialize;
use serde_json::Value;

#[derive(Debug, Clone, PartialEq)]
pub enum Object {
    Namespace(Namespace),
    Node(Node),
    Pod(Pod),
    Service(Service),
    EndpointSlice(EndpointSlice),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    Namespace,
    Node,
    Pod,
    Service,
    EndpointSlice,
}

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Key {
    pub kind: Kind,
    /// A Namespace is its own; a Node's means nothing.
    pub namespace: causeway_model::Namespace,
    pub name: Name,
}

pub type Invalid = serde_path_to_error::Error<serde_json::Error>;

impl Kind {
    pub fn of(api_version: &str, kind: &str) -> Option<Self> {
        Some(match (api_version, kind) {
            ("v1", "Namespace") => Self::Namespace,
            ("v1", "Node") => Self::Node,
            ("v1", "Pod") => Self::Pod,
            ("v1", "Service") => Self::Service,
            ("discovery.k8s.io/v1", "EndpointSlice") => Self::EndpointSlice,
            _ => return None,
        })
    }

    pub fn parse(self, mut value: Value) -> Result<Object, Invalid> {
        use serde_path_to_error::deserialize;
        drop_nulls(&mut value);
        // Only IPv4 is carried. A slice of another type stays, with no endpoints.
        if let (Self::EndpointSlice, Some("IPv6" | "FQDN")) = (self, value["addressType"].as_str()) {
            value["endpoints"] = Value::Array(Vec::new());
        }
        match self {
            Self::Namespace => deserialize(value).map(Object::Namespace),
            Self::Node => deserialize(value).map(Object::Node),
            Self::Pod => deserialize(value).map(Object::Pod),
            Self::Service => deserialize(value).map(Object::Service),
            Self::EndpointSlice => deserialize(value).map(Object::EndpointSlice),
        }
    }
}

/// To Kubernetes, a null field is an absent one.
fn drop_nulls(value: &mut Value) {
    match value {
        Value::Object(fields) => {
            fields.retain(|_, field| !field.is_null());
            fields.values_mut().for_each(drop_nulls);
        }
        Value::Array(items) => items.iter_mut().for_each(drop_nulls),
        _ => {}
    }
}

impl Object {
    pub fn key(&self) -> Key {
        let (kind, metadata) = match self {
            Self::Namespace(Namespace { metadata }) => {
                return Key {
                    kind: Kind::Namespace,
                    namespace: metadata.name.clone(),
                    name: metadata.name.clone().into(),
                };
            }
            Self::Node(node) => (Kind::Node, &node.metadata),
            Self::Pod(pod) => (Kind::Pod, &pod.metadata),
            Self::Service(service) => (Kind::Service, &service.metadata),
            Self::EndpointSlice(slice) => (Kind::EndpointSlice, &slice.metadata),
        };
        Key { kind, namespace: metadata.namespace.clone(), name: metadata.name.clone() }
    }
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.kind {
            Kind::Namespace | Kind::Node => write!(f, "{:?} {}", self.kind, self.name),
            _ => write!(f, "{:?} {}/{}", self.kind, self.namespace, self.name),
        }
    }
}

#[derive(Debug, Clone, PartialEq, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Metadata<N = Name> {
    pub name: N,
    #[serde(default)]
    pub namespace: causeway_model::Namespace,
    pub uid: Option<PodUid>,
    #[serde(default)]
    pub labels: BTreeMap<String, String>,
    #[serde(default)]
    pub annotations: Annotations,
    pub deletion_timestamp: Option<String>,
}

impl<N> Metadata<N> {
    pub fn label(&self, name: &str) -> Option<&str> {
        self.labels.get(name).map(String::as_str)
    }
}

#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
pub struct Annotations {
    #[serde(rename = "causeway.mesh/export-to")]
    pub export_to: Option<String>,
}

#[derive(Debug, Clone, PartialEq, Deserialize)]
pub struct Namespace {
    pub metadata: Metadata<causeway_model::Namespace>,
}

#[derive(Debug, Clone, PartialEq, Deserialize)]
pub struct Node {
    pub metadata: Metadata,
    #[serde(default)]
    pub status: NodeStatus,
}

#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct NodeStatus {
    pub addresses: Vec<NodeAddress>,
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
}

#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct PodStatus {
    pub phase: String,
    #[serde(rename = "podIP")]
    pub pod_ip: MaybeIp,
    #[serde(rename = "podIPs")]
    pub pod_ips: Vec<IpEntry>,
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
pub struct Port<N> {
    #[serde(default)]
    pub name: String,
    #[serde(default)]
    pub protocol: Protocol,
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
    #[serde(default)]
    pub ports: Vec<Port<Option<u16>>>,
    #[serde(default)]
    pub endpoints: Vec<Endpoint>,
}

#[derive(Debug, Clone, PartialEq, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Endpoint {
    pub addresses: Vec<Ipv4Addr>,
    #[serde(default)]
    pub conditions: Conditions,
    #[serde(default)]
    pub target_ref: Reference,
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
