//! One namespace's Kubernetes objects, as the model.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::net::IpAddr;
use std::sync::Arc;

use causeway_model::{
    Audience, Backend, ClusterName, Endpoint, Identity, Inventory, Name, Node, Pod, PodUid, PortMapping,
    Readiness, Service, ServiceName, Slice, SliceKey, Workload,
};

use crate::objects::{self, Conditions, MaybeIp, Metadata, NodeAddress, Protocol};

const ENABLED: &str = "causeway.mesh/enabled";
const GLOBAL: &str = "causeway.mesh/global";
const SERVICE_NAME: &str = "kubernetes.io/service-name";
const OS: &str = "kubernetes.io/os";

#[derive(Debug, Default, PartialEq)]
pub struct Scope {
    pub namespace: Option<objects::Namespace>,
    pub pods: BTreeMap<Name, objects::Pod>,
    pub services: BTreeMap<Name, objects::Service>,
    pub slices: BTreeMap<Name, objects::EndpointSlice>,
}

impl Scope {
    pub fn is_enrolled(&self) -> bool {
        self.namespace.as_ref().is_some_and(|namespace| namespace.metadata.label(ENABLED) == Some("true"))
    }
}

/// Also returns what the owner of the namespace should be told.
pub fn namespace(
    cluster: &ClusterName,
    nodes: &BTreeMap<Name, objects::Node>,
    scope: &Scope,
) -> (Inventory, Vec<String>) {
    let mut warnings =
        Vec::from_iter(scope.namespace.as_ref().and_then(|namespace| misspelt(&namespace.metadata, ENABLED)));
    let workloads: Vec<_> = scope
        .pods
        .values()
        .filter_map(|pod| workload(pod, nodes, scope.is_enrolled()))
        .map(Arc::new)
        .collect();
    let pods = Pods::new(scope, &workloads);
    let mut inventory = Inventory::default();

    let mut audiences = HashMap::new();
    for object in scope.services.values() {
        let (service, audience) = service(object, &mut warnings);
        if !service.cluster_ips.is_empty() {
            audiences.insert(object.metadata.name.as_str(), (object, service.name.clone(), audience));
            inventory.services.insert(service.name.clone(), Arc::new(service));
        }
    }
    for object in scope.slices.values() {
        let Some((service, name, audience)) =
            object.metadata.label(SERVICE_NAME).and_then(|name| audiences.get(name))
        else {
            continue;
        };
        let key =
            SliceKey { service: name.clone(), cluster: cluster.clone(), name: object.metadata.name.clone() };
        let endpoints = object.endpoints.iter().filter_map(|endpoint| {
            Some(Endpoint {
                backend: pods.backend(endpoint, &object.metadata)?,
                readiness: readiness(&endpoint.conditions),
            })
        });
        let slice = Slice {
            key: key.clone(),
            ports: ports(service, object),
            endpoints: endpoints.collect(),
            audience: audience.clone(),
        };
        inventory.slices.insert(key, Arc::new(slice));
    }
    inventory.workloads =
        workloads.iter().map(|workload| (workload.pod.uid.clone(), workload.clone())).collect();
    (inventory, warnings)
}

fn misspelt<N: std::fmt::Display>(metadata: &Metadata<N>, label: &str) -> Option<String> {
    let value = metadata.label(label).filter(|value| !matches!(*value, "true" | "false"))?;
    Some(format!(
        "{}: label {label} is {value:?}, which does nothing; use \"true\" or \"false\"",
        metadata.name
    ))
}

fn workload(
    object: &objects::Pod,
    nodes: &BTreeMap<Name, objects::Node>,
    namespace_enrolled: bool,
) -> Option<Workload> {
    let objects::Pod { metadata, spec, status } = object;
    // A finished pod keeps its address in its status while a new pod has it.
    if spec.host_network || matches!(status.phase.as_str(), "Succeeded" | "Failed") {
        return None;
    }
    let node_name = spec.node_name.clone()?;
    let node = nodes.get(&node_name);
    let addresses =
        node.into_iter().flat_map(|node| &node.status.addresses).filter_map(|address| match address {
            NodeAddress::InternalIP { address } => Some(*address),
            NodeAddress::Other => None,
        });
    let account = spec.service_account_name.clone().or_else(|| spec.service_account.clone());
    let on_windows = node.is_some_and(|node| node.metadata.label(OS) == Some("windows"));
    Some(Workload {
        pod: Pod {
            uid: metadata
                .uid
                .clone()
                .unwrap_or_else(|| PodUid::from_name(&metadata.namespace, &metadata.name)),
            identity: Identity {
                namespace: metadata.namespace.clone(),
                account: account.unwrap_or_else(Name::default_account),
            },
            node: Node { name: node_name.into(), address: addresses.min_by_key(IpAddr::is_ipv6) },
        },
        name: metadata.name.clone(),
        ips: distinct(status.pod_ips.iter().map(|entry| entry.ip).chain([status.pod_ip])),
        enrolled: namespace_enrolled && metadata.label(ENABLED) != Some("false") && !on_windows,
        terminating: metadata.deletion_timestamp.is_some(),
    })
}

fn service(object: &objects::Service, warnings: &mut Vec<String>) -> (Service, Audience) {
    let objects::Service { metadata, spec, status } = object;
    let cluster_ips = distinct(spec.cluster_ips.iter().copied().chain([spec.cluster_ip]));
    // In Proxy mode the load balancer must see the traffic, and kube-proxy leaves it alone too.
    let balancers = status
        .load_balancer
        .ingress
        .iter()
        .filter(|ingress| ingress.ip_mode != "Proxy")
        .map(|ingress| ingress.ip);
    let global = metadata.label(GLOBAL) == Some("true");
    warnings.extend(misspelt(metadata, GLOBAL));
    if global && cluster_ips.is_empty() {
        warnings.push(format!("Service {} is not global: label {GLOBAL} needs a ClusterIP", metadata.name));
    }
    let audience = match metadata.annotations.export_to.as_deref().map(str::trim) {
        _ if !global => Audience::Nobody,
        None | Some("*") => Audience::AllPeers,
        Some(list) => list
            .split(',')
            .map(str::trim)
            .filter(|name| !name.is_empty())
            .map(str::parse)
            .collect::<Result<_, _>>()
            .map_or_else(
                |error| {
                    warnings.push(format!(
                        "Service {} is exported to no cluster: in causeway.mesh/export-to, {error}",
                        metadata.name
                    ));
                    Audience::Nobody
                },
                Audience::Only,
            ),
    };
    let service = Service {
        name: ServiceName { namespace: metadata.namespace.clone(), name: metadata.name.clone() },
        cluster_ips,
        shared_ips: distinct(spec.external_ips.iter().copied().chain(balancers)),
        ports: spec
            .ports
            .iter()
            .filter(|port| port.protocol == Protocol::Tcp)
            .map(|port| port.port.get())
            .collect(),
        global,
    };
    (service, audience)
}

/// A slice gives the real port, named or not, under the name of the Service's port.
fn ports(service: &objects::Service, slice: &objects::EndpointSlice) -> Vec<PortMapping> {
    let mapping = |port: &objects::Port<std::num::NonZeroU16>| {
        let target = slice
            .ports
            .iter()
            .find(|target| target.name == port.name && target.protocol == Protocol::Tcp)?
            .port?;
        Some(PortMapping { service: port.port.get(), target })
    };
    service.spec.ports.iter().filter(|port| port.protocol == Protocol::Tcp).filter_map(mapping).collect()
}

fn readiness(conditions: &Conditions) -> Readiness {
    if conditions.ready.unwrap_or(true) {
        Readiness::Ready
    } else if conditions.serving.unwrap_or(true) && conditions.terminating.unwrap_or(false) {
        Readiness::Draining
    } else {
        Readiness::Unready
    }
}

fn distinct(ips: impl Iterator<Item = MaybeIp>) -> Vec<IpAddr> {
    ips.filter_map(|ip| ip.0).collect::<BTreeSet<_>>().into_iter().collect()
}

/// Finds the pod behind an endpoint.
struct Pods<'a> {
    by_name: HashMap<&'a str, &'a Workload>,
    by_ip: HashMap<IpAddr, &'a Workload>,
    on_host_network: BTreeSet<&'a str>,
}

impl<'a> Pods<'a> {
    fn new(scope: &'a Scope, workloads: &'a [Arc<Workload>]) -> Self {
        let workloads = workloads.iter().map(Arc::as_ref);
        let running = workloads.clone().filter(|workload| !workload.terminating);
        Self {
            by_name: workloads.map(|workload| (workload.name.as_str(), workload)).collect(),
            by_ip: running.flat_map(|workload| workload.ips.iter().map(move |ip| (*ip, workload))).collect(),
            on_host_network: scope
                .pods
                .iter()
                .filter(|(_, pod)| pod.spec.host_network)
                .map(|(name, _)| name.as_str())
                .collect(),
        }
    }

    /// An endpoint whose pod is not known is left out: its address may belong to anyone by now.
    fn backend(&self, endpoint: &objects::Endpoint, slice: &Metadata) -> Option<Backend> {
        let (ip, target) = (IpAddr::from(*endpoint.addresses.first()?), &endpoint.target_ref);
        let names_a_pod =
            target.kind == "Pod" && ["", slice.namespace.as_str()].contains(&target.namespace.as_str());
        let workload = match names_a_pod && !self.on_host_network.contains(target.name.as_str()) {
            true => Some(
                self.by_name
                    .get(target.name.as_str())
                    .filter(|found| ["", found.pod.uid.as_str()].contains(&target.uid.as_str()))?,
            ),
            false => self.by_ip.get(&ip),
        };
        Some(match workload {
            Some(workload) if workload.enrolled => Backend::Enrolled(workload.pod.clone()),
            _ => Backend::Address(ip),
        })
    }
}
