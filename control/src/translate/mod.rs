//! One namespace's Kubernetes objects, as the model.

mod fences;
mod links;
mod members;
mod scope;
mod slices;
mod steering;
mod workloads;

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::net::IpAddr;
use std::sync::Arc;

use causeway_model::http;
use causeway_model::tenants::Roll;
use causeway_model::trial::Trial;
use causeway_model::{
    Audience, ClusterName, Evacuation, Inventory, Name, Namespace, NamespaceInfo, NodeInfo, Selector,
    Service, ServiceName, Traffic,
};

use self::fences::Fences;
use self::links::Link;
pub use self::members::{Members, Site, Stale};
pub use self::scope::Scope;
use self::slices::Source;
use self::steering::Steering;
pub use self::workloads::exclusion;
use crate::custom::Notes;
use crate::mcs;
use crate::objects::{self, Key, Kind, MaybeIp, Metadata, NodeAddress, PortReference, Protocol};
use crate::policy::evacuation::Order;
use crate::policy::foreign::Foreign;
use crate::policy::traffic::TargetKind;
use crate::policy::{access, network, plaintext};
use crate::rollout::Plan;

pub const ENABLED: &str = "causeway.mesh/enabled";
pub const GLOBAL: &str = "causeway.mesh/global";
const SERVICE_NAME: &str = "kubernetes.io/service-name";
const REGION: &str = "topology.kubernetes.io/region";
const ZONE: &str = "topology.kubernetes.io/zone";
pub const NAMESPACE_NAME: &str = "kubernetes.io/metadata.name";

/// What a namespace's translation depends on, beside its own objects.
pub struct Surroundings<'a> {
    pub cluster: &'a ClusterName,
    pub scope_of: &'a dyn Fn(&Namespace) -> Option<&'a Scope>,
    pub nodes: &'a BTreeMap<Name, objects::Node>,
    pub foreign: &'a BTreeMap<Key, Foreign>,
    pub on_cilium: bool,
    pub orders: &'a [Order],
    pub plan: &'a Plan,
}

/// All of a namespace but its [`Members`], and what that says of them.
#[derive(Default)]
pub struct Frame {
    pub inventory: Inventory,
    pub notes: Notes,
    is_mesh_only: bool,
    /// The pods that each policy of another kind could restrict.
    foreign: Vec<(Key, Selector)>,
    fences: Fences,
    /// By Service.
    sources: HashMap<String, Source>,
    /// The Services whose slices give their pods a health check or a fence.
    marking: HashSet<Link>,
    /// The Services that tell their peers of pods still to come, by one label that those have.
    expecting: HashMap<Link, Vec<Link>>,
}

impl Frame {
    fn info(&self) -> Option<&NamespaceInfo> {
        self.inventory.namespaces.values().next().map(Arc::as_ref)
    }

    fn source_of(&self, slice: &objects::EndpointSlice) -> Option<&Source> {
        self.sources.get(slice.metadata.label(SERVICE_NAME)?)
    }
}

pub fn frame(surroundings: &Surroundings<'_>, scope: &Scope, mut notes: Notes) -> (Frame, Option<Trial>) {
    let (cluster, mut inventory, steering) =
        (surroundings.cluster, Inventory::default(), Steering::new(surroundings, scope, &mut notes));
    let (fences, warnings) = (Fences::new(scope, &steering), &mut notes.warnings);
    let (mut is_mesh_only, mut foreign) = (false, Vec::new());
    if let Some(namespace) = &scope.namespace {
        let mut info = NamespaceInfo { routes: steering.stable.routes.clone(), ..info(namespace, warnings) };
        set_access(&mut info, scope, surroundings.on_cilium, warnings);
        for (key, policy) in surroundings.foreign {
            foreign.extend(policy.selectors(&info.labels).map(|selector| (key.clone(), selector)));
        }
        inventory.namespaces.insert(info.name.clone(), Arc::new(info));
        is_mesh_only = plaintext::is_mesh_only(namespace, warnings);
    }
    if is_mesh_only && !scope.is_enrolled() {
        warnings.push(
            "the namespace is not enrolled, so its pods take plaintext although it is labelled mesh-only"
                .into(),
        );
    }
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

    let is_here = |each: &Evacuation| {
        let in_region = |node: &objects::Node| node.metadata.label(REGION) == Some(&each.target);
        *each.target == *cluster.as_str() || surroundings.nodes.values().any(in_region)
    };
    let (mut sources, mut marking, mut expecting) =
        (HashMap::new(), HashSet::new(), HashMap::<_, Vec<_>>::new());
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
            let check = checked(TargetKind::Service).or(checked(TargetKind::ServiceImport)).cloned();
            let mut evacuations = evacuations(&service.name);
            evacuations.retain(|each| audience != Audience::Nobody && is_here(each));
            sources.insert(name.to_string(), Source { service, audience, check, evacuations });
        }
        let (source, link) = (sources.get(name.as_str()), Link::service(name.as_str()));
        if fences.cover(name) || source.is_some_and(|source| source.check.is_some()) {
            marking.insert(link);
        }
        if let Some(label) = source.and_then(Source::expected_label) {
            expecting.entry(label).or_default().push(link);
        }
    }
    for mut import in scope.imports.values().filter_map(mcs::import) {
        import.traffic = traffic(TargetKind::ServiceImport, &import.name);
        inventory.imports.insert(import.name.clone(), Arc::new(import));
    }
    (Frame { inventory, notes, is_mesh_only, foreign, fences, sources, marking, expecting }, trial)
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
