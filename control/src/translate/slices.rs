//! EndpointSlices, as the model.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::Arc;

use causeway_model::{
    Audience, Backend, Endpoint, Evacuation, HealthCheck, Name, PortMapping, Readiness, Service, Slice,
    SliceKey, TOO_SLOW, Topology, Workload,
};

use super::links::{Link, Linked};
use super::{Frame, REGION, Scope, Site, ZONE};
use crate::objects::{self, Conditions, Protocol};
use crate::policy::traffic::Check;

/// What a Service says of its slices.
pub struct Source {
    pub service: Arc<Service>,
    pub audience: Audience,
    pub check: Option<Check>,
    /// Those that its peers must hear of.
    pub evacuations: Vec<Evacuation>,
}

impl Source {
    /// If peers are told how many pods are still to come, a label by which to find those.
    pub fn expected_label(&self) -> Option<Link> {
        let (key, value) =
            self.service.selector.iter().next().filter(|_| self.audience != Audience::Nobody)?;
        Some(Link::waiting(key, value))
    }
}

pub fn translate(
    object: &objects::EndpointSlice,
    workloads: &BTreeMap<Name, Arc<Workload>>,
    site: &Site<'_>,
    scope: &Scope,
    frame: &Frame,
) -> Option<Slice> {
    let source @ Source { service, .. } = frame.source_of(object)?;
    let (ports, mut endpoints) = (ports(scope.services.get(&service.name.name)?, object), Vec::new());
    for each in &object.endpoints {
        let Some((ip, pod)) = behind(each, service, scope) else { continue };
        let workload = pod.and_then(|pod| workloads.get(&pod.metadata.name)).map(Arc::as_ref);
        let mut endpoint = endpoint(each, ip, workload, service, site);
        if let Some((pod, workload)) =
            pod.zip(workload).filter(|(_, it)| it.enrolled && source.check.is_some())
        {
            let reported =
                site.failing.get(&workload.pod.node.name).and_then(|all| all.get(&workload.pod.uid));
            let failing = reported.unwrap_or(&pod.status.conditions.failing);
            let checked = ports.iter().map(|mapping| mapping.target).chain([TOO_SLOW]);
            endpoint.failing = checked.filter(|port| failing.contains(port)).collect();
        }
        endpoints.push(endpoint);
    }
    let is_expected = |pod: &&objects::Pod| {
        pod.is_waiting() && service.selector.iter().all(|(key, value)| pod.metadata.label(key) == Some(value))
    };
    let pending = scope.pods.at(source.expected_label()).filter(is_expected).count();
    Some(Slice {
        key: SliceKey {
            service: service.name.clone(),
            cluster: site.cluster.clone(),
            name: object.metadata.name.clone(),
        },
        evacuations: source.evacuations.clone(),
        ipv6: object.address_type == "IPv6",
        pending: pending.try_into().unwrap_or(u32::MAX),
        ports,
        endpoints,
        audience: source.audience.clone(),
        global: service.global,
        fenced: frame.fences.cover(&service.name.name),
    })
}

/// What the pod's node is to check: one thing for each port.
pub fn checks(pod: &objects::Pod, scope: &Scope, frame: &Frame) -> Vec<HealthCheck> {
    let (name, mut checks) = (&pod.metadata.name, Vec::new());
    let may_be_it = |each: &&objects::Endpoint| {
        each.target_ref.name == name.as_str() || pod.ips().any(|ip| each.addresses.contains(&ip))
    };
    for slice in scope.slices.at(pod.links()) {
        let Some(Source { service, check: Some(check), .. }) = frame.source_of(slice) else { continue };
        let Some(object) = scope.services.get(&service.name.name) else { continue };
        let found = slice.endpoints.iter().filter(may_be_it).filter_map(|each| behind(each, service, scope));
        for (ip, _) in found.filter(|(_, found)| found.is_some_and(|found| found.metadata.name == *name)) {
            checks.extend(ports(object, slice).into_iter().map(|port| check.of(service, port, ip.is_ipv6())));
        }
    }
    checks.sort_by(|one, other| (one.port, one).cmp(&(other.port, other)));
    checks.dedup_by_key(|check| check.port);
    checks
}

/// An endpoint's address, and the workload that has it. `None` leaves the endpoint out.
fn behind<'a>(
    endpoint: &objects::Endpoint,
    service: &Service,
    scope: &'a Scope,
) -> Option<(IpAddr, Option<&'a objects::Pod>)> {
    let (ip, target, conditions) = (*endpoint.addresses.first()?, &endpoint.target_ref, &endpoint.conditions);
    // A pod that is on its way out has not been lost, so it must not count against its tier. But it keeps its name.
    let is_leaving = readiness(conditions) == Readiness::Unready && conditions.terminating == Some(true);
    if is_leaving && !service.cluster_ips.is_empty() {
        return None;
    }
    if target.kind == "Pod" && ["", service.name.namespace.as_str()].contains(&target.namespace.as_str()) {
        // The address of a pod that is not known may belong to anyone by now.
        let pod =
            scope.pods.at([Link::pod(&target.name)]).find(|pod| pod.metadata.name.as_str() == target.name)?;
        if !pod.spec.host_network {
            let is_it = pod.is_workload() && ["", pod.uid().as_str()].contains(&target.uid.as_str());
            return is_it.then_some((ip, Some(pod)));
        }
    }
    let has_it = |pod: &&objects::Pod| {
        pod.is_workload() && pod.metadata.deletion_timestamp.is_none() && pod.ips().any(|own| own == ip)
    };
    Some((ip, scope.pods.at([Link::address(ip)]).rfind(has_it)))
}

fn endpoint(
    object: &objects::Endpoint,
    ip: IpAddr,
    pod: Option<&Workload>,
    service: &Service,
    site: &Site<'_>,
) -> Endpoint {
    let topology = Topology {
        node: object.node_name.clone().filter(|_| service.balancing.node_local),
        for_nodes: object.hints.for_nodes.iter().map(|hint| hint.name.clone()).collect(),
        for_zones: object.hints.for_zones.iter().map(|hint| hint.name.clone()).collect(),
    };
    // As in the cluster's own DNS, a pod with no hostname goes by its address.
    let by_address = || match ip {
        IpAddr::V4(ip) => ip.to_string().replace('.', "-").parse().ok(),
        IpAddr::V6(ip) => ip.segments().map(|segment| format!("{segment:x}")).join("-").parse().ok(),
    };
    let node = pod.map(|pod| &pod.pod.node.name).or(object.node_name.as_ref());
    let node = node.and_then(|name| site.nodes.get(&name.clone().into()));
    let label = |label| node?.metadata.label(label).map(Into::into);
    Endpoint {
        backend: pod
            .filter(|pod| pod.enrolled)
            .map_or(Backend::Address(ip), |pod| Backend::Enrolled(pod.pod.clone())),
        readiness: readiness(&object.conditions),
        hostname: service
            .cluster_ips
            .is_empty()
            .then(|| object.hostname.clone().or_else(by_address))
            .flatten(),
        topology: (topology != Topology::default()).then(|| Box::new(topology)),
        region: label(REGION),
        zone: label(ZONE),
        failing: Vec::new(),
    }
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
