//! The kinds of Kubernetes object that the mesh reads.

mod fields;

use std::fmt;

use causeway_model::Name;
use serde_json::Value;

pub use self::fields::*;

#[derive(Debug, Clone, PartialEq)]
pub enum Object {
    Namespace(Namespace),
    Node(Node),
    Pod(Pod),
    Service(Service),
    NetworkPolicy(crate::network_policy::Object),
    EndpointSlice(EndpointSlice),
    ServiceExport(Export),
    ServiceImport(Import),
    ServiceCidr(ServiceCidr),
    NodeNetworkConfig(NodeNetworkConfig),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    Namespace,
    Node,
    Pod,
    Service,
    NetworkPolicy,
    EndpointSlice,
    ServiceExport,
    ServiceImport,
    ServiceCidr,
    /// Where Azure CNI records a node's pod subnet.
    NodeNetworkConfig,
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
    /// In the order of the enum, each with its apiVersion and kind.
    pub const ALL: [(Self, &str, &str); 10] = [
        (Self::Namespace, "v1", "Namespace"),
        (Self::Node, "v1", "Node"),
        (Self::Pod, "v1", "Pod"),
        (Self::Service, "v1", "Service"),
        (Self::NetworkPolicy, "networking.k8s.io/v1", "NetworkPolicy"),
        (Self::EndpointSlice, "discovery.k8s.io/v1", "EndpointSlice"),
        (Self::ServiceExport, "multicluster.x-k8s.io/v1beta1", "ServiceExport"),
        (Self::ServiceImport, "multicluster.x-k8s.io/v1beta1", "ServiceImport"),
        (Self::ServiceCidr, "networking.k8s.io/v1", "ServiceCIDR"),
        (Self::NodeNetworkConfig, "acn.azure.com/v1alpha", "NodeNetworkConfig"),
    ];

    /// Its apiVersion and kind.
    pub fn type_names(self) -> (&'static str, &'static str) {
        let (_, api_version, kind) = Self::ALL[self as usize];
        (api_version, kind)
    }

    pub fn of(api_version: &str, kind: &str) -> Option<Self> {
        let api_version =
            api_version.replace("multicluster.x-k8s.io/v1alpha1", "multicluster.x-k8s.io/v1beta1");
        Self::ALL.iter().find(|row| row.1 == api_version && row.2 == kind).map(|row| row.0)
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
            Self::NetworkPolicy => deserialize(value).map(Object::NetworkPolicy),
            Self::EndpointSlice => deserialize(value).map(Object::EndpointSlice),
            Self::ServiceExport => deserialize(value).map(Object::ServiceExport),
            Self::ServiceImport => deserialize(value).map(Object::ServiceImport),
            Self::ServiceCidr => deserialize(value).map(Object::ServiceCidr),
            Self::NodeNetworkConfig => deserialize(value).map(Object::NodeNetworkConfig),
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
            Self::ServiceImport(Import { metadata, .. }) => {
                return Key {
                    kind: Kind::ServiceImport,
                    namespace: metadata.namespace.clone(),
                    name: metadata.name.clone(),
                };
            }
            Self::ServiceExport(export) => (Kind::ServiceExport, &export.metadata),
            Self::ServiceCidr(range) => (Kind::ServiceCidr, &range.metadata),
            Self::NodeNetworkConfig(config) => (Kind::NodeNetworkConfig, &config.metadata),
            Self::Node(node) => (Kind::Node, &node.metadata),
            Self::Pod(pod) => (Kind::Pod, &pod.metadata),
            Self::Service(service) => (Kind::Service, &service.metadata),
            Self::NetworkPolicy(policy) => (Kind::NetworkPolicy, &policy.metadata),
            Self::EndpointSlice(slice) => (Kind::EndpointSlice, &slice.metadata),
        };
        Key { kind, namespace: metadata.namespace.clone(), name: metadata.name.clone() }
    }
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.kind {
            Kind::Namespace | Kind::Node | Kind::ServiceCidr => write!(f, "{:?} {}", self.kind, self.name),
            _ => write!(f, "{:?} {}/{}", self.kind, self.namespace, self.name),
        }
    }
}
