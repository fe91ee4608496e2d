//! One namespace's Kubernetes objects, as the model.

mod fences;
mod slices;
mod steering;
mod workloads;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::net::IpAddr;
use std::sync::Arc;

use causeway_model::http;
use causeway_model::tenants::Roll;
use causeway_model::trial::Trial;
use causeway_model::{
    Audience, ClusterName, Inventory, Name, Namespace, NamespaceInfo, NodeInfo, NodeName, Service,
    ServiceName, Traffic, Workload,
};
use causeway_wire::control::Failing;

use self::fences::Fences;
use self::slices::{Slicer, Source};
use self::steering::Steering;
pub use self::workloads::exclusion;
use crate::custom::{self, Notes};
use crate::mcs;
use crate::objects::{self, Key, Kind, MaybeIp, Metadata, NodeAddress, PortReference, Protocol};
use crate::policy::evacuation::Order;
use crate::policy::foreign::Foreign;
use crate::policy::traffic::TargetKind;
use crate::policy::{access, network};
use crate::rollout::Plan;

pub const ENABLED: &str = "causeway.mesh/enabled";
pub const GLOBAL: &str = "causeway.mesh/global";
const SERVICE_NAME: &str = "kubernetes.io/service-name";
const REGION: &str = "topology.kubernetes.io/region";
const ZONE: &str = "topology.kubernetes.io/zone";
pub const NAMESPACE_NAME: &str = "kubernetes.io/metadata.name";

#[derive(Debug, Default, PartialEq)]
pub struct Scope {
    pub namespace: Option<objects::Namespace>,
    pub pods: BTreeMap<Name, objects::Pod>,
    pub services: BTreeMap<Name, objects::Service>,
    pub slices: BTreeMap<Name, objects::EndpointSlice>,
    pub exports: BTreeMap<Name, objects::Export>,
    pub imports: BTreeMap<Name, objects::Import>,
    pub custom: custom::Objects,
}

impl Scope {
    pub fn of_kind(&self, kind: Kind) -> impl Iterator<Item = &custom::Object> {
        custom::of_kind(&self.custom, kind)
    }

    /// The name, number and HTTP protocol of each TCP port of a Service or an import. `None` if it has no address.
    pub fn ports(&self, name: &Name, imported: bool) -> Option<Vec<(String, u16, Option<http::Protocol>)>> {
        if !imported {
            let spec = &self.services.get(name)?.spec;
            return spec
                .cluster_ips
                .iter()
                .chain([&spec.cluster_ip])
                .any(|ip| ip.0.is_some())
                .then(|| tcp_ports(spec).collect());
        }
        let ports =
            mcs::import(self.imports.get(name)?).filter(|import| import.ip.is_some())?.ports.into_iter();
        let tcp = ports.filter(|port| port.protocol == "TCP");
        Some(
            tcp.map(|port| {
                (port.name, port.port, port.app_protocol.as_deref().and_then(http::Protocol::named))
            })
            .collect(),
        )
    }

    /// Those of its pods and its endpoints.
    pub fn nodes(&self) -> impl Iterator<Item = Name> {
        let endpoints = self.slices.values().flat_map(|slice| &slice.endpoints);
        let of_endpoints = endpoints.filter_map(|endpoint| endpoint.node_name.clone().map(Name::from));
        self.pods.values().filter_map(|pod| pod.spec.node_name.clone()).chain(of_endpoints)
    }

    pub fn is_enrolled(&self) -> bool {
        self.namespace.as_ref().is_some_and(|namespace| namespace.metadata.label(ENABLED) == Some("true"))
    }
}

/// What a namespace's translation depends on, beside its own objects.
pub struct Surroundings<'a> {
    pub cluster: &'a ClusterName,
    pub scope_of: &'a dyn Fn(&Namespace) -> Option<&'a Scope>,
    pub nodes: &'a BTreeMap<Name, objects::Node>,
    pub foreign: &'a BTreeMap<Key, Foreign>,
    pub on_cilium: bool,
    pub orders: &'a [Order],
    pub plan: &'a Plan,
    pub failing: &'a BTreeMap<NodeName, Failing>,
    /// Its last translation, where there are no pod conditions to remember which pods were enrolled.
    pub previous: Option<&'a Inventory>,
}

pub fn namespace(
    surroundings: &Surroundings<'_>,
    scope: &Scope,
    mut notes: Notes,
) -> (Inventory, Option<Trial>, Notes) {
    let (cluster, mut inventory, steering) =
        (surroundings.cluster, Inventory::default(), Steering::new(surroundings, scope, &mut notes));
    let fences = Fences::new(scope, &steering);
    let mut info = scope.namespace.as_ref().map(|namespace| info(namespace, &mut notes.warnings));
    info.iter_mut().for_each(|info| set_access(info, scope, surroundings.on_cilium, &mut notes.warnings));
    let workloads = workloads::all(surroundings, scope, info.as_ref(), &fences, &mut notes);
    if let Some(mut info) = info {
        info.routes = steering.stable.routes.clone();
        for (object, policy) in scope.of_kind(Kind::AccessPolicy).zip(&info.access) {
            access::report(object, policy, &workloads, scope, &mut notes);
        }
        inventory.namespaces.insert(info.name.clone(), Arc::new(info));
    }
    let warnings = &mut notes.warnings;
    let evacuations = |service: &ServiceName| {
        let orders = surroundings
            .orders
            .iter()
            .filter(|order| order.service.as_ref().is_none_or(|only| only == service));
        orders.map(|order| order.evacuation.clone()).collect::<Vec<_>>()
    };
    let finish = |kind, service: &ServiceName, traffic| {
        let is_global = || {
            scope
                .services
                .get(&service.name)
                .is_some_and(|object| object.metadata.label(GLOBAL) == Some("true"))
        };
        let evacuations =
            if kind == TargetKind::ServiceImport || is_global() { evacuations(service) } else { Vec::new() };
        Some(Traffic { evacuations, ..traffic })
            .filter(|traffic| *traffic != Traffic::default())
            .map(Arc::new)
    };
    let traffic = |kind, service: &ServiceName| {
        finish(kind, service, steering.traffic(&steering.stable, kind, &service.name))
    };
    let trial =
        scope.namespace.as_ref().and_then(|namespace| steering.trial(&namespace.metadata.name, finish));

    let mut sources = HashMap::new();
    for (name, object) in &scope.services {
        let mut service = service(object, warnings);
        service.traffic = traffic(TargetKind::Service, &service.name);
        let export = scope.exports.get(name).filter(|_| mcs::check(scope, name).is_ok());
        let audience = match service.global || export.is_some() {
            true => audience(
                std::iter::once(&object.metadata).chain(export.map(|export| &export.metadata)),
                warnings,
            ),
            false => Audience::Nobody,
        };
        if let Some(export) = export {
            let export = mcs::export(cluster, &service, object, export, audience.clone());
            inventory.exports.insert(export.key.clone(), Arc::new(export));
        }
        let (service, headless) = (Arc::new(service.clone()), service.cluster_ips.is_empty());
        if !headless {
            inventory.services.insert(service.name.clone(), service.clone());
        }
        // Callers reach a headless Service's pods by their own addresses, so only an export needs its slices.
        if !headless || export.is_some() {
            let checked = |kind| steering.latest.get(&(kind, name.clone()))?.check.as_ref();
            let check = checked(TargetKind::Service).or(checked(TargetKind::ServiceImport));
            let evacuations = evacuations(&service.name);
            sources.insert(
                name.as_str(),
                Source { object, service, audience, check, evacuations, fenced: fences.cover(name) },
            );
        }
    }
    let mut slicer = Slicer::new(surroundings, scope, &workloads);
    for object in scope.slices.values() {
        let Some(source) = object.metadata.label(SERVICE_NAME).and_then(|name| sources.get(name)) else {
            continue;
        };
        let slice = slicer.slice(object, source);
        inventory.slices.insert(slice.key.clone(), Arc::new(slice));
    }
    let mut checks = slicer.checks;
    for mut import in scope.imports.values().filter_map(mcs::import) {
        import.traffic = traffic(TargetKind::ServiceImport, &import.name);
        inventory.imports.insert(import.name.clone(), Arc::new(import));
    }
    for workload in workloads {
        let checks = checks.remove(&workload.pod.uid).unwrap_or_default().into_values();
        inventory
            .workloads
            .insert(workload.pod.uid.clone(), Arc::new(Workload { checks: checks.collect(), ..workload }));
    }
    (inventory, trial, notes)
}

fn info(objects::Namespace { metadata }: &objects::Namespace, warnings: &mut Vec<String>) -> NamespaceInfo {
    warnings.extend(misspelt(metadata, ENABLED));
    let mut labels = metadata.labels.clone();
    labels.insert(NAMESPACE_NAME.into(), metadata.name.to_string());
    NamespaceInfo {
        unreadable: None,
        routes: Vec::new(),
        name: metadata.name.clone(),
        labels: labels.into(),
        policies: Vec::new(),
        access: Vec::new(),
    }
}

pub fn set_access(info: &mut NamespaceInfo, scope: &Scope, on_cilium: bool, warnings: &mut Vec<String>) {
    info.access = scope.of_kind(Kind::AccessPolicy).map(access::translate).collect();
    info.policies =
        scope.of_kind(Kind::NetworkPolicy).map(|policy| network::translate(policy, warnings)).collect();
    if on_cilium {
        info.policies.iter_mut().for_each(network::as_cilium_reads_it);
    }
}

pub fn node(node: &objects::Node, roll: &Roll) -> NodeInfo {
    NodeInfo {
        name: node.metadata.name.clone().into(),
        zone: node.metadata.label(ZONE).map(str::to_owned),
        region: node.metadata.label(REGION).map(Into::into),
        addresses: internal_ips(node).collect(),
        on_roll: roll.contains_key(&node.metadata.name.clone().into()),
    }
}

fn internal_ips(node: &objects::Node) -> impl Iterator<Item = IpAddr> {
    node.status.addresses.iter().filter_map(|address| match address {
        NodeAddress::InternalIP { address } => Some(*address),
        NodeAddress::Other => None,
    })
}

fn misspelt<N: std::fmt::Display>(metadata: &Metadata<N>, label: &str) -> Option<String> {
    let value = metadata.label(label).filter(|value| !matches!(*value, "true" | "false"))?;
    Some(format!(
        "{}: label {label} is {value:?}, which does nothing; use \"true\" or \"false\"",
        metadata.name
    ))
}

fn service(object: &objects::Service, warnings: &mut Vec<String>) -> Service {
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
    Service {
        name: ServiceName { namespace: metadata.namespace.clone(), name: metadata.name.clone() },
        global: global && !cluster_ips.is_empty(),
        cluster_ips,
        shared_ips: distinct(spec.external_ips.iter().copied().chain(balancers)),
        ports: tcp_ports(spec).map(|(_, port, _)| port).collect(),
        http_ports: tcp_ports(spec).filter_map(|(_, port, protocol)| Some((port, protocol?))).collect(),
        balancing: spec.routing.balancing(),
        selector: Arc::new((&spec.selector).into()),
        traffic: None,
        target_port_names: spec
            .ports
            .iter()
            .filter_map(|port| match &port.target_port {
                Some(PortReference::Name(name)) if port.protocol == Protocol::Tcp => {
                    Some((name.clone(), port.port.get()))
                }
                _ => None,
            })
            .collect(),
    }
}

fn tcp_ports(spec: &objects::ServiceSpec) -> impl Iterator<Item = (String, u16, Option<http::Protocol>)> {
    let tcp = spec.ports.iter().filter(|port| port.protocol == Protocol::Tcp);
    tcp.map(|port| {
        (port.name.clone(), port.port.get(), port.app_protocol.as_deref().and_then(http::Protocol::named))
    })
}

/// Where both a Service and its ServiceExport list clusters, only those on both lists may call.
fn audience<'a>(objects: impl Iterator<Item = &'a Metadata>, warnings: &mut Vec<String>) -> Audience {
    let lists = objects.filter_map(|metadata| {
        let list = metadata.annotations.export_to.as_deref().filter(|list| list.trim() != "*")?;
        let clusters = list
            .split(',')
            .map(str::trim)
            .filter(|name| !name.is_empty())
            .map(str::parse)
            .collect::<Result<BTreeSet<_>, _>>();
        Some(clusters.unwrap_or_else(|error| {
            warnings.push(format!(
                "Service {} is exported to no cluster: in causeway.mesh/export-to, {error}",
                metadata.name
            ));
            BTreeSet::new()
        }))
    });
    lists.reduce(|one, other| &one & &other).map_or(Audience::AllPeers, Audience::Only)
}

fn distinct(ips: impl Iterator<Item = MaybeIp>) -> Vec<IpAddr> {
    ips.filter_map(|ip| ip.0).collect::<BTreeSet<_>>().into_iter().collect()
}
